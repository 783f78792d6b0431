//! RoPE, the cache append, and attention with the softmax taken over the whole row at once.

use anyhow::Result;
use celer_core::ops::{self, Rope};
use celer_core::{BLOCK_TOKENS, Call, PagedId, Place};

use super::{NAME, soft_cap, softmax};
use crate::cache::Element;
use crate::cache_type::for_cache;
use crate::kernel::Row;
use crate::{Input, Kernel, Loader, Output, Step, provide};

provide!(ops::ROPE, NAME, rope);
provide!(ops::KV_APPEND, NAME, for_cache!(|E| kv_append::<E>));
provide!(ops::FUSED_ROPE_QK_APPEND, NAME, for_cache!(|E| rope_append::<E>));
provide!(ops::ATTENTION, NAME, for_cache!(|E| attention::<E>));

/// Fills `angles` with the cosine of each pair, and then the sine of each.
pub(crate) fn fill_angles(rope: &Rope, place: Place, long: bool, angles: &mut [f32]) {
    let (cosines, sines) = angles.split_at_mut(rope.frequencies.len());
    for (pair, (cos, sin)) in cosines.iter_mut().zip(sines).enumerate() {
        let angle = rope.position(place, pair) as f32 * rope.frequencies(long)[pair];
        (*cos, *sin) = (angle.cos() * rope.magnitude, angle.sin() * rope.magnitude);
    }
}

/// Rotates every head of `x` by [its row's angles](fill_angles).
#[inline(always)]
pub(crate) fn rotate(rope: &Rope, angles: &[f32], x: &[f32], out: &mut [f32]) {
    let pairs = angles.len() / 2;
    let (cos, sin) = (&angles[..pairs], &angles[pairs..][..pairs]);
    if 2 * pairs < rope.head_dim {
        out.copy_from_slice(x);
    }
    for (x, out) in x.chunks(rope.head_dim).zip(out.chunks_mut(rope.head_dim)) {
        let (x, out) = (&x[rope.start..][..2 * pairs], &mut out[rope.start..][..2 * pairs]);
        if rope.interleaved {
            for (p, (out, [a, b])) in out.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0).enumerate() {
                *out = [a * cos[p] - b * sin[p], b * cos[p] + a * sin[p]];
            }
        } else {
            let ((a, b), (low, high)) = (x.split_at(pairs), out.split_at_mut(pairs));
            for p in 0..pairs {
                (low[p], high[p]) = (a[p] * cos[p] - b[p] * sin[p], b[p] * cos[p] + a[p] * sin[p]);
            }
        }
    }
}

fn angles(rope: &Rope, step: &Step) -> Vec<Vec<f32>> {
    let rows = step.batch.rows().map(|(span, position)| {
        let mut angles = vec![0.0; 2 * rope.frequencies.len()];
        fill_angles(rope, span.place(position), span.long, &mut angles);
        angles
    });
    rows.collect()
}

fn rotate_rows(rope: &Rope, step: &Step, angles: &[Vec<f32>], x: Input, out: &mut Output) {
    step.each_row(out, |row, out| rotate(rope, &angles[row], x.row(row), out));
}

fn rope(_: &mut Loader, call: &Call) -> Result<Kernel> {
    let rope = call.node.expect(ops::ROPE)?.clone();
    Ok(Box::new(move |step, inputs, outputs| {
        rotate_rows(&rope, step, &angles(&rope, step), inputs[0], &mut outputs[0])
    }))
}

/// Stores one row's keys, and its values if they are its own.
fn store<E: Element>(step: &mut Step, id: PagedId, row: usize, keys: &[f32], values: Option<&[f32]>) {
    let Row { span, position, .. } = step.rows[row];
    let (cache, token) = (step.state.cache::<E>(id), position % BLOCK_TOKENS);
    let (key_dim, value_dim) = (id.layout.key_dim, id.layout.value_dim());
    for head in 0..id.layout.heads {
        let value = values.map_or(&[][..], |values| &values[head * value_dim..][..value_dim]);
        let mut both = [&keys[head * key_dim..][..key_dim], value].concat();
        // SAFETY: only this thread is running.
        let (key_block, value_block) =
            unsafe { cache.place(&step.batch.spans[span], position, head, &mut both) };
        for (i, &key) in both[..key_dim].iter().enumerate() {
            key_block[i * BLOCK_TOKENS + token] = E::narrow(key);
        }
        for (i, &value) in both[key_dim..].iter().enumerate() {
            value_block[token * value_dim + i] = E::narrow(value);
        }
    }
}

fn kv_append<E: Element>(_: &mut Loader, call: &Call) -> Result<Kernel> {
    let id = *call.node.expect(ops::KV_APPEND)?;
    Ok(Box::new(move |step, inputs, _| {
        for row in 0..step.rows.len() {
            store::<E>(step, id, row, inputs[0].row(row), inputs.get(1).map(|values| values.row(row)));
        }
    }))
}

fn rope_append<E: Element>(_: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = call.node.expect(ops::FUSED_ROPE_QK_APPEND)?.clone();
    let mut keys = vec![0.0; call.inputs[1].width];
    Ok(Box::new(move |step, inputs, outputs| {
        let angles = angles(&op.rope, step);
        rotate_rows(&op.rope, step, &angles, inputs[0], &mut outputs[0]);
        for (row, angles) in angles.iter().enumerate() {
            rotate(&op.rope, angles, inputs[1].row(row), &mut keys);
            store::<E>(step, op.cache, row, &keys, Some(inputs[2].row(row)));
        }
    }))
}

fn attention<E: Element>(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::ATTENTION)?;
    let sinks = loader.optional(op.sinks)?;
    let layout = op.cache.layout;
    let (key_dim, value_dim, heads) =
        (layout.key_dim, layout.value_dim(), call.inputs[0].width / layout.key_dim);
    Ok(Box::new(move |step, inputs, outputs| {
        let (cache, rows, spans) = (step.state.cache::<E>(op.cache), step.rows, &step.batch.spans);
        step.pool.run(rows.len() * heads, &|task| {
            let (row, head) = (task / heads, task % heads);
            let span = &spans[rows[row].span];
            let visible = op.visible(span, rows[row].position);
            let (query, kv_head) = (&inputs[0].row(row)[head * key_dim..], head / (heads / layout.heads));

            let score = |at| cache.key(span, at, kv_head).zip(query).map(|(k, q)| k * q).sum::<f32>();
            let mut weights: Vec<_> =
                visible.clone().map(|at| soft_cap(score(at) * op.scale, op.cap)).collect();
            weights.extend(sinks.as_ref().map(|sinks| sinks[head]));
            softmax(&mut weights);

            // One f32 sum over a long context would drift further than the kernels that it must judge.
            let mut sums = vec![0.0; value_dim];
            for (at, weight) in visible.zip(weights) {
                sums.iter_mut()
                    .zip(cache.value(span, at, kv_head))
                    .for_each(|(sum, v)| *sum += f64::from(weight * v));
            }
            // SAFETY: each task takes a different head of a different row.
            let out = unsafe { outputs[0].part(row, head * value_dim..(head + 1) * value_dim) };
            out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum as f32);
        });
    }))
}
