//! LoRA adapters. The base weights stay as they are, quantized or not, and each adapted op gains a
//! low-rank path beside it.

mod folder;
mod peft;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::Path;

use anyhow::{Result, ensure};
use celer_core::ops::{self, Embed, Matmul};
use celer_core::{Declared, Graph, Kind, Node, Origin, Param, Value, Weight, Weights};

use self::folder::{Adapter, Factors};
use crate::formats::module_of;
use crate::tied::same_values;

/// `quantized` does to a matrix that the adapter brings whatever was done to the base's own.
pub(crate) fn apply(
    folder: &Path,
    graph: &mut Graph,
    quantized: impl Fn(&Declared, Weight) -> Weight,
) -> Result<()> {
    let adapter = Adapter::open(folder)?;
    use_saved_matrices(&adapter, graph, quantized)?;
    let origins =
        graph.declared().iter().map(|(param, declared)| (*param, declared.origin.clone())).collect();
    let mut rewriter = Rewriter { adapter, origins, table: None, added: HashMap::new() };
    // A sum is exact where the projection that it replaces may not be, so its readers get a new value.
    let mut renamed = HashMap::new();
    for mut node in std::mem::take(&mut graph.nodes) {
        node.inputs.iter_mut().for_each(|input| *input = renamed.get(input).copied().unwrap_or(*input));
        let Some(&old) = node.outputs.first() else {
            graph.nodes.push(node);
            continue;
        };
        if let Some(cols) = node.attrs(ops::SLICE) {
            renamed.insert(old, graph.op(ops::SLICE, &node.inputs, cols.clone())?);
        } else if let Some((change, scale)) = rewriter.low_rank_path(graph, &node)? {
            let mut sum = graph.node(ops::ADD, [old, change], scale)?;
            if graph.shape(old).kind == Kind::Exact {
                // The shapes agree, so the sum can take the old value's place: it may be the logits.
                std::mem::swap(&mut node.outputs, &mut sum.outputs);
                sum.inputs[0] = node.outputs[0];
            }
            renamed.insert(old, sum.outputs[0]);
            graph.nodes.extend([node, sum]);
        } else {
            graph.nodes.push(node);
        }
    }
    rewriter.adapter.expect_all_used()
}

/// PEFT loads an adapter's saved table or head over the base's. They differ where training changed some rows,
/// as it does for new tokens.
fn use_saved_matrices(
    adapter: &Adapter,
    graph: &mut Graph,
    quantized: impl Fn(&Declared, Weight) -> Weight,
) -> Result<()> {
    let table = graph.nodes.iter().find_map(|node| node.attrs(ops::EMBED)).map(|embed| embed.table);
    let is_tied =
        graph.nodes.iter().filter_map(|node| node.attrs(ops::MATMUL)).any(|op| Some(op.weight) == table);
    let mut weights = HashMap::new();
    for (param, declared) in graph.declared() {
        let mut saved = adapter.saved_matrix(module_of(declared.origin.name()), *param)?;
        if is_tied && Some(*param) == table {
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
        let base = graph.weight(*param)?;
        let weight = match saved {
            Some(saved) if !same_values(base, &saved)? => quantized(declared, saved),
            _ => base.clone(),
        };
        weights.insert(declared.clone(), weight);
    }
    graph.bind(|declared| Ok(weights[declared].clone()))
}

/// The two factors, and what multiplies their product.
type LowRank = (Param, Param, f32);

struct Rewriter {
    adapter: Adapter,
    origins: HashMap<Param, Origin>,
    /// The embedding table, which a tied head reads too.
    table: Option<Param>,
    /// Kept so that a layer that runs twice holds its factors once.
    added: HashMap<Param, Option<LowRank>>,
}

impl Rewriter {
    /// Appends the ops that give the adapter's change to a node's result, if it has one.
    fn low_rank_path(&mut self, g: &mut Graph, node: &Node) -> Result<Option<(Value, f32)>> {
        if let Some(&embed) = node.attrs(ops::EMBED) {
            return self.embedding_path(g, embed);
        }
        let Some(&Matmul { weight, kind, stack, .. }) = node.attrs(ops::MATMUL) else { return Ok(None) };
        let Some((down, up, scale)) = self.factors(g, weight, stack.matrices())? else { return Ok(None) };
        // The factors are stacked as the weight is, so they take its other inputs, such as the experts' ids.
        let mut inputs = node.inputs.clone();
        inputs[0] = g.op(ops::MATMUL, &inputs, Matmul { stack, ..Matmul::new(down) })?;
        let x = g.op(ops::MATMUL, &inputs, Matmul { stack, kind, ..Matmul::new(up) })?;
        Ok(Some((x, scale)))
    }

    fn embedding_path(&mut self, g: &mut Graph, embed: Embed) -> Result<Option<(Value, f32)>> {
        self.table = Some(embed.table);
        let Some(Factors { down, up, scale }) =
            self.adapter.for_table(&self.origins[&embed.table], embed.table)?
        else {
            return Ok(None);
        };
        let (table, weight) = (g.add_weight(down), g.add_weight(up));
        let rows = g.op(ops::EMBED, [], Embed { table, ..embed })?;
        Ok(Some((g.op(ops::MATMUL, [rows], Matmul { kind: Kind::Exact, ..Matmul::new(weight) })?, scale)))
    }

    /// The factors for a weight that is a stack of `stack` matrices, each stacked likewise.
    fn factors(&mut self, g: &mut Graph, weight: Param, stack: usize) -> Result<Option<LowRank>> {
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
        let (down, up) = (repeated(down, stack * up.cols)?, repeated(up, weight.rows)?);
        Ok(*slot.insert(Some((g.add_weight(down), g.add_weight(up), scale))))
    }
}
