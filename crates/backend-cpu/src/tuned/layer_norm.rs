//! Layer normalization, whose two sums a plain loop would add one element after another.

use anyhow::Result;
use celer_core::{Call, ops};

use super::{NAME, PRIORITY};
use crate::simd::{LANES, Math, Simd, vectorize, with_simd};
use crate::{Kernel, Loader, provide};

provide!(ops::LAYER_NORM, NAME, with_simd!(build), PRIORITY, |_| Ok(()));

fn build<S: Simd>(s: S, loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::LAYER_NORM)?;
    let (gain, bias) = (loader.values(op.gain)?, loader.values(op.bias)?);
    Ok(Box::new(move |step, inputs, outputs| {
        let (normed, exact) = outputs.split_at_mut(1);
        step.each_row(&mut normed[0], |row, out| {
            vectorize!(s, normalise(s, inputs[0].row(row), [&gain, &bias], op.eps, out));
            if let [exact] = &*exact {
                // SAFETY: each task takes a different row.
                unsafe { exact.part(row, 0..out.len()) }.copy_from_slice(out);
            }
        });
    }))
}

#[inline(always)]
fn normalise<S: Simd>(s: S, x: &[f32], [gain, bias]: [&[f32]; 2], eps: f32, out: &mut [f32]) {
    let mut sums = s.splat(0.0);
    for x in x.chunks(LANES) {
        sums = s.add(sums, s.load_some(x));
    }
    let mean = s.sum(sums) / x.len() as f32;

    let mut squares = s.splat(0.0);
    for (x, out) in x.chunks(LANES).zip(out.chunks_mut(LANES)) {
        s.store_some(s.sub(s.load_some(x), s.splat(mean)), out);
        // Loading it again leaves zeros in the lanes past the end of the row.
        let centred = s.load_some(out);
        squares = s.mul_add(centred, centred, squares);
    }
    let factor = s.splat(1.0 / (s.sum(squares) / x.len() as f32 + eps).sqrt());

    for ((out, gain), bias) in out.chunks_mut(LANES).zip(gain.chunks(LANES)).zip(bias.chunks(LANES)) {
        s.store_some(s.mul_add(s.mul(s.load_some(out), factor), s.load_some(gain), s.load_some(bias)), out);
    }
}
