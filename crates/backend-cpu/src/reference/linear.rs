//! Ops that read a weight matrix.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, GATE_RUN};

use super::elementwise::activate;
use super::{NAME, dot};
use crate::projection::Projection;
use crate::{Kernel, Loader, provide};

provide!(ops::EMBED, NAME, embed);
provide!(ops::LINEAR, NAME, project);
provide!(ops::FUSED_LINEAR, NAME, project);
provide!(ops::HEAD_LINEAR, NAME, project);
provide!(ops::EXPERT_LINEAR, NAME, project);
provide!(ops::GATED_EXPERT_LINEAR, NAME, project);

fn embed(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::EMBED)?;
    let table = loader.matrix(op.table, 1)?;
    Ok(Box::new(move |step, _, outputs| {
        let rows = step.rows;
        step.each_row(&mut outputs[0], |row, out| {
            table.decode_row(0, rows[row].token as usize, out);
            out.iter_mut().for_each(|value| *value *= op.scale);
        });
    }))
}

fn project(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = Projection::load(loader, call)?;
    Ok(Box::new(move |step, inputs, outputs| {
        let mut products = Vec::new();
        op.list_products(inputs, &mut products);
        let (cols, width) = (op.matrix.layout.cols, op.width());
        // A task decodes the weights behind one column of one matrix's result, for all that matrix's inputs.
        let runs: Vec<_> = products.chunk_by(|a, b| a.matrix == b.matrix).collect();
        let normed = products.iter().map(|product| {
            let mut x = op.input(inputs, product).to_vec();
            op.norm.iter().for_each(|norm| norm.apply(op.input(inputs, product), &mut x));
            ((product.row, product.slot), x)
        });
        let normed: std::collections::HashMap<_, _> = normed.collect();
        step.pool.run(runs.len() * width, &|task| {
            let (run, col) = (runs[task / width], task % width);
            let matrix = run[0].matrix;
            let neuron = |row: usize| {
                let mut weights = vec![0.0; cols];
                op.matrix.decode_row(matrix, row, &mut weights);
                let bias = op.bias(matrix).map_or(0.0, |bias| bias[row]);
                move |x: &[f32]| dot(&weights, x) + bias
            };
            let gate_row = col + col / GATE_RUN * GATE_RUN;
            let gate = op.gate.map(|activation| (activation, neuron(gate_row)));
            let main = neuron(if gate.is_some() { gate_row + GATE_RUN } else { col });
            for product in run {
                let x = &normed[&(product.row, product.slot)];
                let y =
                    gate.as_ref().map_or_else(|| main(x), |(kind, gate)| activate(*kind, gate(x), main(x)));
                let y = op.residual.map_or(y, |factor| inputs[1].row(product.row)[col] + factor * y);
                let at = product.slot * width + col;
                // SAFETY: no other task has this product and this column.
                unsafe { outputs[0].part(product.row, at..at + 1)[0] = y };
            }
        });
    }))
}
