//! Sets of providers with no kernels behind them, and a small model to plan.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use celer_core::ops::{self, Activation, Attention, Embed, Matmul, RmsNorm, Rope, Route, Stack};
use celer_core::{
    Abilities, DType, Graph, Limits, Paged, Plan, PlanOptions, Precision, Slab, Value, Values, Weight,
    Weights, require,
};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

/// Registers a provider in `set`, named after that, for each op.
macro_rules! provide {
    ($set:literal, $priority:literal, $supports:expr, [$($op:ident),*]) => {
        $(celer_core::inventory::submit!(celer_core::Provider {
            set: $set,
            op: celer_core::ops::$op.name,
            name: $set,
            priority: $priority,
            supports: $supports,
            build: &(),
        });)*
    };
}
pub(crate) use provide;

provide!("plain", 0, |_| Ok(()), [EMBED, RMS_NORM, ADD, SELECT_ROWS, ROUTE, EXPERT_SUM]);
provide!("plain", 0, |query| require(query.node.expect(ops::MATMUL)?.is_plain(), "it is fused"), [MATMUL]);
provide!("mixing", 0, |_| Ok(()), [ROPE, KV_APPEND, ATTENTION, GATED]);

const WIDTH: usize = 16;

#[derive(Default)]
pub(crate) struct Model {
    pub(crate) no_rope: bool,
    pub(crate) experts: bool,
    /// The weight of this name is f16, and the others are f32.
    pub(crate) odd_format: Option<&'static str>,
}

impl Model {
    /// One decoder layer.
    fn build(&self, g: &mut Graph) -> Result<Value> {
        let w = Weights::default();
        let matrix = |g: &mut Graph, name, rows| g.declare(w.at(name).matrix(rows, WIDTH));
        let project = |g: &mut Graph, name, x, ids: Option<Value>| match ids {
            None => {
                let matmul = Matmul::new(matrix(g, name, WIDTH));
                g.op(ops::MATMUL, [x], matmul)
            }
            Some(ids) => {
                let matmul = Matmul::new(matrix(g, name, WIDTH * WIDTH));
                g.op(ops::MATMUL, [x, ids], Matmul { stack: Stack::PerExpert(WIDTH), ..matmul })
            }
        };
        let norm = RmsNorm { gain: g.declare(w.at("norm").gain(WIDTH)), eps: 1e-6, offset: 0.0 };
        let table = matrix(g, "table", WIDTH);
        let ids = g.token_ids();
        let x = g.op(ops::EMBED, [ids], Embed { table, scale: 1.0 })?;

        let h = g.op(ops::RMS_NORM, [x], norm)?;
        let [mut q, mut k, v] =
            [project(g, "q", h, None)?, project(g, "k", h, None)?, project(g, "v", h, None)?];
        if !self.no_rope {
            let frequencies = [1.0; WIDTH / 2].into();
            let rope = Rope {
                head_dim: WIDTH,
                start: 0,
                frequencies,
                long_frequencies: None,
                interleaved: false,
                magnitude: 1.0,
                shift: 0,
                axes: None,
            };
            let positions = g.positions();
            (q, k) = (g.op(ops::ROPE, [q, positions], rope.clone())?, g.op(ops::ROPE, [k, positions], rope)?);
        }
        let cache =
            g.states.add_paged(Paged { heads: 1, key_dim: WIDTH, values: Values::Own(WIDTH), window: None });
        let [] = g.op_n(ops::KV_APPEND, [k, v], cache)?;
        let h = g.op(
            ops::ATTENTION,
            [q],
            Attention { cache, scale: 1.0, cap: None, sinks: None, looks_ahead: false },
        )?;
        let h = project(g, "o", h, None)?;
        let x = g.op(ops::ADD, [x, h], 1.0)?;

        let h = g.op(ops::RMS_NORM, [x], norm)?;
        let route = Route { normalize: false, ..Route::softmax(1) };
        let ids = self.experts.then(|| g.op_n(ops::ROUTE, [h], route)).transpose()?.map(|[ids, _]| ids);
        let halves = [project(g, "gate", h, ids)?, project(g, "up", h, ids)?];
        let h = g.op(ops::GATED, halves, Activation::Silu)?;
        g.op(ops::SELECT_ROWS, [h], ())
    }

    pub(crate) fn plan(&self, abilities: &Abilities, options: &PlanOptions) -> Result<Plan> {
        let mut graph = Graph::default();
        let logits = self.build(&mut graph)?;
        let mut module = graph.finish(logits)?;
        module.bind(|declared| {
            let odd = self
                .odd_format
                .is_some_and(|name| format!("{:?}", declared.origin).contains(&format!("\"{name}.")));
            let values = vec![0.0; declared.rows * declared.cols];
            Ok(Weight::from_slab(
                "w",
                Slab::dense(if odd { DType::F16 } else { DType::F32 }, declared.cols, &values),
            ))
        })?;
        let limits = Limits { rows: 4, outputs: 4, spans: 1, context: 32, blocks: vec![1], slots: 0 };
        Plan::new(module, abilities, limits, options)
    }
}

pub(crate) fn abilities(kernel_sets: &'static [&'static str]) -> Abilities {
    Abilities {
        kernel_sets,
        features: Vec::new(),
        precision: Precision::F32,
        activation: DType::F32,
        cache: DType::F32,
        default_switches: &[],
        bit_identical_switches: true,
        batch_invariant_rows: usize::MAX,
        deterministic: true,
        asynchronous: false,
        step_rows: 4,
        max_patches: usize::MAX,
        matrix_alignment: [1, 1],
        lazy_state: true,
        settings: Default::default(),
    }
}

/// The messages that `work` logs.
pub(crate) fn notes(work: impl FnOnce()) -> Vec<String> {
    let notes = Arc::new(Notes::default());
    tracing::subscriber::with_default(notes.clone(), work);
    notes.0.lock().unwrap().clone()
}

#[derive(Default)]
struct Notes(Mutex<Vec<String>>);

impl Subscriber for Notes {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn event(&self, event: &Event) {
        event.record(&mut |_: &Field, value: &dyn Debug| self.0.lock().unwrap().push(format!("{value:?}")));
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
