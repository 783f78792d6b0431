//! A rule's view of the graph: one node, and the links around it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Result, ensure};

use super::adapters::merged_factors;
use crate::ops::{AdapterFactors, Matmul};
use crate::{Attributes, GraphId, Module, Node, Op, Param, Value, Weight};

/// What should stand at some positions instead. The new nodes must give every value of the old ones that
/// is still read.
pub struct Rewrite(pub Vec<(usize, Vec<Node>)>);

impl Rewrite {
    pub(super) fn new_nodes(&self) -> impl Iterator<Item = &Node> {
        self.0.iter().flat_map(|(_, nodes)| nodes)
    }
}

/// A cursor that walks a graph's nodes in order.
pub struct Site<'a> {
    /// The weights and shapes. The nodes of the graph that is being walked are held in `places` meanwhile.
    pub module: &'a mut Module,
    graph: GraphId,
    /// A rewrite leaves positions as they are: a removed node leaves a gap, and new ones share a place.
    places: Vec<Vec<Node>>,
    /// One past the cursor's position.
    next: usize,
    producers: HashMap<Value, usize>,
    readers: HashMap<Value, Vec<usize>>,
    merged_weights: HashMap<Merge, Param>,
    /// By the merged weight, and the down factors of its parts.
    merged_factors: HashMap<(Param, Vec<Option<Param>>), Option<AdapterFactors>>,
}

/// Weights whose rows stand in one: end to end, or interleaved `run` at a time.
#[derive(PartialEq, Eq, Hash)]
struct Merge {
    parts: Vec<Param>,
    run: Option<usize>,
}

impl<'a> Site<'a> {
    pub(super) fn new(module: &'a mut Module) -> Self {
        Self {
            module,
            graph: GraphId::MAIN,
            places: Vec::new(),
            next: 0,
            producers: HashMap::new(),
            readers: HashMap::new(),
            merged_weights: HashMap::new(),
            merged_factors: HashMap::new(),
        }
    }

    /// Takes a graph's nodes, gives each a place of its own, and goes to the start.
    pub(super) fn enter(&mut self, graph: GraphId) {
        self.graph = graph;
        self.places = self.module.graphs[graph.0].nodes.drain(..).map(|node| vec![node]).collect();
        self.next = 0;
        self.producers.clear();
        self.readers.clear();
        for position in 0..self.places.len() {
            self.link(position);
        }
    }

    /// Gives the graph its nodes back.
    pub(super) fn leave(&mut self) {
        self.module.graphs[self.graph.0].nodes = self.places.drain(..).flatten().collect();
    }

    /// Moves to the next node, and says whether there is one.
    pub(super) fn advance(&mut self) -> bool {
        let found = (self.next..self.places.len()).find(|&at| !self.places[at].is_empty());
        self.next = found.map_or(self.places.len(), |at| at + 1);
        found.is_some()
    }

    pub(super) fn apply(&mut self, rewrite: Rewrite) {
        for (position, nodes) in rewrite.0 {
            let old_nodes = std::mem::replace(&mut self.places[position], nodes);
            for input in old_nodes.into_iter().flat_map(|node| node.inputs) {
                self.readers.entry(input).or_default().retain(|&reader| reader != position);
            }
            self.link(position);
        }
    }

    /// Records what the nodes at a position read and give.
    fn link(&mut self, position: usize) {
        for node in &self.places[position] {
            for &output in &node.outputs {
                self.producers.insert(output, position);
            }
            for &input in &node.inputs {
                self.readers.entry(input).or_default().push(position);
            }
        }
    }

    /// The cursor's position.
    pub fn position(&self) -> usize {
        self.next - 1
    }

    /// The node under the cursor.
    pub fn node(&self) -> &Node {
        &self.places[self.position()][0]
    }

    /// The node at a position, unless this rule's rewrites removed it or put several there.
    pub fn node_at(&self, at: usize) -> Option<&Node> {
        self.places.get(at).filter(|nodes| nodes.len() == 1).map(|nodes| &nodes[0])
    }

    /// The position and node that give `value`.
    pub fn producer(&self, value: Value) -> Option<(usize, &Node)> {
        let at = *self.producers.get(&value)?;
        Some((at, self.node_at(at)?))
    }

    /// The producer of `value`, if only one node reads that value, so that the two may become one.
    pub fn sole_producer(&self, value: Value) -> Option<(usize, &Node)> {
        if self.is_read_once(value) { self.producer(value) } else { None }
    }

    /// The position and node that read `value`, if nothing else does.
    pub fn sole_reader(&self, value: Value) -> Option<(usize, &Node)> {
        if !self.is_read_once(value) {
            return None;
        }
        let position = self.readers(value)[0];
        Some((position, self.node_at(position)?))
    }

    /// Whether one node reads `value`, and it is no output of the graph.
    fn is_read_once(&self, value: Value) -> bool {
        self.readers(value).len() == 1 && !self.module.graphs[self.graph.0].is_output(value)
    }

    /// Whether only the node under the cursor reads `value`, however many of its inputs that is.
    pub(super) fn is_read_only_here(&self, value: Value) -> bool {
        self.readers(value).iter().all(|&reader| reader == self.position())
            && !self.module.graphs[self.graph.0].is_output(value)
    }

    pub(super) fn is_graph_input(&self, value: Value) -> bool {
        self.module.graphs[self.graph.0].inputs.iter().any(|port| port.value == value)
    }

    /// Positions of the nodes that read `value`.
    pub fn readers(&self, value: Value) -> &[usize] {
        self.readers.get(&value).map_or(&[], Vec::as_slice)
    }

    /// Puts `nodes` in place of the one under the cursor, and takes out those at the `absorbed` positions.
    pub fn rewrite(&self, nodes: Vec<Node>, absorbed: impl IntoIterator<Item = usize>) -> Option<Rewrite> {
        let gaps = absorbed.into_iter().map(|at| (at, Vec::new()));
        Some(Rewrite(gaps.chain([(self.position(), nodes)]).collect()))
    }

    /// A new node that gives values which the graph already has.
    pub fn replacement<A: Attributes>(
        &mut self,
        op: Op<A>,
        inputs: &[Value],
        attrs: A,
        outputs: &[Value],
    ) -> Result<Node> {
        let mut node = self.module.node(op, inputs, attrs)?;
        let shapes =
            |values: &[Value]| values.iter().map(|&value| self.module.shape(value)).collect::<Vec<_>>();
        ensure!(shapes(&node.outputs) == shapes(outputs), "fusing into `{}` changes a shape", node.op);
        node.outputs = outputs.to_vec();
        Ok(node)
    }

    /// One weight with the rows of `parts`, end to end or interleaved `run` at a time. Asking again gives the same
    /// handle, so a layer that runs twice, or in two graphs, is still held once.
    pub(crate) fn merge_weights(&mut self, parts: Vec<Param>, run: Option<usize>) -> Result<Param> {
        let merge = Merge { parts, run };
        if let Some(&merged) = self.merged_weights.get(&merge) {
            return Ok(merged);
        }
        let weights =
            merge.parts.iter().map(|&part| self.module.weight(part).cloned()).collect::<Result<_>>()?;
        let merged = self.module.add_weight(match run {
            Some(run) => Weight::interleave(weights, run)?,
            None => Weight::concat(weights)?,
        });
        self.merged_weights.insert(merge, merged);
        Ok(merged)
    }

    /// The same for the adapters of the matmuls whose weights are now `merged`, if they have any.
    pub(super) fn merge_factors(
        &mut self,
        merged: Param,
        parts: &[Matmul],
        run: Option<usize>,
    ) -> Result<Option<AdapterFactors>> {
        let downs = parts.iter().map(|part| part.epilogue.adapters.map(|factors| factors.down)).collect();
        Ok(match self.merged_factors.entry((merged, downs)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(slot) => *slot.insert(merged_factors(self.module, parts, run)?),
        })
    }
}
