//! A rule's view of the graph: one node, and the links around it.

use std::any::Any;
use std::collections::HashMap;
use std::fmt::Debug;

use anyhow::Result;

use crate::{Graph, Node, Op, Param, Value, Weight};

/// What should stand at some positions instead. The new nodes must give every value of the old ones that
/// is still read.
pub struct Rewrite(pub Vec<(usize, Vec<Node>)>);

/// A cursor that walks a graph's nodes in order.
pub struct Site<'a> {
    /// Its weights and shapes. Its nodes are held here until the pass ends.
    pub graph: &'a mut Graph,
    /// A rewrite leaves positions as they are: a removed node leaves a gap, and new ones share a place.
    places: Vec<Vec<Node>>,
    /// One past the cursor's position.
    next: usize,
    logits: Value,
    producers: HashMap<Value, usize>,
    readers: HashMap<Value, Vec<usize>>,
    merged: HashMap<(Vec<Param>, Option<usize>), Param>,
}

impl<'a> Site<'a> {
    pub(super) fn new(graph: &'a mut Graph, logits: Value) -> Self {
        let places = vec![std::mem::take(&mut graph.nodes)];
        let (producers, readers, merged) = Default::default();
        Self { graph, places, next: 0, logits, producers, readers, merged }
    }

    /// Gives each node a place of its own again, and goes back to the start.
    pub(super) fn rewind(&mut self) {
        self.places = self.places.drain(..).flatten().map(|node| vec![node]).collect();
        self.next = 0;
        self.producers.clear();
        self.readers.clear();
        (0..self.places.len()).for_each(|at| self.link(at));
    }

    pub(super) fn advance(&mut self) -> bool {
        let found = (self.next..self.places.len()).find(|&at| !self.places[at].is_empty());
        self.next = found.map_or(self.places.len(), |at| at + 1);
        found.is_some()
    }

    pub(super) fn apply(&mut self, rewrite: Rewrite) {
        for (at, nodes) in rewrite.0 {
            for input in
                std::mem::replace(&mut self.places[at], nodes).into_iter().flat_map(|node| node.inputs)
            {
                self.readers.entry(input).or_default().retain(|&reader| reader != at);
            }
            self.link(at);
        }
    }

    pub(super) fn finish(self) {
        self.graph.nodes = self.places.into_iter().flatten().collect();
    }

    fn link(&mut self, at: usize) {
        for node in &self.places[at] {
            self.producers.extend(node.outputs.iter().map(|&output| (output, at)));
            node.inputs.iter().for_each(|&input| self.readers.entry(input).or_default().push(at));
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
        self.producer(value).filter(|_| self.readers(value).len() == 1 && value != self.logits)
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
    pub fn replacement<A>(&mut self, op: Op<A>, inputs: &[Value], attrs: A, outputs: &[Value]) -> Result<Node>
    where
        A: Any + Debug + Send + Sync,
    {
        let mut node = self.graph.node(op, inputs, attrs)?;
        let shapes =
            |values: &[Value]| values.iter().map(|&value| self.graph.shape(value)).collect::<Vec<_>>();
        anyhow::ensure!(
            shapes(&node.outputs) == shapes(outputs),
            "fusing into `{}` changes a shape",
            node.op
        );
        node.outputs = outputs.to_vec();
        Ok(node)
    }

    /// One weight with the rows of `parts`, end to end or interleaved `run` at a time. Asking again gives
    /// the same handle, so a layer that runs twice is still held once.
    pub(crate) fn merge_weights(&mut self, parts: Vec<Param>, run: Option<usize>) -> Result<Param> {
        let key = (parts, run);
        if let Some(&merged) = self.merged.get(&key) {
            return Ok(merged);
        }
        let weights = key.0.iter().map(|&part| self.graph.weight(part).cloned()).collect::<Result<_>>()?;
        let merged = self.graph.add_weight(match run {
            Some(run) => Weight::interleave(weights, run)?,
            None => Weight::concat(weights)?,
        });
        self.merged.insert(key, merged);
        Ok(merged)
    }
}
