//! Draft heads: a layer or a few that read a model's hidden state and its newest token, and predict the token after.
//!
//! A head's row at position `p` takes the state there and the token at `p + 1`, and gives logits for `p + 2`. Its own
//! state then stands in for the model's, which does not exist yet. One description gives three graphs:
//!
//! ```text
//!   the model's state ──► cache   fills the head's KV cache, and does no more
//!   the model's state ──► first ──► logits, state ──► next ──► logits, state ──► next ...
//! ```
//!
//! The main graph gains outputs and no ops, so that its logits are bit-identical with a head and without one.

mod separate;

use std::collections::HashSet;

use anyhow::{Result, ensure};

pub use self::separate::{HeadArchitecture, Target};
use crate::{BATCH_INVARIANT_ROWS, Graph, GraphId, Module, NamedGraph, OutputId, Rows, Value};

const CACHE: &str = "draft_cache";
const FIRST: &str = "draft_first";
const NEXT: &str = "draft_next";
const MODEL_STATES: [&str; 3] = ["state_0", "state_1", "state_2"];
const OWN_STATE: &str = "draft_state";

/// What to do about the head that a family's checkpoints may ship with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OwnHead {
    #[default]
    Absent,
    /// The head is left out, but the main graph is the one that it would need. That takes every row through its last
    /// layer, which a GPU may round differently.
    Unused,
    Described,
}

/// Places in the main graph's residual stream that a head may read.
#[derive(Clone, Debug, Default)]
pub struct Taps {
    /// The stream as each layer receives it. It is empty for a family whose layers don't say.
    pub layer_inputs: Vec<Value>,
    /// The selected rows, before the final norm.
    pub final_state: Option<Value>,
}

/// The state that a head's graph starts from.
#[derive(Clone, Copy)]
pub enum DraftInput<'a> {
    /// One input for each of the model's values that the head reads.
    Model(&'a [Value]),
    /// The [state](DraftOutput::state) that the head gave for the token before.
    Own(Value),
}

/// What a head gives for each selected row. Both must be exact.
#[derive(Clone, Copy)]
pub struct DraftOutput {
    pub state: Value,
    /// For the model's whole vocabulary.
    pub logits: Value,
}

/// Where a module's draft head is. Each of its graphs has the states that it reads as its first inputs, and any state
/// of its own as its first output.
#[derive(Clone, Debug)]
pub struct DraftHead {
    /// The main graph's outputs that it reads, and what they have a row for.
    pub model_states: Vec<OutputId>,
    pub model_rows: Rows,
    /// A head with no cache of its own reads the model's, and stays at one position while it drafts.
    pub cache: Option<GraphId>,
    pub first: GraphId,
    pub next: GraphId,
}

impl DraftHead {
    pub fn of(module: &Module) -> Option<Self> {
        let first = module.find_graph(FIRST).ok()?;
        let find_state = |name: &&str| module.find_output(GraphId::MAIN, name).ok();
        let model_states = Vec::from_iter(MODEL_STATES.iter().map_while(find_state));
        Some(Self {
            first,
            next: module.find_graph(NEXT).ok()?,
            cache: module.find_graph(CACHE).ok(),
            model_rows: module.shape(module.main().outputs[model_states.first()?.index].value).rows,
            model_states,
        })
    }
}

impl Graph {
    /// Adds a draft head that reads these values of the main graph. `describe` is called for each of its graphs, and
    /// the KV caches that it adds each time are the same ones.
    pub fn add_draft_head(
        &mut self,
        model_states: &[Value],
        describe: impl Fn(&mut Self, DraftInput) -> Result<DraftOutput>,
    ) -> Result<()> {
        let most = MODEL_STATES.len();
        ensure!((1..=most).contains(&model_states.len()), "a draft head reads 1 to {most} hidden states");
        let mut widths = Vec::new();
        for (name, &state) in MODEL_STATES.into_iter().zip(model_states) {
            self.output(name, state)?;
            widths.push(self.shape(state).width);
        }
        let without_head = self.states.clone();
        let from_model = |g: &mut Self| {
            g.states = without_head.clone();
            let ports = MODEL_STATES.into_iter().zip(&widths);
            let inputs = ports.map(|(name, &width)| g.input(name, Rows::Tokens, width));
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            describe(g, DraftInput::Model(&inputs))
        };

        let mut own_width = 0;
        self.add_graph(FIRST, |g| {
            let output = from_model(g)?;
            own_width = g.shape(output.state).width;
            g.end_draft_step(output)
        })?;
        ensure!(self.states.recurrent == without_head.recurrent, "a draft head can't have recurrent state");
        if self.states.paged.len() > without_head.paged.len() {
            self.add_graph(CACHE, |g| from_model(g).map(|_| keep_only_stores(g.open_graph())))?;
        }
        self.add_graph(NEXT, |g| {
            g.states = without_head.clone();
            let state = g.input(OWN_STATE, Rows::Tokens, own_width)?;
            let output = describe(g, DraftInput::Own(state))?;
            g.end_draft_step(output)
        })
    }

    fn end_draft_step(&mut self, output: DraftOutput) -> Result<()> {
        self.output(OWN_STATE, output.state)?;
        self.output(NamedGraph::LOGITS, output.logits)?;
        self.open_graph().max_rows = Some(BATCH_INVARIANT_ROWS);
        Ok(())
    }
}

/// Leaves the ops that give no value, which are those that write a cache, and the ops that they depend on.
fn keep_only_stores(graph: &mut NamedGraph) {
    let mut needed = HashSet::new();
    graph.nodes.reverse();
    graph.nodes.retain(|node| {
        let is_needed = node.outputs.is_empty() || node.outputs.iter().any(|value| needed.contains(value));
        if is_needed {
            needed.extend(node.inputs.iter().copied());
        }
        is_needed
    });
    graph.nodes.reverse();
}
