//! LoRA adapters ([Hu et al.](https://arxiv.org/abs/2106.09685)). The base weights stay as they are,
//! quantized or not, and each adapted op gains a low-rank path beside it.

mod folder;
mod peft;
mod stacked;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::Path;

use anyhow::{Result, ensure};
use celer_core::ops::{self, Embed, Matmul};
use celer_core::{Attributes, Declared, Kind, Module, Node, Op, Origin, Param, Value, Weight, Weights};

use self::folder::{Adapter, Factors};
use crate::names::module_of;
use crate::tied::{same_values, tied_table};

/// `quantized` does to a matrix that the adapter brings whatever was done to the base's own.
pub(crate) fn apply(
    folder: &Path,
    module: &mut Module,
    quantized: impl Fn(&Declared, Weight) -> Weight,
) -> Result<()> {
    let adapter = Adapter::open(folder, module)?;
    use_saved_matrices(&adapter, module, quantized)?;
    let origins =
        module.declared().iter().map(|(param, declared)| (*param, declared.origin.clone())).collect();
    let mut rewriter = Rewriter { adapter, origins, table: None, added: HashMap::new(), nodes: Vec::new() };
    for index in 0..module.graphs.len() {
        let nodes = std::mem::take(&mut module.graphs[index].nodes);
        module.graphs[index].nodes = rewriter.rewrite(module, nodes)?;
    }
    rewriter.adapter.expect_all_used(module)
}

/// PEFT loads an adapter's saved table or head over the base's. They differ where training changed some rows,
/// as it does for new tokens.
fn use_saved_matrices(
    adapter: &Adapter,
    module: &mut Module,
    quantized: impl Fn(&Declared, Weight) -> Weight,
) -> Result<()> {
    let tied_table = tied_table(module);
    let mut weights = HashMap::new();
    for (param, declared) in module.declared() {
        let mut saved = adapter.saved_matrix(module_of(declared.origin.name()), *param)?;
        if Some(*param) == tied_table {
            let head = adapter.saved_matrix("lm_head", *param)?;
            if let (Some(table), Some(head)) = (&saved, &head) {
                ensure!(
                    same_values(table, head)?,
                    "its tensor `{}` differs from its `{}`, but this model ties the two",
                    head.name,
                    table.name
                );
            }
            saved = saved.or(head);
        }
        let base = module.weight(*param)?;
        let weight = match saved {
            Some(saved) if !same_values(base, &saved)? => quantized(declared, saved),
            _ => base.clone(),
        };
        weights.insert(declared.clone(), weight);
    }
    module.bind(|declared| Ok(weights[declared].clone()))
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
    adapter: Adapter,
    origins: HashMap<Param, Origin>,
    /// The embedding table, which a tied head reads too.
    table: Option<Param>,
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
        self.table = Some(embed.table);
        let Some(origin) = self.origins.get(&embed.table) else { return Ok(None) };
        let Some(Factors { down, up, scale }) = self.adapter.for_table(origin, embed.table)? else {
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
        let Some(origin) = self.origins.get(&weight) else { return Ok(None) };
        let found = if self.table == Some(weight) {
            let head = Weights::default().at("lm_head").weight(&[weight.rows, weight.cols]);
            self.adapter.for_matrix(&head, weight.cols, 0)?.or(self.adapter.for_tied_head(origin, weight)?)
        } else {
            self.adapter.for_matrix(origin, weight.cols, 0)?
        };
        let Some(Factors { down, up, scale }) = found else { return Ok(*slot.insert(None)) };
        // The heads of one stored matrix share a factor.
        let repeated = |factor: Weight, rows: usize| Weight::concat(vec![factor.clone(); rows / factor.rows]);
        let down = repeated(down, stack * up.cols)?;
        let up = repeated(up, weight.rows)?;
        Ok(*slot.insert(Some(LowRank { down: module.add_weight(down), up: module.add_weight(up), scale })))
    }
}
