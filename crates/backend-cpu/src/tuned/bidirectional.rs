//! Bidirectional attention, with the online softmax of [FlashAttention](https://arxiv.org/abs/2205.14135).
//!
//! A task takes one head of a block of queries through the keys that they see, a tile at a time. Each lane of a vector
//! is one query. So an element of a key or a value is broadcast from where it lies, and the softmax never has to look
//! across lanes.
//!
//! ```text
//!                 queries 0..16                  queries 0..16
//! queries   dim 0 | . . . . . |    scores  key 0 | . . . . . |
//! and sums  dim 1 | . . . . . |            key 1 | . . . . . |
//! ```

use std::ops::Range;

use anyhow::Result;
use celer_core::ops::{self, BidirectionalAttention};
use celer_core::{Call, Module, require};

use super::{NAME, PRIORITY};
use crate::simd::{LANES, Math, Simd, vectorize, with_simd};
use crate::workspace::Buffer;
use crate::{Input, Kernel, Loader, Output, provide};

provide!(ops::BIDIRECTIONAL_ATTENTION, NAME, with_simd!(build), PRIORITY, |query| {
    let op = query.node.expect(ops::BIDIRECTIONAL_ATTENTION)?;
    require(op.radius.is_none_or(|radius| radius <= MAX_RADIUS), "the window is too wide for a table")?;
    require(op.head_dim.is_multiple_of(STRIDE), "needs heads of a multiple of 8 values")
});

/// The queries of a task, which share its copy of each tile.
const BLOCK_QUERIES: usize = 256;
const TILE_KEYS: usize = 64;
const MAX_RADIUS: usize = 1 << 14;
/// The keys, or the elements of a value, whose sums are in registers together.
const STRIDE: usize = 8;
/// This is below any real score. It is finite, so that the difference of two maxima is never NaN.
const NO_SCORE: f32 = -1e30;

type Vector = [f32; LANES];

fn build<S: Simd>(s: S, loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = call.node.expect(ops::BIDIRECTIONAL_ATTENTION)?;
    let heads = call.inputs[0].width / op.head_dim;
    let attention = Attention {
        dim: op.head_dim,
        gqa_group: call.inputs[0].width / call.inputs[1].width,
        scale: op.scale,
        radius: op.radius.unwrap_or(usize::MAX),
        offsets: Offsets::new(op, heads, loader.module)?,
    };
    let mut blocks = Vec::new();
    Ok(Box::new(move |step, inputs, outputs| {
        blocks.clear();
        for span in &step.batch.spans {
            for first in span.rows.clone().step_by(BLOCK_QUERIES) {
                blocks.push(Block {
                    queries: first..span.rows.end.min(first + BLOCK_QUERIES),
                    text: span.rows.clone(),
                });
            }
        }
        step.pool.run(blocks.len() * heads, &|task| {
            let (block, head) = (&blocks[task / heads], task % heads);
            Buffer::local(attention.workspace_len(), |workspace| {
                // SAFETY: no other task has this head of these rows.
                vectorize!(s, unsafe { attention.attend(s, block, head, inputs, &outputs[0], workspace) });
            });
        });
    }))
}

struct Block {
    queries: Range<usize>,
    /// The rows of their span.
    text: Range<usize>,
}

struct Attention {
    dim: usize,
    gqa_group: usize,
    scale: f32,
    radius: usize,
    offsets: Option<Offsets>,
}

/// What is added to a score by how far the query lies after the key: its bias, or minus infinity beyond the radius.
struct Offsets {
    /// All greater distances are like this one, with a vector's worth to spare.
    reach: usize,
    /// For each head, the distances from `-reach` to `reach`.
    values: Vec<f32>,
}

impl Offsets {
    fn new(op: &BidirectionalAttention, heads: usize, module: &Module) -> Result<Option<Self>> {
        let bias_reach = op.bias.as_ref().map(|bias| bias.reach());
        let Some(reach) = bias_reach.max(op.radius).map(|reach| reach + LANES) else { return Ok(None) };
        let biases = op.bias.as_ref().map_or(Ok(vec![0.0; heads]), |bias| bias.by_distance(module))?;
        let mut values = Vec::new();
        for biases in biases.chunks(biases.len() / heads) {
            values.extend((0..=2 * reach).map(|place| match op.radius {
                Some(radius) if place.abs_diff(reach) > radius => f32::NEG_INFINITY,
                // The op measures from the query to the key, which is the other way round.
                _ => biases[(biases.len() / 2 + reach).saturating_sub(place).min(biases.len() - 1)],
            }));
        }
        Ok(Some(Self { reach, values }))
    }

    /// Those of one key for a vector of queries.
    #[inline(always)]
    fn of(&self, head: usize, first_query: usize, key: usize) -> &[f32] {
        let len = 2 * self.reach + 1;
        let place = (self.reach + first_query).saturating_sub(key).min(len - LANES);
        &self.values[head * len + place..][..LANES]
    }
}

/// The online softmax of one vector of queries.
#[derive(Clone, Copy)]
struct Softmax {
    max: Vector,
    total: Vector,
}

impl Attention {
    /// The floats in a tile of keys, one of values, a block's queries and their sums.
    fn workspace_len(&self) -> usize {
        2 * (TILE_KEYS + BLOCK_QUERIES) * self.dim
    }

    /// The keys that some of these queries see.
    #[inline(always)]
    fn visible(&self, queries: &Range<usize>, among: &Range<usize>) -> Range<usize> {
        queries.start.saturating_sub(self.radius).max(among.start)
            ..queries.end.saturating_add(self.radius).min(among.end)
    }

    /// # Safety
    /// Nothing else may be using this head of the block's results.
    #[inline(always)]
    unsafe fn attend<S: Simd>(
        &self,
        s: S,
        block: &Block,
        head: usize,
        inputs: &[Input],
        output: &Output,
        workspace: &mut [f32],
    ) {
        let dim = self.dim;
        let (tiles, vectors) = workspace.split_at_mut(2 * TILE_KEYS * dim);
        let (keys, values) = tiles.split_at_mut(TILE_KEYS * dim);
        let len = block.queries.len().div_ceil(LANES) * dim;
        let (queries, sums) = vectors.as_chunks_mut::<LANES>().0[..2 * len].split_at_mut(len);
        queries[len - dim..].fill([0.0; LANES]);
        sums.fill([0.0; LANES]);
        for (index, row) in block.queries.clone().enumerate() {
            let places = queries[index / LANES * dim..].iter_mut();
            for (place, element) in places.zip(&inputs[0].row(row)[head * dim..][..dim]) {
                place[index % LANES] = element * self.scale;
            }
        }

        let mut softmaxes = [Softmax { max: [NO_SCORE; LANES], total: [0.0; LANES] }; BLOCK_QUERIES / LANES];
        let mut scores = [[0.0; LANES]; TILE_KEYS];
        let visible = self.visible(&block.queries, &block.text);
        for start in visible.clone().step_by(TILE_KEYS) {
            let tile = start..visible.end.min(start + TILE_KEYS);
            for (copy, input) in [(&mut *keys, inputs[1]), (&mut *values, inputs[2])] {
                for (copy, row) in copy.chunks_exact_mut(dim).zip(tile.clone()) {
                    copy.copy_from_slice(&input.row(row)[head / self.gqa_group * dim..][..dim]);
                }
            }
            for (vector, first_query) in block.queries.clone().step_by(LANES).enumerate() {
                if self.visible(&(first_query..first_query + LANES), &tile).is_empty() {
                    continue;
                }
                let own = vector * dim..(vector + 1) * dim;
                compute_scores(
                    s,
                    &queries[own.clone()],
                    keys,
                    &mut scores[..tile.len().next_multiple_of(STRIDE)],
                );
                let scores = &mut scores[..tile.len()];
                if let Some(offsets) = &self.offsets {
                    for (score, key) in scores.iter_mut().zip(tile.clone()) {
                        *score =
                            s.to_array(s.add(s.load(score), s.load_some(offsets.of(head, first_query, key))));
                    }
                }
                let correction = softmaxes[vector].update(s, scores);
                accumulate_values(s, scores, values, correction, &mut sums[own]);
            }
        }

        for (sums, softmax) in sums.chunks_exact_mut(dim).zip(&softmaxes) {
            let inverse = s.div(s.splat(1.0), s.load(&softmax.total));
            for sum in sums {
                *sum = s.to_array(s.mul(s.load(sum), inverse));
            }
        }
        for (index, row) in block.queries.clone().enumerate() {
            // SAFETY: the caller rules out aliases.
            let out = unsafe { output.part(row, head * dim..(head + 1) * dim) };
            for (out, sum) in out.iter_mut().zip(&sums[index / LANES * dim..]) {
                *out = sum[index % LANES];
            }
        }
    }
}

impl Softmax {
    /// Turns scores into shares, and gives the factor that brings the earlier sums to the new maximum.
    #[inline(always)]
    fn update<S: Simd>(&mut self, s: S, scores: &mut [Vector]) -> S::Floats {
        let mut max = s.load(&self.max);
        for score in scores.iter() {
            max = s.max(max, s.load(score));
        }
        let correction = s.exp(s.sub(s.load(&self.max), max));
        let mut total = s.mul(s.load(&self.total), correction);
        for score in scores {
            let share = s.exp(s.sub(s.load(score), max));
            total = s.add(total, share);
            *score = s.to_array(share);
        }
        *self = Self { max: s.to_array(max), total: s.to_array(total) };
        correction
    }
}

/// The sums that are kept at once. With wide vectors, fewer than [`STRIDE`] fit the registers.
const fn sums_at_once<S: Simd>() -> usize {
    if S::REGISTERS >= 2 * STRIDE { STRIDE } else { STRIDE / 2 }
}

#[inline(always)]
fn compute_scores<S: Simd>(s: S, queries: &[Vector], keys: &[f32], scores: &mut [Vector]) {
    let (dim, count) = (queries.len(), sums_at_once::<S>());
    for (scores, keys) in scores.chunks_exact_mut(count).zip(keys.chunks_exact(count * dim)) {
        let keys: [&[f32]; STRIDE] = std::array::from_fn(|key| &keys[key % count * dim..][..dim]);
        let mut sums = [s.splat(0.0); STRIDE];
        for (index, query) in queries.iter().enumerate() {
            let query = s.load(query);
            for key in 0..count {
                sums[key] = s.mul_add(query, s.splat(keys[key][index]), sums[key]);
            }
        }
        for key in 0..count {
            scores[key] = s.to_array(sums[key]);
        }
    }
}

#[inline(always)]
fn accumulate_values<S: Simd>(
    s: S,
    shares: &[Vector],
    values: &[f32],
    correction: S::Floats,
    totals: &mut [Vector],
) {
    let (dim, count) = (totals.len(), sums_at_once::<S>());
    for (first, totals) in (0..).step_by(count).zip(totals.chunks_exact_mut(count)) {
        let mut sums = [s.splat(0.0); STRIDE];
        for (share, value) in shares.iter().zip(values.chunks_exact(dim)) {
            let (share, value) = (s.load(share), &value[first..][..count]);
            for index in 0..count {
                sums[index] = s.mul_add(share, s.splat(value[index]), sums[index]);
            }
        }
        for index in 0..count {
            totals[index] = s.to_array(s.mul_add(s.load(&totals[index]), correction, sums[index]));
        }
    }
}
