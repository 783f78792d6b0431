//! The mixture of experts. In the first layers, a table gives each token's experts, and the router only their shares.

use celer_core::ops::{self, Activation, Route, RouteByToken, Scoring};
use celer_core::{Config, Declared, Graph, Role, Value, Weights};
use celer_layers::{Block, Experts, Mlp, Result, SharedExperts, per_layer};

pub(crate) fn routed(config: &Config) -> Result<Experts> {
    config.only("scoring_func", "sqrtsoftplus")?;
    config.only("hidden_act", "silu")?;
    config.only("norm_topk_prob", true)?;
    config.only("n_shared_experts", 1)?;
    config.only("mlp_bias", false)?;
    let usual = Experts::new(config, "moe_intermediate_size")?;
    let activation = Activation::LimitedSilu { limit: config.positive("swiglu_limit")? };
    let scale = config.positive("routed_scaling_factor")?;
    Ok(Experts {
        activation,
        route: Route { scoring: Scoring::SqrtSoftplus, scale, ..usual.route },
        selection_bias: Some("gate.e_score_correction_bias"),
        router_role: Role::Small,
        shared: Some(SharedExperts {
            mlp: Mlp::sized("shared_experts", usual.width, activation),
            gate: None,
        }),
        ..usual
    })
}

/// For each layer, whether a table chooses its experts.
pub(crate) fn hashed_layers(config: &Config) -> Result<Vec<bool>> {
    let hashed: usize = config.get("num_hash_layers")?;
    let usual = |index| if index < hashed { "hash_moe" } else { "moe" }.to_owned();
    let is_hashed = |kind: String| match kind.as_str() {
        "hash_moe" => Ok(true),
        "moe" => Ok(false),
        _ => Err(config.invalid("mlp_layer_types", "a list of `hash_moe` and `moe`")),
    };
    per_layer(config, "mlp_layer_types", usual)?.into_iter().map(is_hashed).collect()
}

pub(crate) struct HashedExperts<'a> {
    pub(crate) experts: &'a Experts,
    pub(crate) vocab: usize,
}

impl Block for HashedExperts<'_> {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let Self { experts, vocab } = *self;
        let (w, Route { top_k, scale, .. }) = (layer.at(experts.name), experts.route);
        let table = Declared::matrix(vocab, top_k, w.at("gate.tid2eid").tensor(&[vocab, top_k]));
        let table = g.declare(table.with_role(Role::Ids { count: experts.count }));
        let inputs = [experts.router_logits(g, x, &w)?, g.token_ids()];
        let chosen = g.op_n(ops::ROUTE_BY_TOKEN, inputs, RouteByToken { table, scale })?;
        let routed = experts.run(g, x, chosen, &w)?;
        experts.add_shared(g, x, routed, &w)
    }
}
