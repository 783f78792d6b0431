//! Ops that move values without changing them.

use anyhow::Result;
use celer_core::{Call, ops};

use super::NAME;
use crate::{Kernel, Loader, provide};

provide!(ops::CONCAT, NAME, concat);
provide!(ops::PERMUTE, NAME, permute);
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

fn permute(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let orders = *call.node.expect(ops::PERMUTE)?;
    let len = orders.cols;
    let orders: Vec<_> = loader.values(orders)?.into_iter().map(|source| source as u32).collect();
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            let runs = inputs[0].row(row).chunks(len).cycle();
            for (slot, (out, x)) in out.chunks_mut(len).zip(runs).enumerate() {
                let matrix = inputs.get(1).map_or(0, |ids| ids.indices(row)[slot] as usize);
                out.iter_mut()
                    .zip(&orders[matrix * len..])
                    .for_each(|(out, &source)| *out = x[source as usize]);
            }
        });
    }))
}
