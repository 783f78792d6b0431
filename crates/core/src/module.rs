//! A described model: named graphs, and the weights and state that they share.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::{
    Attributes, Declared, Derived, Graph, Kind, Limits, Node, Op, Param, Shape, States, Taps, Value, Vision,
    Weight, Weights, ops,
};

/// All the graphs of one model. [`Graph::finish`](crate::Graph::finish) makes one.
///
/// A text model has only its [main graph](GraphId::MAIN), the decoder. A vision tower or a draft head is another.
/// A weight that several graphs declare is held once.
#[derive(Clone, Debug, Default)]
pub struct Module {
    /// The main graph comes first.
    pub graphs: Vec<NamedGraph>,
    pub states: States,
    pub taps: Taps,
    pub vision: Option<Vision>,
    /// See [`Graph::ignore`](crate::Graph::ignore).
    pub ignored: Vec<Weights>,
    /// See [`Graph::rename_tensors`](crate::Graph::rename_tensors).
    pub renames: &'static [(&'static str, &'static str)],
    /// See [`Graph::limit_length`](crate::Graph::limit_length).
    pub max_length: Option<usize>,
    /// How many adapters a [span](crate::Span::adapter) may choose among.
    pub adapters: usize,
    /// The shape of every value of every graph.
    shapes: Vec<Shape>,
    /// The data of every [`Param`], once it is bound.
    weights: Vec<Option<Weight>>,
    declared: Vec<(Param, Declared)>,
    by_declaration: HashMap<Declared, Param>,
}

/// Ops in the order that they run, between declared inputs and outputs.
#[derive(Clone, Debug, Default)]
pub struct NamedGraph {
    pub name: &'static str,
    pub inputs: Vec<Port>,
    /// Those of the inputs that no batch feeds.
    pub derived: Vec<(Value, Derived)>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Port>,
    /// A promise that no step has more tokens, which spares a backend the kernels for larger ones.
    pub max_rows: Option<usize>,
}

/// An input or an output of a graph.
#[derive(Clone, Copy, Debug)]
pub struct Port {
    pub name: &'static str,
    pub value: Value,
}

/// A place in [`Module::graphs`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct GraphId(pub usize);

/// A place in one graph's [inputs](NamedGraph::inputs).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InputId {
    pub graph: GraphId,
    pub index: usize,
}

/// A place in one graph's [outputs](NamedGraph::outputs).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutputId {
    pub graph: GraphId,
    pub index: usize,
}

impl GraphId {
    pub const MAIN: Self = Self(0);
}

impl NamedGraph {
    /// The name of the main graph.
    pub const MAIN: &str = "main";
    /// The name of a vision tower's graph.
    pub const TOWER: &str = "vision_tower";
    /// The name of the output from which tokens are drawn.
    pub const LOGITS: &str = "logits";
    /// The name of the output that has a vector or a score for each selected row, in a model that generates nothing.
    pub const POOLED: &str = "pooled";

    pub fn is_tower(&self) -> bool {
        self.name == Self::TOWER
    }

    pub fn logits(&self) -> Option<Value> {
        self.outputs.iter().find(|port| port.name == Self::LOGITS).map(|port| port.value)
    }

    /// Whether a token's results depend on the tokens after it, so that a sequence can't be cut into chunks.
    pub fn needs_whole_texts(&self) -> bool {
        self.nodes.iter().any(|node| [ops::BIDIRECTIONAL_ATTENTION.name, ops::POOL.name].contains(&node.op))
    }

    /// The value whose memory `value` lies in: itself, unless it is a slice.
    pub(crate) fn slice_source(&self, value: Value) -> Value {
        let slice = self.nodes.iter().find(|node| node.op == ops::SLICE.name && node.outputs[0] == value);
        slice.map_or(value, |slice| self.slice_source(slice.inputs[0]))
    }

    pub fn is_output(&self, value: Value) -> bool {
        self.outputs.iter().any(|port| port.value == value)
    }
}

impl Module {
    pub fn main(&self) -> &NamedGraph {
        &self.graphs[GraphId::MAIN.0]
    }

    /// The nodes of every graph.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.graphs.iter().flat_map(|graph| &graph.nodes)
    }

    /// The graph of its vision tower, if it has one.
    pub fn tower(&self) -> Option<&NamedGraph> {
        self.graphs.iter().find(|graph| graph.is_tower())
    }

    /// The sizes of a graph's steps, in a program that has these limits.
    pub fn limits_of(&self, graph: &NamedGraph, limits: &Limits) -> Limits {
        match self.vision.as_ref().filter(|_| graph.is_tower()) {
            Some(vision) => {
                let patches = vision.tile_tokens * vision.tower.group();
                Limits { rows: patches, context: patches, spans: 1, ..limits.clone() }
            }
            None => limits.clone(),
        }
    }

    pub fn find_graph(&self, name: &str) -> Result<GraphId> {
        let index = self.graphs.iter().position(|graph| graph.name == name);
        index.map(GraphId).with_context(|| format!("the model has no graph `{name}`"))
    }

    pub fn find_input(&self, graph: GraphId, name: &str) -> Result<InputId> {
        let index = self.graphs[graph.0].inputs.iter().position(|port| port.name == name);
        Ok(InputId { graph, index: index.with_context(|| format!("the graph has no input `{name}`"))? })
    }

    pub fn find_output(&self, graph: GraphId, name: &str) -> Result<OutputId> {
        let index = self.graphs[graph.0].outputs.iter().position(|port| port.name == name);
        Ok(OutputId { graph, index: index.with_context(|| format!("the graph has no output `{name}`"))? })
    }

    /// The width of the main graph's logits, or if it has none, the number of tokens that it can read.
    pub fn vocab(&self) -> Result<usize> {
        let logits = self.main().logits().map(|logits| self.shape(logits).width);
        logits.or(self.input_vocab(self.main())).context("the model neither reads tokens nor gives logits")
    }

    /// If the graph takes token ids, the bound that they must stay below. An id must have a row in every table that it is
    /// looked up in.
    pub(crate) fn input_vocab(&self, graph: &NamedGraph) -> Option<usize> {
        if !graph.inputs.iter().any(|port| self.shape(port.value).kind == Kind::TokenId) {
            return None;
        }
        let reads_tokens =
            |node: &&Node| node.inputs.last().is_some_and(|&ids| self.shape(ids).kind == Kind::TokenId);
        let table_rows = graph.nodes.iter().filter(reads_tokens).filter_map(|node| {
            let embedding = node.attrs(ops::EMBED).map(|embed| embed.table);
            Some(embedding.or(node.attrs(ops::ROUTE_BY_TOKEN).map(|route| route.table))?.rows)
        });
        let logits_width = graph.logits().map(|logits| self.shape(logits).width);
        Some(table_rows.min().or(logits_width).unwrap_or(i32::MAX as usize))
    }

    pub fn shape(&self, value: Value) -> Shape {
        self.shapes[value.0]
    }

    pub(crate) fn new_value(&mut self, shape: Shape) -> Value {
        self.shapes.push(shape);
        Value(self.shapes.len() - 1)
    }

    /// Like [`Graph::derived`](crate::Graph::derived), for a graph that is finished.
    pub fn derived(&mut self, graph: GraphId, derived: Derived) -> Value {
        if let Some(&(value, _)) = self.graphs[graph.0].derived.iter().find(|(_, other)| *other == derived) {
            return value;
        }
        let value = self.new_value(derived.shape());
        self.graphs[graph.0].inputs.push(Port { name: derived.name(), value });
        self.graphs[graph.0].derived.push((value, derived));
        value
    }

    /// Checks an op's inputs and makes values for its outputs. The caller puts the node in a graph.
    pub fn node<A: Attributes>(&mut self, op: Op<A>, inputs: impl AsRef<[Value]>, attrs: A) -> Result<Node> {
        let inputs = inputs.as_ref().to_vec();
        let shapes: Vec<_> = inputs.iter().map(|&input| self.shape(input)).collect();
        let results = (op.shapes)(&attrs, &shapes).with_context(|| format!("in op `{}`", op.name))?;
        ensure!(
            shapes.is_sorted_by_key(|shape| shape.kind.is_in_step_table()),
            "op `{}` must take token ids and positions after its other inputs",
            op.name
        );
        for result in &results {
            ensure!(result.width > 0, "op `{}` would give an empty result", op.name);
            ensure!(!result.kind.is_in_step_table(), "op `{}` can't give token ids or positions", op.name);
        }
        let outputs = results.into_iter().map(|shape| self.new_value(shape)).collect();
        Ok(Node { op: op.name, inputs, outputs, attrs: Arc::new(attrs) })
    }

    /// See [`Graph::declare`](crate::Graph::declare).
    pub fn declare(&mut self, declared: Declared) -> Param {
        if let Some(&param) = self.by_declaration.get(&declared) {
            return param;
        }
        let param = Param { index: self.weights.len(), rows: declared.rows, cols: declared.cols };
        self.weights.push(None);
        self.by_declaration.insert(declared.clone(), param);
        self.declared.push((param, declared));
        param
    }

    /// The weights that a checkpoint must supply.
    pub fn declared(&self) -> &[(Param, Declared)] {
        &self.declared
    }

    /// Gives every declared weight its data.
    pub fn bind(&mut self, mut find: impl FnMut(&Declared) -> Result<Weight>) -> Result<()> {
        for (param, declared) in &self.declared {
            let weight = find(declared)?;
            let fits = (weight.rows, weight.cols) == (param.rows, param.cols);
            ensure!(fits, "{weight:?} should be {} x {}, going by the config", param.rows, param.cols);
            self.weights[param.index] = Some(weight);
        }
        Ok(())
    }

    /// Adds a part whose weights are in another checkpoint, to a module that is bound. Two checkpoints may use the
    /// same names, so `describe` and `bind` see only the new part's declarations.
    pub fn with_part(
        mut self,
        describe: impl FnOnce(&mut Graph) -> Result<()>,
        bind: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Self> {
        let result = self.main().outputs[0].value;
        let earlier = std::mem::take(&mut self.declared);
        self.by_declaration.clear();
        self.ignored.clear();
        self.renames = &[];

        let mut graph = Graph::reopen(self);
        describe(&mut graph)?;
        let mut module = graph.finish(result)?;
        bind(&mut module)?;
        module.declared.splice(..0, earlier);
        Ok(module)
    }

    /// Adds a weight that is already bound, such as an adapter's or a merged one.
    pub fn add_weight(&mut self, weight: Weight) -> Param {
        let param = Param { index: self.weights.len(), rows: weight.rows, cols: weight.cols };
        self.weights.push(Some(weight));
        param
    }

    /// The value of a weight that has only one.
    pub fn scalar(&self, param: Param) -> Result<f32> {
        Ok(self.weight(param)?.to_f32()?[0])
    }

    pub fn weight(&self, param: Param) -> Result<&Weight> {
        self.weights[param.index].as_ref().context("the model's weights are not bound yet")
    }
}
