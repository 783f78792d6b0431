//! The causal convolution and the gated delta rule. Tokens follow one another, so threads split the channels or the heads.

use anyhow::Result;
use celer_core::{Call, ops, require};

use super::{NAME, PRIORITY};
use crate::reference::recurrent::{Delta, DeltaInput};
use crate::simd::{LANES, Math, Simd, vectorize, with_simd};
use crate::workspace::Parts;
use crate::{Kernel, Loader, provide};

provide!(ops::CAUSAL_CONV, NAME, with_simd!(causal_conv), PRIORITY, |_| Ok(()));
provide!(ops::DELTA_RULE, NAME, with_simd!(delta_rule), PRIORITY, |query| {
    let value_dim = query.node.expect(ops::DELTA_RULE)?.value_dim;
    require(value_dim.is_multiple_of(2 * LANES), "needs values that fill pairs of vectors")
});

/// Channels in one task of the convolution.
const CHANNELS: usize = 256;

fn causal_conv<S: Simd>(s: S, loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::CAUSAL_CONV)?;
    let (by_channel, width, past) = (op.undilated_taps(loader.module)?, op.taps.rows, op.reach() - 1);
    let taps: Vec<Vec<_>> =
        (0..=past).map(|tap| by_channel[tap..].iter().step_by(past + 1).copied().collect()).collect();
    let bias = loader.optional(op.bias)?.unwrap_or(vec![0.0; width]);
    Ok(Box::new(move |step, inputs, outputs| {
        for segment in step.segments {
            let history = Parts::new(step.state.recurrent(op.state, segment));
            step.pool.run_small(width.div_ceil(CHANNELS), CHANNELS * segment.rows.len(), &|task| {
                let cols = task * CHANNELS..width.min((task + 1) * CHANNELS);
                // SAFETY: each task has its own channels, and holds one part of them at a time or only reads.
                let stored =
                    |time: usize| unsafe { history.part(time * width + cols.start..time * width + cols.end) };
                let fresh = |time: usize| &inputs[0].row(segment.rows.start + time - past)[cols.clone()];
                let input = |time: usize| if time < past { &*stored(time) } else { fresh(time) };
                vectorize!(s, {
                    for (time, row) in segment.rows.clone().enumerate() {
                        // SAFETY: each task has its own channels.
                        let out = unsafe { outputs[0].part(row, cols.clone()) };
                        out.copy_from_slice(&bias[cols.clone()]);
                        for (tap, taps) in taps.iter().enumerate() {
                            for ((out, x), tap) in
                                out.iter_mut().zip(input(time + tap)).zip(&taps[cols.clone()])
                            {
                                *out += x * tap;
                            }
                        }
                        if op.silu {
                            for out in out.chunks_mut(LANES) {
                                let sum = s.load_some(out);
                                s.store_some(s.times_sigmoid(sum, 1.0, sum), out);
                            }
                        }
                    }
                });
                for time in 0..past {
                    stored(time).copy_from_slice(input(time + segment.rows.len()));
                }
            });
        }
    }))
}

fn delta_rule<S: Simd>(s: S, loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let delta = Delta::load(loader, call)?;
    let (value_dim, size) = (delta.op.value_dim, delta.op.key_dim * delta.op.value_dim);
    let wide = S::REGISTERS >= 32 && value_dim.is_multiple_of(8 * LANES);
    Ok(Box::new(move |step, inputs, outputs| {
        for segment in step.segments {
            let states = Parts::new(step.state.recurrent(delta.op.state, segment));
            step.pool.run(delta.op.state.len / size, &|head| {
                // SAFETY: each task has its own head.
                let state = unsafe { states.part(head * size..(head + 1) * size) };
                for row in segment.rows.clone() {
                    // SAFETY: as above.
                    let out = unsafe { outputs[0].part(row, head * value_dim..(head + 1) * value_dim) };
                    let input = delta.input(inputs, row, head);
                    if wide {
                        advance::<S, 8>(s, state, &input, out)
                    } else {
                        advance::<S, 2>(s, state, &input, out)
                    }
                }
            });
        }
    }))
}

/// One token of the [gated delta rule](https://arxiv.org/abs/2412.06464) for one head, `N` vectors of columns at a time.
fn advance<S: Simd, const N: usize>(s: S, state: &mut [f32], input: &DeltaInput, out: &mut [f32]) {
    let DeltaInput { q, k, v, q_scale, k_scale, decay, beta } = *input;
    let state = state.as_chunks_mut::<LANES>().0.as_chunks_mut::<N>().0;
    let (v, out) =
        (v.as_chunks::<LANES>().0.as_chunks::<N>().0, out.as_chunks_mut().0.as_chunks_mut::<N>().0);
    vectorize!(s, {
        for part in 0..v.len() {
            let mut recalled = [s.splat(0.0); N];
            for (line, &k) in state.chunks_exact(v.len()).zip(k) {
                for (recalled, old) in recalled.iter_mut().zip(&line[part]) {
                    *recalled = s.mul_add(s.splat(k), s.load(old), *recalled);
                }
            }
            let (mut change, mut result) = (recalled, [s.splat(0.0); N]);
            for (change, v) in change.iter_mut().zip(&v[part]) {
                *change =
                    s.mul(s.mul_add(*change, s.splat(-k_scale * decay), s.load(v)), s.splat(beta * k_scale));
            }
            for ((line, &k), &q) in state.chunks_exact_mut(v.len()).zip(k).zip(q) {
                for (i, stored) in line[part].iter_mut().enumerate() {
                    let new = s.mul_add(s.splat(k), change[i], s.mul(s.load(stored), s.splat(decay)));
                    (*stored, result[i]) = (s.to_array(new), s.mul_add(s.splat(q), new, result[i]));
                }
            }
            for (out, result) in out[part].iter_mut().zip(result) {
                *out = s.to_array(s.mul(result, s.splat(q_scale)));
            }
        }
    });
}
