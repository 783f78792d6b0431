//! RoPE and the cache append. They are bit-identical to the reference.

use anyhow::Result;
use celer_core::ops::{self, Rope};
use celer_core::{BLOCK_TOKENS, Call, PagedId};

use super::Stored;
use crate::cache_type::for_cache;
use crate::kernel::Row;
use crate::reference::attention::{fill_angles, rotate};
use crate::shared::AngleTable;
use crate::simd::{LANES, Math, Simd, vectorize, with_simd};
use crate::tuned::{NAME, PRIORITY};
use crate::workspace::{Buffer, Parts};
use crate::{Input, Kernel, Loader, Output, Step, provide};

provide!(ops::ROPE, NAME, with_simd!(rope), PRIORITY, |_| Ok(()));
provide!(ops::KV_APPEND, NAME, for_cache!(|E| with_simd!(kv_append::<_, E>)), PRIORITY, |_| Ok(()));
provide!(ops::FUSED_ROPE_QK_APPEND, NAME, for_cache!(|E| with_simd!(rope_append::<_, E>)), PRIORITY, |_| Ok(
    ()
));

/// Makes sure that this step has a table of angles for `rope`, and gives its index.
fn prepare_angles(step: &mut Step, rope: &Rope) -> usize {
    /// A sine takes about as long as this many elements of simple work.
    const SINE_COST: usize = 16;
    let (tables, rows, spans) = (&mut step.shared.angles, step.rows, &step.batch.spans);
    let index = tables.iter().position(|table| table.rope == *rope).unwrap_or(tables.len());
    if index == tables.len() {
        tables.push(AngleTable { rope: rope.clone(), values: Vec::new() });
    }
    let values = &mut tables[index].values;
    if values.is_empty() {
        let width = 2 * rope.frequencies.len();
        values.resize(rows.len() * width, 0.0);
        let parts = Parts::new(values);
        step.pool.run_small(rows.len(), SINE_COST * width, &|row| {
            // SAFETY: each task takes a different row.
            let angles = unsafe { parts.part(row * width..(row + 1) * width) };
            fill_angles(rope, rows[row].place, spans[rows[row].span].long, angles);
        });
    }
    index
}

/// Rotates some heads of one row.
fn rotate_heads<S: Simd>(s: S, table: &AngleTable, row: usize, x: &[f32], out: &mut [f32]) {
    let rope = &table.rope;
    let width = 2 * rope.frequencies.len();
    let angles = &table.values[row * width..][..width];
    if rope.interleaved || width != rope.head_dim || !width.is_multiple_of(2 * LANES) {
        return vectorize!(s, rotate(rope, angles, x, out));
    }
    // Most models rotate whole heads, whose halves are too short for the compiler to vectorise well.
    let (cosines, sines) = angles.as_chunks().0.split_at(width / 2 / LANES);
    vectorize!(s, {
        for (x, out) in x.chunks_exact(width).zip(out.chunks_exact_mut(width)) {
            let (x, out) = (x.as_chunks().0, out.as_chunks_mut().0);
            for low in 0..cosines.len() {
                let high = cosines.len() + low;
                let (a, b) = (s.load(&x[low]), s.load(&x[high]));
                let (cos, sin) = (s.load(&cosines[low]), s.load(&sines[low]));
                out[low] = s.to_array(s.sub(s.mul(a, cos), s.mul(b, sin)));
                out[high] = s.to_array(s.add(s.mul(b, cos), s.mul(a, sin)));
            }
        }
    });
}

/// Rotates every row of `x`, and gives the index of the table of angles that it used.
fn rotate_rows<S: Simd>(s: S, step: &mut Step, rope: &Rope, x: Input, output: &mut Output) -> usize {
    let index = prepare_angles(step, rope);
    let table = &step.shared.angles[index];
    step.each_row(output, |row, out| rotate_heads(s, table, row, x.row(row), out));
    index
}

fn rope<S: Simd>(s: S, _: &mut Loader, call: &Call) -> Result<Kernel> {
    let rope = call.node.expect(ops::ROPE)?.clone();
    Ok(Box::new(move |step, inputs, outputs| _ = rotate_rows(s, step, &rope, inputs[0], &mut outputs[0])))
}

fn kv_append<S: Simd, E: Stored>(s: S, _: &mut Loader, call: &Call) -> Result<Kernel> {
    let id = *call.node.expect(ops::KV_APPEND)?;
    Ok(Box::new(move |step, inputs, _| append::<S, E>(s, step, id, inputs, None)))
}

fn rope_append<S: Simd, E: Stored>(s: S, _: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = call.node.expect(ops::FUSED_ROPE_QK_APPEND)?.clone();
    Ok(Box::new(move |step, inputs, outputs| {
        let table = rotate_rows(s, step, &op.rope, inputs[0], &mut outputs[0]);
        append::<S, E>(s, step, op.cache, &inputs[1..], Some(table));
    }))
}

/// Stores the keys, rotated by a table of angles if one is named, and any values.
fn append<S: Simd, E: Stored>(s: S, step: &mut Step, id: PagedId, inputs: &[Input], table: Option<usize>) {
    let (cache, rows, spans, angles) =
        (step.state.cache::<E>(id), step.rows, &step.batch.spans, &step.shared.angles);
    let (key_dim, value_dim) = (id.layout.key_dim, id.layout.value_dim());
    step.pool.run_small(id.layout.heads, rows.len() * id.layout.head_width(), &|head| {
        Buffer::local(id.layout.head_width(), |both: &mut [f32]| {
            for (row, &Row { span, position, .. }) in rows.iter().enumerate() {
                let key = &inputs[0].row(row)[head * key_dim..][..key_dim];
                match table {
                    Some(table) => rotate_heads(s, &angles[table], row, key, &mut both[..key_dim]),
                    None => both[..key_dim].copy_from_slice(key),
                }
                if let Some(values) = inputs.get(1) {
                    both[key_dim..].copy_from_slice(&values.row(row)[head * value_dim..][..value_dim]);
                }
                // SAFETY: each task takes a different head.
                let (keys, values) =
                    vectorize!(s, unsafe { cache.place(&spans[span], position, head, both) });
                store(s, &both[..key_dim], &both[key_dim..], position % BLOCK_TOKENS, keys, values);
            }
        });
    });
}

fn store<S: Simd, E: Stored>(
    s: S,
    key: &[f32],
    value: &[f32],
    token: usize,
    keys: &mut [E],
    values: &mut [E],
) {
    vectorize!(s, {
        for (key, lines) in key.chunks(LANES).zip(keys.as_chunks_mut::<BLOCK_TOKENS>().0.chunks_mut(LANES)) {
            for (line, element) in lines.iter_mut().zip(E::to_lanes(s, s.load_some(key))) {
                line[token] = element;
            }
        }
        for (value, out) in value.chunks(LANES).zip(values[token * value.len()..].chunks_mut(LANES)) {
            let lanes = E::to_lanes(s, s.load_some(value));
            match out.first_chunk_mut().filter(|_| value.len() == LANES) {
                Some(whole) => *whole = lanes,
                None => out[..value.len()].copy_from_slice(&lanes[..value.len()]),
            }
        }
    });
}
