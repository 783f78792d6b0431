//! A layer's MLP, and the experts that may run beside it.

use celer_core::ops::{self, RmsNorm, Route};
use celer_core::{Config, Declared, Graph, Origin, Role, Value, Weights};
use celer_layers::{Block, Experts, Mlp, Norm, Projection, Result};

pub(crate) struct FeedForward {
    mlp: Mlp,
    experts: Option<Experts>,
    norm: Norm,
}

impl FeedForward {
    pub(crate) fn new(config: &Config, shares_cache: bool) -> Result<Self> {
        let mut mlp = Mlp::new(config)?;
        if shares_cache && config.flag("use_double_wide_mlp")? {
            mlp.width *= 2;
        }
        let experts = config.flag("enable_moe_block")?.then(|| Experts::new(config, "moe_intermediate_size"));
        let experts = experts.transpose()?.map(|usual| Experts { router: "router.proj", weights, ..usual });
        Ok(Self { mlp, experts, norm: Norm::new(config)? })
    }

    /// What is added to the residual stream `x`.
    pub(crate) fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let norm = |g: &mut Graph, x, name| self.norm.apply(g, x, layer.at(name));
        let h = norm(g, x, "pre_feedforward_layernorm")?;
        let mut h = self.mlp.apply(g, h, layer)?;
        if let Some(experts) = &self.experts {
            let dense = norm(g, h, "post_feedforward_layernorm_1")?;
            let chosen = self.choose(g, x, experts, layer)?;
            let routed = norm(g, x, "pre_feedforward_layernorm_2")?;
            let routed = experts.run(g, routed, chosen, layer)?;
            let routed = norm(g, routed, "post_feedforward_layernorm_2")?;
            h = g.op(ops::ADD, [dense, routed], 1.0)?;
        }
        norm(g, h, "post_feedforward_layernorm")
    }

    /// The router has a norm of its own, and a scale for each expert.
    fn choose(&self, g: &mut Graph, x: Value, experts: &Experts, layer: &Weights) -> Result<[Value; 2]> {
        let hidden = g.shape(x).width;
        let gain = Declared::vector(hidden, layer.at("router.scale").tensor(&[hidden]).over_root(hidden));
        let gain = g.declare(gain.with_role(Role::Gain));
        let h = g.op(ops::RMS_NORM, [x], RmsNorm { gain, eps: self.norm.eps, offset: 0.0 })?;

        let scales =
            g.declare(layer.at("router.per_expert_scale").vector(experts.count).with_role(Role::Gain));
        let route = Route { expert_scales: Some(scales), ..experts.route };
        Experts { route, ..experts.clone() }.choose(g, h, layer)
    }
}

fn weights(each: &Projection) -> Origin {
    each.module.at("experts.switch_glu").at(each.name).weight(&each.shape).or(each.usual())
}
