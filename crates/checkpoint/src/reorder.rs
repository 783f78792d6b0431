//! Matrices whose quantization groups are scattered over each row, as with GPTQ's `desc_act`.
//!
//! Kernels need a group's members side by side. So such a matrix is loaded with its columns sorted by group, and the
//! input of its matmul is put into the same order as the model runs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use anyhow::Result;
use celer_core::{DType, Format, Module, Param, Slab, Weight, ops};

/// For each column of a loaded matrix, the column that it truly is.
pub(crate) type Order = Vec<u32>;

/// A weight whose columns may have been reordered.
pub(crate) struct Reordered {
    pub(crate) weight: Weight,
    /// One for each of the equal matrices that the weight stacks, or none if its columns are in their true order.
    pub(crate) orders: Vec<Order>,
}

impl From<Weight> for Reordered {
    fn from(weight: Weight) -> Self {
        Self { weight, orders: Vec::new() }
    }
}

impl Reordered {
    /// The rows of `parts`, one part after another.
    pub(crate) fn stack(parts: Vec<Self>) -> Result<Self> {
        let mut orders = Vec::new();
        if parts.iter().any(|part| !part.orders.is_empty()) {
            let unchanged = |part: &Self| (0..part.weight.cols as u32).collect();
            orders.extend(
                parts.iter().map(|part| part.orders.first().cloned().unwrap_or_else(|| unchanged(part))),
            );
        }
        Ok(Self { weight: Weight::concat(parts.into_iter().map(|part| part.weight).collect())?, orders })
    }

    /// The weight with its columns in their true order. If they were not, it is dequantized.
    pub(crate) fn in_order(self) -> Weight {
        let Self { weight, orders } = self;
        if orders.is_empty() {
            return weight;
        }
        let (name, rows, cols) = (weight.name.clone(), weight.rows, weight.cols);
        let matrix_rows = rows / orders.len();
        Weight::new(
            &name,
            rows,
            cols,
            Format::Dense(DType::F32),
            move |rows: Range<usize>, out: &mut Slab| {
                let mut restored = vec![0.0; cols];
                for (row, sorted) in rows.clone().zip(weight.read(rows)?.to_f32().chunks(cols)) {
                    for (&col, &value) in orders[row / matrix_rows].iter().zip(sorted) {
                        restored[col as usize] = value;
                    }
                    restored.iter().for_each(|&value| DType::F32.push(&mut out.codes, value));
                }
                Ok(())
            },
        )
    }
}

/// Makes each matmul by one of these weights read its input in the weight's order. Matmuls of one input with the same
/// order share that work, and so can still be merged.
pub(crate) fn reorder_inputs(module: &mut Module, orders_of: HashMap<Param, Vec<Order>>) -> Result<()> {
    let mut tables = HashMap::new();
    for graph in 0..module.graphs.len() {
        let (mut nodes, mut permuted) = (Vec::new(), HashMap::new());
        for mut node in std::mem::take(&mut module.graphs[graph].nodes) {
            if let Some(orders) = node.attrs(ops::MATMUL).and_then(|matmul| orders_of.get(&matmul.weight)) {
                let table = *tables.entry(orders).or_insert_with(|| module.add_weight(table_of(orders)));
                // Experts that have their own orders need the router's choice, which is the matmul's second input.
                let inputs = node.inputs[..if orders.len() > 1 { 2 } else { 1 }].to_vec();
                node.inputs[0] = match permuted.entry((inputs, table)) {
                    Entry::Occupied(known) => *known.get(),
                    Entry::Vacant(slot) => {
                        let permute = module.node(ops::PERMUTE, &slot.key().0, table)?;
                        let result = *slot.insert(permute.outputs[0]);
                        nodes.push(permute);
                        result
                    }
                };
            }
            nodes.push(node);
        }
        module.graphs[graph].nodes = nodes;
    }
    Ok(())
}

/// Every column's number is exact in f32, since a config's widths are below 2²⁴.
fn table_of(orders: &[Order]) -> Weight {
    let values: Vec<_> = orders.iter().flatten().map(|&col| col as f32).collect();
    Weight::from_slab("a matrix's order of columns", Slab::dense(DType::F32, orders[0].len(), &values))
}
