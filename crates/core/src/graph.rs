//! What a model crate describes itself with.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};

use crate::{
    Attributes, DType, Declared, Derived, GraphId, Kind, Module, NamedGraph, Node, Op, OwnHead, Param,
    Pooling, Port, Role, Rows, Shape, Slab, States, Taps, Value, Vision, Weight, Weights, ops,
};

/// A graph that is being described: declare its inputs, append its ops in order, and declare its outputs.
///
/// It starts as the model's main graph. [`add_graph`](Self::add_graph) describes another beside it.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// The KV caches and recurrent states, which all the model's graphs share.
    pub states: States,
    pub taps: Taps,
    /// A family that [has a head of its own](crate::Architecture::with_own_head) describes it if this says so.
    pub own_head: OwnHead,
    /// What the family's description should give.
    pub readout: Readout,
    /// The weights, and the graphs that are complete.
    module: Module,
    open: OpenGraph,
}

/// What is wanted of a model's last layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Readout {
    /// The logits of the selected rows.
    #[default]
    Logits,
    /// The final hidden state of every token.
    States,
    /// The final hidden state of each text's last token. A decoder may give only the selected rows.
    LastState,
    /// One score for each text, from the head that the family has for classifying sequences.
    Score,
}

#[derive(Clone, Debug, Default)]
struct OpenGraph {
    graph: NamedGraph,
    /// The values that it may read.
    values: HashSet<Value>,
    /// Whether it was begun by [`Graph::add_graph`].
    is_added: bool,
}

impl Graph {
    /// The input that holds each token's id.
    pub fn token_ids(&mut self) -> Value {
        self.step_table_input("token_ids", Kind::TokenId)
    }

    /// The input that holds each token's position in its sequence.
    pub fn positions(&mut self) -> Value {
        self.step_table_input("positions", Kind::Position)
    }

    /// The input that holds a number or a few for each token, which follow from the step's tokens and spans.
    pub fn derived(&mut self, derived: Derived) -> Value {
        if let Some(&(value, _)) = self.open.graph.derived.iter().find(|(_, other)| *other == derived) {
            return value;
        }
        let value = self.add_input(derived.name(), derived.shape());
        self.open.graph.derived.push((value, derived));
        value
    }

    /// One row for each text, from the rows that `x` has for its tokens. A step selects each text's last row.
    pub fn pool(&mut self, x: Value, pooling: Pooling) -> Result<Value> {
        let reduction = match pooling {
            Pooling::Last if self.shape(x).rows == Rows::Outputs => return Ok(x),
            Pooling::Last => return self.op(ops::SELECT_ROWS, [x], ()),
            Pooling::Max => ops::Reduction::Max,
            _ => ops::Reduction::WeightedSum,
        };
        let shares = self.derived(Derived::PoolShares(pooling));
        self.op(ops::POOL, [x, shares], reduction)
    }

    /// States that the model can't read a sequence of more tokens than this, whatever a user asks for.
    pub fn limit_length(&mut self, tokens: usize) {
        self.module.max_length = Some(tokens);
    }

    /// Declares an input of f32 rows, such as another graph's hidden states. Each step of this
    /// graph must feed it, from the host or from an [output](Self::output) that stayed on the device.
    pub fn input(&mut self, name: &'static str, rows: Rows, width: usize) -> Result<Value> {
        self.typed_input(name, rows, width, Kind::Exact)
    }

    pub(crate) fn typed_input(
        &mut self,
        name: &'static str,
        rows: Rows,
        width: usize,
        kind: Kind,
    ) -> Result<Value> {
        ensure!(width > 0, "the input `{name}` would be empty");
        ensure!(self.open.graph.inputs.iter().all(|port| port.name != name), "two inputs are named `{name}`");
        Ok(self.add_input(name, Shape { rows, width, kind }))
    }

    /// Declares `value`, which must be [exact](Kind::Exact), as an output, and gives it back. It stays on the
    /// device until this graph runs again. Tokens are drawn from the output that is named `logits`.
    pub fn output(&mut self, name: &'static str, value: Value) -> Result<Value> {
        self.expect_own(&[value])?;
        let shape = self.shape(value);
        if name == NamedGraph::LOGITS {
            let proper = (shape.rows, shape.kind) == (Rows::Outputs, Kind::Exact);
            ensure!(proper, "a model's logits must be exact values of the selected rows");
        }
        ensure!(shape.kind == Kind::Exact, "the output `{name}` must be an exact value");
        // Feeding such an output back to its own input would copy memory over itself.
        let source = self.open.graph.slice_source(value);
        let is_input = self.open.graph.inputs.iter().any(|port| port.value == source);
        ensure!(
            !is_input || name == NamedGraph::LOGITS,
            "the output `{name}` must be computed, and not an input"
        );
        let outputs = &mut self.open.graph.outputs;
        ensure!(outputs.iter().all(|port| port.name != name), "two outputs are named `{name}`");
        outputs.push(Port { name, value });
        Ok(value)
    }

    /// Describes another graph of the model, such as a vision tower or a draft head. It shares the model's weights
    /// and state, and has inputs, values and outputs of its own.
    pub fn add_graph(
        &mut self,
        name: &'static str,
        describe: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let graph = NamedGraph { name, ..NamedGraph::default() };
        let outer =
            std::mem::replace(&mut self.open, OpenGraph { graph, values: HashSet::new(), is_added: true });
        let described = describe(self);
        let inner = std::mem::replace(&mut self.open, outer);
        described.with_context(|| format!("in the graph `{name}`"))?;
        let is_taken = name == NamedGraph::MAIN || self.module.find_graph(name).is_ok();
        ensure!(!is_taken, "two graphs are named `{name}`");
        self.module.graphs.push(inner.graph);
        Ok(())
    }

    /// Whether ops are being appended to the main graph.
    pub fn is_main(&self) -> bool {
        !self.open.is_added
    }

    /// Appends an op that has one output.
    pub fn op<A: Attributes>(&mut self, op: Op<A>, inputs: impl AsRef<[Value]>, attrs: A) -> Result<Value> {
        let [output] = self.op_n(op, inputs, attrs)?;
        Ok(output)
    }

    /// Appends an op that has `N` outputs.
    pub fn op_n<A: Attributes, const N: usize>(
        &mut self,
        op: Op<A>,
        inputs: impl AsRef<[Value]>,
        attrs: A,
    ) -> Result<[Value; N]> {
        self.expect_own(inputs.as_ref()).with_context(|| format!("in op `{}`", op.name))?;
        let node = self.module.node(op, inputs, attrs)?;
        let outputs = <[Value; N]>::try_from(&node.outputs[..])
            .with_context(|| format!("`{}` does not have {N} outputs", node.op))?;
        self.open.values.extend(outputs);
        self.open.graph.nodes.push(node);
        Ok(outputs)
    }

    pub fn shape(&self, value: Value) -> Shape {
        self.module.shape(value)
    }

    /// The ops that have been appended so far.
    pub fn nodes(&self) -> &[Node] {
        &self.open.graph.nodes
    }

    /// States that the model needs a weight. Declaring it again, in any graph, gives the same handle, which is how
    /// a tied head shares its table.
    pub fn declare(&mut self, mut declared: Declared) -> Param {
        if self.open.graph.is_tower() && declared.role == Role::Matrix {
            declared.role = Role::Tower;
        }
        self.module.declare(declared)
    }

    /// Adds a weight whose data the caller already has, so that no checkpoint is asked for it.
    pub fn add_weight(&mut self, weight: Weight) -> Param {
        self.module.add_weight(weight)
    }

    /// States that a checkpoint may have tensors under `module`, although the model's own code does not use them.
    pub fn ignore(&mut self, module: Weights) {
        self.module.ignored.push(module);
    }

    /// A weight that no checkpoint stores, with `value` as every element.
    pub fn constant(&mut self, rows: usize, cols: usize, value: f32) -> Param {
        let slab = Slab::dense(DType::F32, cols, &vec![value; rows * cols]);
        self.add_weight(Weight::from_slab("a constant", slab))
    }

    /// For a family that was published under names of its own: replaces each run of parts, such as `attn.wq_a`, with
    /// another in every stored tensor's name. The pairs apply in order, and must leave the declared names as they are.
    pub fn rename_tensors(&mut self, renames: &'static [(&'static str, &'static str)]) {
        self.module.renames = renames;
    }

    /// Ends the description. `result` becomes the main graph's logits, unless it is already one of its outputs.
    pub fn finish(mut self, result: Value) -> Result<Module> {
        if !self.open.graph.is_output(result) {
            self.output(NamedGraph::LOGITS, result)?;
        }
        let mut module = self.module;
        module.graphs.insert(0, NamedGraph { name: NamedGraph::MAIN, ..self.open.graph });
        module.states = self.states;
        module.taps = self.taps;
        Ok(module)
    }

    /// Takes up the description of a finished module again, in its main graph.
    pub(crate) fn reopen(mut module: Module) -> Self {
        let graph = module.graphs.remove(GraphId::MAIN.0);
        let values = graph.nodes.iter().flat_map(|node| &node.outputs).copied().collect();
        let (states, taps) = (module.states.clone(), module.taps.clone());
        Self {
            states,
            taps,
            own_head: OwnHead::Absent,
            readout: Readout::Logits,
            module,
            open: OpenGraph { graph, values, is_added: false },
        }
    }

    /// Gives the model a feature store, for a tower that has been described.
    pub fn set_vision(&mut self, vision: Vision) {
        self.module.vision = Some(vision);
    }

    /// What the model sees with, as far as the open graph is concerned.
    pub(crate) fn vision(&self) -> Option<&Vision> {
        self.module.vision.as_ref().filter(|_| self.is_main())
    }

    pub(crate) fn open_graph(&mut self) -> &mut NamedGraph {
        &mut self.open.graph
    }

    fn step_table_input(&mut self, name: &'static str, kind: Kind) -> Value {
        let declared = self.open.graph.inputs.iter().find(|port| self.shape(port.value).kind == kind);
        match declared {
            Some(port) => port.value,
            None => self.add_input(name, Shape { rows: Rows::Tokens, width: 1, kind }),
        }
    }

    fn add_input(&mut self, name: &'static str, shape: Shape) -> Value {
        let value = self.module.new_value(shape);
        self.open.values.insert(value);
        self.open.graph.inputs.push(Port { name, value });
        value
    }

    fn expect_own(&self, values: &[Value]) -> Result<()> {
        ensure!(
            values.iter().all(|value| self.open.values.contains(value)),
            "the value belongs to another graph; make it an output there and an input here"
        );
        Ok(())
    }
}
