//! Ops that move values without changing them.

use anyhow::Result;
use celer_core::{Call, ops};

use super::NAME;
use crate::{Kernel, Loader, provide};

provide!(ops::CONCAT, NAME, concat);
provide!(ops::SELECT_ROWS, NAME, select_rows);

fn concat(_: &mut Loader, call: &Call) -> Result<Kernel> {
    let heads = *call.node.expect(ops::CONCAT)?;
    Ok(Box::new(move |step, inputs, outputs| {
        let (a_dim, b_dim) = (inputs[0].width() / heads, inputs[1].width() / heads);
        step.each_row(&mut outputs[0], |row, out| {
            for (head, out) in out.chunks_mut(a_dim + b_dim).enumerate() {
                out[..a_dim].copy_from_slice(&inputs[0].row(row)[head * a_dim..][..a_dim]);
                out[a_dim..].copy_from_slice(&inputs[1].row(row)[head * b_dim..][..b_dim]);
            }
        });
    }))
}

fn select_rows(_: &mut Loader, _: &Call) -> Result<Kernel> {
    Ok(Box::new(|step, inputs, outputs| {
        let wanted = &step.batch.outputs;
        step.each_row(&mut outputs[0], |row, out| out.copy_from_slice(inputs[0].row(wanted[row].row)));
    }))
}
