//! The matmul, with its prologue and its epilogue.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, GATE_RUN};

use super::elementwise::activate;
use super::{NAME, dot};
use crate::matmul::LoadedMatmul;
use crate::{Kernel, Loader, provide};

provide!(ops::MATMUL, NAME, matmul, 0, crate::matmul::supported);

fn matmul(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = LoadedMatmul::load(loader, call)?;
    Ok(Box::new(move |step, inputs, outputs| {
        let mut items = Vec::new();
        op.list_items(inputs, &mut items);
        for items in items.chunk_by(|a, b| a.matrix == b.matrix) {
            let xs: Vec<_> = items.iter().map(|item| prepared(&op, op.input(inputs, item))).collect();
            // A task decodes the weights behind one column of the results, and uses them for every input.
            step.pool.run(op.width(), &|col| {
                let column = column(&op, items[0].matrix, col);
                for (item, x) in items.iter().zip(&xs) {
                    let y = column(x);
                    let y = op.self_gate.map_or(y, |activation| activate(activation, y, y));
                    let y = op.residual.map_or(y, |factor| inputs[1].row(item.row)[col] + factor * y);
                    let at = item.slot * op.width() + col;
                    // SAFETY: each task takes a different column.
                    unsafe { outputs[0].part(item.row, at..at + 1)[0] = y };
                }
            });
        }
    }))
}

fn prepared(op: &LoadedMatmul, x: &[f32]) -> Vec<f32> {
    let mut prepared = vec![0.0; x.len()];
    op.prepare(x, &mut prepared);
    prepared
}

/// One column of one matrix's result, as a function of the input.
fn column(op: &LoadedMatmul, matrix: usize, col: usize) -> impl Fn(&[f32]) -> f32 {
    let affine = |row: usize| {
        let mut weights = vec![0.0; op.matrix.layout.cols];
        op.matrix.decode_row(matrix, row, &mut weights);
        let bias = op.bias(matrix).map_or(0.0, |bias| bias[row]);
        move |x: &[f32]| dot(&weights, x) + bias
    };
    // A gated weight alternates runs of the gate projection's rows and the up projection's.
    let gate_row = col + col / GATE_RUN * GATE_RUN;
    let gate = op.gate.map(|activation| (activation, affine(gate_row)));
    let main = affine(if gate.is_some() { gate_row + GATE_RUN } else { col });
    move |x| match &gate {
        Some((activation, gate)) => activate(*activation, gate(x), main(x)),
        None => main(x),
    }
}
