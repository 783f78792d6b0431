//! Elementwise ops that need an exponential.

use anyhow::{Context, Result};
use celer_core::{Call, ops, require};

use super::{NAME, PRIORITY};
use crate::simd::{LANES, Math, Simd, vectorize, with_simd};
use crate::{Kernel, Loader, provide};

provide!(ops::GATED, NAME, with_simd!(gated), PRIORITY, |_| Ok(()));
provide!(ops::SCALE, NAME, with_simd!(capped), PRIORITY, |query| {
    require(
        query.node.expect(ops::SCALE)?.cap.is_some(),
        "a plain multiplication needs no more than the reference",
    )
});

fn gated<S: Simd>(s: S, _: &mut Loader, call: &Call) -> Result<Kernel> {
    let activation = *call.node.expect(ops::GATED)?;
    let run = call.inputs[1].width / call.inputs[0].width;
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            let (gate, up) = (inputs[0].row(row), inputs[1].row(row));
            // The gates are spread over the output first, which then holds one for each element.
            if run > 1 {
                out.chunks_mut(run).zip(gate).for_each(|(out, &gate)| out.fill(gate));
            }
            vectorize!(s, {
                for at in (0..out.len()).step_by(LANES) {
                    let gate = s.load_some(if run > 1 { &out[at..] } else { &gate[at..] });
                    s.store_some(s.activate(activation, gate, s.load_some(&up[at..])), &mut out[at..]);
                }
            });
        });
    }))
}

fn capped<S: Simd>(s: S, _: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::SCALE)?;
    let cap = op.cap.context("this kernel needs a cap")?;
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            vectorize!(s, {
                for (x, out) in inputs[0].row(row).chunks(LANES).zip(out.chunks_mut(LANES)) {
                    s.store_some(s.soft_cap(s.mul(s.load_some(x), s.splat(op.factor)), cap), out);
                }
            });
        });
    }))
}
