//! The ops that choose by a row's adapter.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, Adapt, NO_ADAPTER};

use super::NAME;
use crate::{Kernel, Loader, provide};

provide!(ops::ADAPT, NAME, adapt);
provide!(ops::ADAPTER_MATRICES, NAME, adapter_matrices);

fn adapt(_: &mut Loader, call: &Call) -> Result<Kernel> {
    let how = *call.node.expect(ops::ADAPT)?;
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            let (base, other, adapter) = (inputs[0].row(row), inputs[1].row(row), inputs[2].indices(row)[0]);
            out.copy_from_slice(if how == Adapt::ReplaceFor(adapter) { other } else { base });
            if how == Adapt::Add && adapter != NO_ADAPTER {
                out.iter_mut().zip(other).for_each(|(out, change)| *out += change);
            }
        });
    }))
}

fn adapter_matrices(_: &mut Loader, call: &Call) -> Result<Kernel> {
    let each = *call.node.expect(ops::ADAPTER_MATRICES)? as u32;
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            let first = inputs[0].indices(row)[0] * each;
            for (slot, id) in bytemuck::cast_slice_mut::<_, u32>(out).iter_mut().enumerate() {
                *id = first + inputs.get(1).map_or(slot as u32, |experts| experts.indices(row)[slot]);
            }
        });
    }))
}
