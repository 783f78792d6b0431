//! The adapter that every request goes through.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::Path;

use anyhow::Result;
use celer_core::ops::{self, Embed, Matmul};
use celer_core::{Attributes, Declared, Kind, Module, Node, Op, Param, Value, Weight};

use super::changes::Changes;
use super::folder::Factors;

/// `quantized` does to a matrix that the adapter brings whatever was done to the base's own.
pub(crate) fn apply(
    folder: &Path,
    module: &mut Module,
    quantized: impl Fn(&Declared, Weight) -> Weight,
) -> Result<()> {
    let changes = Changes::open(folder, module, quantized)?;
    let mut weights = HashMap::new();
    for &(param, ref declared) in module.declared() {
        weights.insert(declared.clone(), changes.replacement(param).unwrap_or(module.weight(param)?).clone());
    }
    module.bind(|declared| Ok(weights[declared].clone()))?;

    let mut rewriter = Rewriter { changes, added: HashMap::new(), nodes: Vec::new() };
    for index in 0..module.graphs.len() {
        let nodes = std::mem::take(&mut module.graphs[index].nodes);
        module.graphs[index].nodes = rewriter.rewrite(module, nodes)?;
    }
    rewriter.changes.expect_all_used(module)
}

/// The two factors of a weight's change, which is `scale * up · down`.
#[derive(Clone, Copy)]
struct LowRank {
    down: Param,
    up: Param,
    scale: f32,
}

/// What an adapter adds to a node's result: `scale * value`.
struct Change {
    value: Value,
    scale: f32,
}

struct Rewriter {
    changes: Changes,
    /// Kept so that a layer that runs twice holds its factors once.
    added: HashMap<Param, Option<LowRank>>,
    /// The rewritten nodes of the current graph, so far.
    nodes: Vec<Node>,
}

impl Rewriter {
    /// A graph's nodes, with a low-rank path and a sum for each that the adapter changes.
    fn rewrite(&mut self, module: &mut Module, nodes: Vec<Node>) -> Result<Vec<Node>> {
        // A sum is exact where the matmul that it replaces may not be, so its readers get a new value.
        let mut renamed = HashMap::new();
        for mut node in nodes {
            for input in &mut node.inputs {
                *input = renamed.get(input).copied().unwrap_or(*input);
            }
            if let Some(cols) = node.attrs(ops::SLICE) {
                let mut slice = module.node(ops::SLICE, &node.inputs, cols.clone())?;
                if module.shape(slice.outputs[0]) == module.shape(node.outputs[0]) {
                    slice.outputs[0] = node.outputs[0];
                }
                renamed.insert(node.outputs[0], slice.outputs[0]);
                self.nodes.push(slice);
            } else if let Some(change) = self.low_rank_path(module, &node)? {
                let result = node.outputs[0];
                let mut sum = module.node(ops::ADD, [result, change.value], change.scale)?;
                if module.shape(result).kind == Kind::Exact {
                    // The shapes agree, so the sum can take the old value's place: it may be an output.
                    std::mem::swap(&mut node.outputs, &mut sum.outputs);
                    sum.inputs[0] = node.outputs[0];
                }
                renamed.insert(result, sum.outputs[0]);
                self.nodes.extend([node, sum]);
            } else {
                self.nodes.push(node);
            }
        }
        Ok(std::mem::take(&mut self.nodes))
    }

    fn append<A: Attributes>(
        &mut self,
        module: &mut Module,
        op: Op<A>,
        inputs: &[Value],
        attrs: A,
    ) -> Result<Value> {
        let node = module.node(op, inputs, attrs)?;
        let result = node.outputs[0];
        self.nodes.push(node);
        Ok(result)
    }

    /// Appends the ops that give the adapter's change to a node's result, if it has one.
    fn low_rank_path(&mut self, module: &mut Module, node: &Node) -> Result<Option<Change>> {
        if let Some(&embed) = node.attrs(ops::EMBED) {
            return self.embedding_path(module, embed, &node.inputs);
        }
        let Some(&Matmul { weight, kind, stack, .. }) = node.attrs(ops::MATMUL) else { return Ok(None) };
        let Some(LowRank { down, up, scale }) = self.factors(module, weight, stack.matrices())? else {
            return Ok(None);
        };
        // The factors are stacked as the weight is, so they take its other inputs, such as the experts' ids.
        let mut inputs = node.inputs.clone();
        inputs[0] = self.append(module, ops::MATMUL, &inputs, Matmul { stack, ..Matmul::new(down) })?;
        let value = self.append(module, ops::MATMUL, &inputs, Matmul { stack, kind, ..Matmul::new(up) })?;
        Ok(Some(Change { value, scale }))
    }

    fn embedding_path(
        &mut self,
        module: &mut Module,
        embed: Embed,
        inputs: &[Value],
    ) -> Result<Option<Change>> {
        let Some(Factors { down, up, scale }) = self.changes.of_table(embed.table)? else {
            return Ok(None);
        };
        let table = module.add_weight(down);
        let weight = module.add_weight(up);
        let rows = self.append(module, ops::EMBED, inputs, Embed { table, ..embed })?;
        let value =
            self.append(module, ops::MATMUL, &[rows], Matmul { kind: Kind::Exact, ..Matmul::new(weight) })?;
        Ok(Some(Change { value, scale }))
    }

    /// The factors for a weight that is a stack of `stack` matrices, each stacked likewise.
    fn factors(&mut self, module: &mut Module, weight: Param, stack: usize) -> Result<Option<LowRank>> {
        let slot = match self.added.entry(weight) {
            Entry::Occupied(known) => return Ok(*known.get()),
            Entry::Vacant(slot) => slot,
        };
        let Some(Factors { down, up, scale }) = self.changes.of_matmul(weight, stack)? else {
            return Ok(*slot.insert(None));
        };
        Ok(*slot.insert(Some(LowRank { down: module.add_weight(down), up: module.add_weight(up), scale })))
    }
}
