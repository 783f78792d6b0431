//! Rotary positions and the cache append. They give the very bytes of the reference.

use anyhow::Result;
use celer_core::ops::{self, Rope};
use celer_core::{BLOCK_TOKENS, Call, PagedId};

use super::Stored;
use crate::cache::for_cache;
use crate::kernel::Row;
use crate::reference::attention::{fill_angles, turn};
use crate::simd::{LANES, Math, Simd, vectorize, with_simd};
use crate::tuned::{NAME, PRIORITY};
use crate::workspace::{Buffer, Parts};
use crate::{Input, Kernel, Loader, Output, Step, provide};

provide!(ops::ROPE, NAME, with_simd!(rope), PRIORITY, |_| Ok(()));
provide!(ops::KV_APPEND, NAME, for_cache!(|E| with_simd!(kv_append::<_, E>)), PRIORITY, |_| Ok(()));
provide!(ops::FUSED_ROPE_QK_APPEND, NAME, for_cache!(|E| with_simd!(rope_append::<_, E>)), PRIORITY, |_| Ok(
    ()
));

/// The sines and cosines of a step's rows, worked out once for all the layers that turn alike.
#[derive(Default)]
pub(crate) struct Angles(Vec<(Rope, Vec<f32>)>);

impl Angles {
    pub(crate) fn forget(&mut self) {
        self.0.iter_mut().for_each(|(_, table)| table.clear());
    }

    /// Makes sure that this step has a table for `rope`, and gives its index.
    fn prepare(step: &mut Step, rope: &Rope) -> usize {
        let (tables, rows, spans) = (&mut step.shared.angles.0, step.rows, &step.batch.spans);
        let index = tables.iter().position(|(known, _)| known == rope).unwrap_or_else(|| {
            tables.push((rope.clone(), Vec::new()));
            tables.len() - 1
        });
        let (table, width) = (&mut tables[index].1, 2 * rope.frequencies.len());
        if table.is_empty() {
            table.resize(rows.len() * width, 0.0);
            let parts = Parts::new(table);
            // A sine takes about as long as sixteen elements of simple work.
            step.pool.run_small(rows.len(), 16 * width, &|row| {
                // SAFETY: each task takes a different row.
                let angles = unsafe { parts.part(row * width..(row + 1) * width) };
                fill_angles(rope, rows[row].position, spans[rows[row].span].long, angles);
            });
        }
        index
    }

    /// Turns some heads of one row.
    fn turn<S: Simd>(&self, s: S, table: usize, row: usize, x: &[f32], out: &mut [f32]) {
        let (rope, table) = &self.0[table];
        let width = 2 * rope.frequencies.len();
        let angles = &table[row * width..][..width];
        if rope.interleaved || width != rope.head_dim || !width.is_multiple_of(2 * LANES) {
            return vectorize!(s, turn(rope, angles, x, out));
        }
        // Most models turn whole heads, whose halves are too short for the compiler to vectorise well.
        let (cos, sin) = angles.as_chunks().0.split_at(width / 2 / LANES);
        vectorize!(s, {
            for (x, out) in x.chunks_exact(width).zip(out.chunks_exact_mut(width)) {
                let (x, out) = (x.as_chunks().0, out.as_chunks_mut().0);
                for (low, high) in (0..cos.len()).zip(cos.len()..) {
                    let (a, b, cos, sin) =
                        (s.load(&x[low]), s.load(&x[high]), s.load(&cos[low]), s.load(&sin[low]));
                    out[low] = s.to_array(s.sub(s.mul(a, cos), s.mul(b, sin)));
                    out[high] = s.to_array(s.add(s.mul(b, cos), s.mul(a, sin)));
                }
            }
        });
    }
}

/// Turns every row of `x`, and gives the index of the table that it used.
fn turn_rows<S: Simd>(s: S, step: &mut Step, rope: &Rope, x: Input, output: &mut Output) -> usize {
    let table = Angles::prepare(step, rope);
    let angles = &step.shared.angles;
    step.each_row(output, |row, out| angles.turn(s, table, row, x.row(row), out));
    table
}

fn rope<S: Simd>(s: S, _: &mut Loader, call: &Call) -> Result<Kernel> {
    let rope = call.node.expect(ops::ROPE)?.clone();
    Ok(Box::new(move |step, inputs, outputs| _ = turn_rows(s, step, &rope, inputs[0], &mut outputs[0])))
}

fn kv_append<S: Simd, E: Stored>(s: S, _: &mut Loader, call: &Call) -> Result<Kernel> {
    let id = *call.node.expect(ops::KV_APPEND)?;
    Ok(Box::new(move |step, inputs, _| append::<S, E>(s, step, id, inputs, None)))
}

fn rope_append<S: Simd, E: Stored>(s: S, _: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = call.node.expect(ops::FUSED_ROPE_QK_APPEND)?.clone();
    Ok(Box::new(move |step, inputs, outputs| {
        let table = turn_rows(s, step, &op.rope, inputs[0], &mut outputs[0]);
        append::<S, E>(s, step, op.cache, &inputs[1..], Some(table));
    }))
}

/// Stores the keys, turned by a table of angles if one is named, and any values.
fn append<S: Simd, E: Stored>(s: S, step: &mut Step, id: PagedId, inputs: &[Input], table: Option<usize>) {
    let (cache, rows, spans, angles) =
        (step.state.cache::<E>(id), step.rows, &step.batch.spans, &step.shared.angles);
    let (key_dim, value_dim) = (id.layout.key_dim, id.layout.value_dim());
    step.pool.run_small(id.layout.heads, rows.len() * id.layout.head_width(), &|head| {
        Buffer::local(id.layout.head_width(), |both: &mut [f32]| {
            for (row, &Row { span, position, .. }) in rows.iter().enumerate() {
                let key = &inputs[0].row(row)[head * key_dim..][..key_dim];
                match table {
                    Some(table) => angles.turn(s, table, row, key, &mut both[..key_dim]),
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
