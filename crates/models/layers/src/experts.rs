//! A mixture of experts (MoE): many gated MLPs, of which a router picks a few for each token.
//!
//! References:
//!
//! - [The sparsely-gated mixture of experts](https://arxiv.org/abs/1701.06538), for top-k softmax routing
//! - [Auxiliary-loss-free load balancing](https://arxiv.org/abs/2408.15664), for the selection bias
//! - [DeepSeek-V3](https://arxiv.org/abs/2412.19437), for sigmoid scores, expert groups and shared experts

use anyhow::{Result, ensure};
use celer_core::ops::{self, Activation, ExpertGroups, Matmul, Route, Scoring, Stack};
use celer_core::{Config, Declared, Graph, Kind, Origin, Role, Value, Weights};

use crate::mlp::numbered_name;
use crate::{Block, Mlp};

#[derive(Clone, Debug)]
pub struct Experts {
    /// Its module within a layer.
    pub name: &'static str,
    /// The router's module within that one.
    pub router: &'static str,
    pub count: usize,
    /// The intermediate size of one expert.
    pub width: usize,
    pub activation: Activation,
    /// Without a gate projection, the up projection gates itself.
    pub gated: bool,
    pub route: Route,
    /// Where in the mixture's module the router's selection bias is, if it has one.
    pub selection_bias: Option<&'static str>,
    /// Whether quantizing applies to the router.
    pub router_role: Role,
    /// Where checkpoints keep a projection's matrices.
    pub weights: fn(&Projection) -> Origin,
    /// Where they keep its biases. A family that has these has one on the router too.
    pub biases: Option<fn(&Projection) -> Origin>,
    pub shared: Option<SharedExperts>,
}

/// An MLP that every token goes through, beside its chosen experts.
#[derive(Clone, Copy, Debug)]
pub struct SharedExperts {
    pub mlp: Mlp,
    /// A module that scales the result through a sigmoid.
    pub gate: Option<&'static str>,
}

/// One of the three projections of all a layer's experts, for a family to say how it is stored.
#[derive(Clone, Debug)]
pub struct Projection {
    /// The mixture's module.
    pub module: Weights,
    /// `gate_proj`, `up_proj` or `down_proj`.
    pub name: &'static str,
    /// Which half of a fused tensor it is: 0 for `gate_proj`, 1 for `up_proj`, and none for `down_proj`.
    pub half: Option<usize>,
    /// Experts, and the rows and columns of each.
    pub shape: [usize; 3],
}

impl Projection {
    /// One tensor for all experts, as MLX stores them.
    pub fn stacked(&self) -> Origin {
        self.module.at("switch_mlp").at(self.name).weight(&self.shape)
    }

    /// A module called `name` for each expert.
    pub fn one_by_one(&self, name: &str) -> Origin {
        self.module.at("experts.#").at(name).weight(&self.shape[1..]).numbered(self.shape[0])
    }

    /// The names that Mixtral began, or MLX's, or those of transformers.
    pub fn numbered(&self) -> Origin {
        self.stacked().or(self.one_by_one(numbered_name(self.half))).or(self.as_in_transformers())
    }

    /// Two tensors for all experts. In the first, each expert's gate rows come before its up rows.
    pub fn fused(&self, gate_up: &str, down: &str) -> Origin {
        let [count, rows, cols] = self.shape;
        let Some(half) = self.half else { return self.module.at(down).tensor(&self.shape) };
        self.module
            .at(gate_up)
            .tensor(&[count, 2 * rows, cols])
            .rows(half * rows..(half + 1) * rows, 2 * rows)
    }

    /// How transformers holds every family's experts once they are loaded, and so how PEFT names them.
    pub fn as_in_transformers(&self) -> Origin {
        self.fused("experts.gate_up_proj", "experts.down_proj")
    }

    /// The tensor names and layouts that most families use.
    pub fn usual(&self) -> Origin {
        self.stacked().or(self.one_by_one(self.name)).or(self.as_in_transformers())
    }
}

impl Experts {
    /// Softmax routing, with weights that add up to one. `width_key` gives an expert's intermediate size.
    pub fn new(config: &Config, width_key: &str) -> Result<Self> {
        let keys = ["n_routed_experts", "num_experts", "num_local_experts"];
        let count = config.count(keys.into_iter().find(|key| config.states(key)).unwrap_or("num_experts"))?;
        let top_k = config.count("num_experts_per_tok")?;
        ensure!(top_k <= count, config.invalid("num_experts_per_tok", format_args!("at most {count}")));
        Ok(Self {
            name: "mlp",
            router: "gate",
            count,
            width: config.width(width_key)?,
            activation: Mlp::activation(config, "hidden_act")?,
            gated: true,
            route: Route::softmax(top_k),
            selection_bias: None,
            router_role: Role::Router,
            weights: Projection::usual,
            biases: None,
            shared: None,
        })
    }

    /// Qwen's mixture, with one shared expert behind a gate.
    pub fn with_gated_shared_expert(config: &Config) -> Result<Self> {
        let routed = Self::new(config, "moe_intermediate_size")?;
        let width = config.width("shared_expert_intermediate_size")?;
        let mlp = Mlp::sized("shared_expert", width, routed.activation);
        Ok(Self { shared: Some(SharedExperts { mlp, gate: Some("shared_expert_gate") }), ..routed })
    }

    /// DeepSeek V3's mixture: sigmoid scores, a load-balancing bias, expert groups and shared experts.
    pub fn balanced(config: &Config) -> Result<Self> {
        config.only("scoring_func", "sigmoid")?;
        config.only("topk_method", "noaux_tc")?;
        config.only("moe_layer_freq", 1)?;
        let mut experts = Self::new(config, "moe_intermediate_size")?;
        let (count, keep) = (config.count("n_group")?, config.count("topk_group")?);
        ensure!(
            experts.count.is_multiple_of(count),
            config.invalid("n_group", "a divisor of `n_routed_experts`")
        );
        ensure!(keep <= count, config.invalid("topk_group", "at most `n_group`"));
        experts.route = Route {
            scoring: Scoring::Sigmoid,
            groups: (keep < count).then_some(ExpertGroups { count, keep }),
            normalize: config.flag("norm_topk_prob")?,
            scale: config.positive("routed_scaling_factor")?,
            ..experts.route
        };
        experts.selection_bias = Some("gate.e_score_correction_bias");
        // No library quantizes this kind of router.
        experts.router_role = Role::Small;
        if config.optional::<usize>("n_shared_experts")?.is_some_and(|shared| shared > 0) {
            let width = config.count("n_shared_experts")? * experts.width;
            let mlp = Mlp::sized("shared_experts", width, experts.activation);
            experts.shared = Some(SharedExperts { mlp, gate: None });
        }
        Ok(experts)
    }

    /// Each token's experts, and the routing weight of each. `module` is the mixture's.
    pub fn choose(&self, g: &mut Graph, x: Value, module: &Weights) -> Result<[Value; 2]> {
        let selection_bias = self
            .selection_bias
            .map(|name| g.declare(module.at(name).vector(self.count).with_role(Role::Buffer)));
        let logits = self.router_logits(g, x, module)?;
        g.op_n(ops::ROUTE, [logits], Route { bias: selection_bias, ..self.route })
    }

    pub fn router_logits(&self, g: &mut Graph, x: Value, module: &Weights) -> Result<Value> {
        let (router, count) = (module.at(self.router), self.count);
        let weight = g.declare(router.matrix(count, g.shape(x).width).with_role(self.router_role));
        let bias = self.biases.map(|_| g.declare(router.at("bias").vector(count)));
        g.op(ops::MATMUL, [x], Matmul { bias, kind: Kind::Exact, ..Matmul::new(weight) })
    }

    /// The weighted sum of what the [chosen](Self::choose) experts make of `x`.
    pub fn run(&self, g: &mut Graph, x: Value, [ids, shares]: [Value; 2], module: &Weights) -> Result<Value> {
        let hidden = g.shape(x).width;
        let project = |g: &mut Graph, x, name, half, rows, cols| {
            let projection =
                Projection { module: module.clone(), name, half, shape: [self.count, rows, cols] };
            self.project(g, [x, ids], &projection)
        };
        let gate = self.gated.then(|| project(g, x, "gate_proj", Some(0), self.width, hidden)).transpose()?;
        let up = project(g, x, "up_proj", Some(1), self.width, hidden)?;
        let h = g.op(ops::GATED, [gate.unwrap_or(up), up], self.activation)?;
        let results = project(g, h, "down_proj", None, hidden, self.width)?;
        g.op(ops::EXPERT_SUM, [results, shares], ())
    }

    fn project(&self, g: &mut Graph, inputs: [Value; 2], projection: &Projection) -> Result<Value> {
        let [experts, rows, cols] = projection.shape;
        let weight = g.declare(Declared::matrix(experts * rows, cols, (self.weights)(projection)));
        let bias = self.biases.map(|origin| g.declare(Declared::vector(experts * rows, origin(projection))));
        g.op(ops::MATMUL, inputs, Matmul { bias, stack: Stack::PerExpert(experts), ..Matmul::new(weight) })
    }

    /// Adds to the `routed` result what the shared experts make of `x`, if there are any.
    pub fn add_shared(&self, g: &mut Graph, x: Value, routed: Value, w: &Weights) -> Result<Value> {
        let Some(SharedExperts { mlp, gate }) = self.shared else { return Ok(routed) };
        let mut shared = mlp.apply(g, x, w)?;
        if let Some(name) = gate {
            let weight = g.declare(w.at(name).matrix(1, g.shape(x).width).with_role(Role::Router));
            let gate = g.op(ops::MATMUL, [x], Matmul { kind: Kind::Exact, ..Matmul::new(weight) })?;
            shared = g.op(ops::GATED, [gate, shared], Activation::Sigmoid)?;
        }
        g.op(ops::ADD, [routed, shared], 1.0)
    }
}

impl Block for Experts {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let w = layer.at(self.name);
        let chosen = self.choose(g, x, &w)?;
        let routed = self.run(g, x, chosen, &w)?;
        self.add_shared(g, x, routed, &w)
    }
}
