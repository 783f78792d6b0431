//! Attention of a few queries over one segment of the keys, and the merging of segments.

use std::ops::Range;

use celer_core::BLOCK_TOKENS;

use super::Stored;
use crate::cache::{Block, KEY_SCALE, VALUE_SCALE};
use crate::memory::CACHE_LINE;
use crate::simd::{LANES, Math, Simd, prefetch, vectorize};

/// Keys in a segment. Segments start at multiples of this, wherever a step or a window does.
pub(super) const SEGMENT_KEYS: usize = 256;
pub(super) const BLOCKS: usize = SEGMENT_KEYS / BLOCK_TOKENS;
/// The most queries that go through a segment together, on any instruction set.
pub(super) const QUERIES: usize = 8;
/// A line is the two vectors that each query sums at once: a block of keys, or a part of the values.
pub(super) const LINE: usize = 2 * LANES;

const _: () = assert!(LINE == BLOCK_TOKENS);

/// How many queries' sums fit the registers.
pub(super) const fn queries_at_once<S: Simd>() -> usize {
    match S::REGISTERS {
        32.. => QUERIES,
        8.. => 3,
        _ => 1,
    }
}

/// A softmax over some of the keys, not yet normalised: the weighted sum of values, padded to whole lines,
/// and in one more vector the greatest score and the sum of the weights.
pub(super) struct Partial;

/// The running state of an online softmax.
#[derive(Clone, Copy)]
struct Totals {
    max_score: f32,
    /// The sum of `exp(score - max_score)`.
    weight: f32,
}

impl Totals {
    const NO_KEYS: Self = Self { max_score: f32::NEG_INFINITY, weight: 0.0 };
}

impl Partial {
    pub(super) fn len(value_dim: usize) -> usize {
        value_dim.next_multiple_of(LINE) + LANES
    }

    /// Sets `partial` to the softmax over no keys, or over a sink.
    pub(super) fn start(partial: &mut [f32], sink: Option<f32>) {
        partial.fill(0.0);
        Self::set_totals(
            partial,
            sink.map_or(Totals::NO_KEYS, |sink| Totals { max_score: sink, weight: 1.0 }),
        );
    }

    #[inline(always)]
    fn totals(partial: &[f32]) -> Totals {
        let at = partial.len() - LANES;
        Totals { max_score: partial[at], weight: partial[at + 1] }
    }

    #[inline(always)]
    fn set_totals(partial: &mut [f32], totals: Totals) {
        let at = partial.len() - LANES;
        partial[at..at + 2].copy_from_slice(&[totals.max_score, totals.weight]);
    }

    /// Takes the keys of `next` into `partial`.
    #[inline(always)]
    pub(super) fn merge<S: Simd>(s: S, partial: &mut [f32], next: &[f32]) {
        let Totals { max_score: max, weight } = Self::totals(partial);
        let Totals { max_score: next_max, weight: next_weight } = Self::totals(next);
        if next_weight == 0.0 {
            return;
        }
        let fade = (-(max - next_max).abs()).exp();
        let (old, new) = if max < next_max { (fade, 1.0) } else { (1.0, fade) };
        let values = partial.len() - LANES;
        for (sum, next) in partial[..values].as_chunks_mut().0.iter_mut().zip(next.as_chunks().0) {
            *sum = s.to_array(s.mul_add(s.load(next), s.splat(new), s.mul(s.load(sum), s.splat(old))));
        }
        Self::set_totals(
            partial,
            Totals { max_score: max.max(next_max), weight: weight * old + next_weight * new },
        );
    }

    #[inline(always)]
    pub(super) fn normalize(partial: &[f32], out: &mut [f32]) {
        let factor = 1.0 / Self::totals(partial).weight;
        out.iter_mut().zip(partial).for_each(|(out, sum)| *out = sum * factor);
    }
}

/// One head's cache over one segment. Blocks that no query sees are empty.
pub(super) struct Segment<'a, E> {
    /// Each token's value is padded to whole lines.
    pub(super) blocks: [Block<'a, E>; BLOCKS],
    /// The blocks that come next, whose keys are fetched while these values are summed.
    pub(super) next: [Block<'a, E>; BLOCKS],
    /// The first elements of a key that are its value too.
    pub(super) shared_dim: usize,
    pub(super) scale: f32,
    pub(super) cap: Option<f32>,
}

#[derive(Clone, Default)]
pub(super) struct Query<'a> {
    pub(super) vector: &'a [f32],
    /// The keys that it sees, counted from the segment's start.
    pub(super) sees: Range<usize>,
}

/// Each query's scores, and later its weights.
#[repr(align(64))]
pub(super) struct Scores([[f32; SEGMENT_KEYS]; QUERIES]);

impl Default for Scores {
    fn default() -> Self {
        Self([[0.0; SEGMENT_KEYS]; QUERIES])
    }
}

impl<E: Stored> Segment<'_, E> {
    /// Fills a [`Partial`] for each query.
    ///
    /// A key that only a neighbour sees gets a weight of exactly zero, so neighbours never change a result.
    pub(super) fn attend<S: Simd>(&self, s: S, queries: &[Query], scores: &mut Scores, partials: &mut [f32]) {
        match queries.len() {
            8 if const { queries_at_once::<S>() >= 8 } => {
                self.attend_with::<S, 8>(s, queries, scores, partials)
            }
            7 if const { queries_at_once::<S>() >= 7 } => {
                self.attend_with::<S, 7>(s, queries, scores, partials)
            }
            6 if const { queries_at_once::<S>() >= 6 } => {
                self.attend_with::<S, 6>(s, queries, scores, partials)
            }
            5 if const { queries_at_once::<S>() >= 5 } => {
                self.attend_with::<S, 5>(s, queries, scores, partials)
            }
            4 if const { queries_at_once::<S>() >= 4 } => {
                self.attend_with::<S, 4>(s, queries, scores, partials)
            }
            3 if const { queries_at_once::<S>() >= 3 } => {
                self.attend_with::<S, 3>(s, queries, scores, partials)
            }
            2 if const { queries_at_once::<S>() >= 2 } => {
                self.attend_with::<S, 2>(s, queries, scores, partials)
            }
            _ => self.attend_with::<S, 1>(s, queries, scores, partials),
        }
    }

    fn attend_with<S: Simd, const Q: usize>(
        &self,
        s: S,
        queries: &[Query],
        scores: &mut Scores,
        partials: &mut [f32],
    ) {
        // Queries are in order of position, so together they see one run of keys.
        let seen = queries[0].sees.start..queries[Q - 1].sees.end;
        let (blocks, len) = (seen.start / LINE..seen.end.div_ceil(LINE), partials.len() / Q);
        let vectors: [_; Q] = std::array::from_fn(|query| queries[query].vector);
        vectorize!(s, {
            for block in blocks.clone() {
                for (scores, sums) in
                    scores.0.iter_mut().zip(self.dot_products(s, &self.blocks[block], vectors))
                {
                    store_line(s, sums, &mut scores[block * LINE..]);
                }
            }
        });
        for ((query, scores), partial) in
            queries.iter().zip(&mut scores.0).zip(partials.chunks_exact_mut(len))
        {
            Partial::set_totals(
                partial,
                self.weigh(s, scores, blocks.start * LINE..blocks.end * LINE, &query.sees),
            );
        }
        let parts = len / LINE;
        vectorize!(s, {
            for part in 0..parts {
                let mut sums = [[s.splat(0.0); 2]; Q];
                for block in blocks.clone() {
                    // What lies beyond the keys that are seen is stale, and may not even be finite.
                    let tokens = seen.start.max(block * LINE)..seen.end.min((block + 1) * LINE);
                    let weights = std::array::from_fn(|query| &scores.0[query][tokens.clone()]);
                    let (Block { keys, values, .. }, next) = (&self.blocks[block], &self.next[block]);
                    let lines = values.as_chunks().0[tokens.start % LINE * parts..].chunks_exact(parts);
                    let ahead = next.keys.get(part * LINE * LINE..).unwrap_or(keys);
                    if E::SCALED {
                        prefetch(next.scales.as_flattened().as_ptr().wrapping_add(part % 2 * LINE));
                        prefetch(next.scales.as_flattened().as_ptr().wrapping_add(part % 2 * LINE + LANES));
                    }
                    sums = accumulate(s, sums, weights, lines.map(|line| &line[part]), ahead);
                }
                for (partial, sums) in partials.chunks_exact_mut(len).zip(sums) {
                    store_line(s, sums, &mut partial[part * LINE..]);
                }
            }
        });
    }

    /// Each query times each key of a block.
    #[inline(always)]
    fn dot_products<S: Simd, const Q: usize>(
        &self,
        s: S,
        block: &Block<E>,
        mut queries: [&[f32]; Q],
    ) -> [[S::Floats; 2]; Q] {
        let (mut lines, zeros) = (block.keys.as_chunks().0, [[s.splat(0.0); 2]; Q]);
        if !E::SCALED {
            return accumulate(s, zeros, queries, lines.iter(), block.values);
        }
        let (mut totals, shared) = (zeros, self.shared_dim);
        if shared > 0 {
            let sums = accumulate(s, zeros, queries, lines[..shared].iter(), block.values);
            totals = add_scaled(s, totals, sums, &block.scales[VALUE_SCALE]);
            (lines, queries) = (&lines[shared..], queries.map(|query| &query[shared..]));
        }
        add_scaled(
            s,
            totals,
            accumulate(s, zeros, queries, lines.iter(), block.values),
            &block.scales[KEY_SCALE],
        )
    }

    /// Turns the dot products at `range` into weights, which take on their values' scales. Gives the greatest score, and
    /// the sum of the weights without those.
    fn weigh<S: Simd>(&self, s: S, scores: &mut [f32], range: Range<usize>, sees: &Range<usize>) -> Totals {
        if sees.is_empty() {
            scores[range].fill(0.0);
            return Totals::NO_KEYS;
        }
        vectorize!(s, {
            for score in scores[range.clone()].as_chunks_mut().0 {
                let scaled = s.mul(s.load(score), s.splat(self.scale));
                *score = s.to_array(if let Some(cap) = self.cap { s.soft_cap(scaled, cap) } else { scaled });
            }
            scores[range.start..sees.start].fill(f32::NEG_INFINITY);
            scores[sees.end..range.end].fill(f32::NEG_INFINITY);
            let (blocks, scores) = (&self.blocks[range.start / LINE..], scores[range].as_chunks_mut().0);
            let (mut max, mut total) = (s.splat(f32::NEG_INFINITY), s.splat(0.0));
            for score in &*scores {
                max = s.max(max, s.load(score));
            }
            let max = s.greatest(max);
            for (at, score) in scores.iter_mut().enumerate() {
                let mut weight = s.exp(s.sub(s.load(score), s.splat(max)));
                total = s.add(total, weight);
                if E::SCALED {
                    weight = s.mul(weight, s.load(&blocks[at / 2].scales[VALUE_SCALE].as_chunks().0[at % 2]));
                }
                *score = s.to_array(weight);
            }
            Totals { max_score: max, weight: s.sum(total) }
        })
    }
}

/// Adds `factors[query][i] * lines[i]` to each query's sums, and meanwhile fetches as much of `ahead`.
///
/// This is both halves of attention: a query times keys, and weights times values.
#[inline(always)]
fn accumulate<'a, S: Simd, E: Stored, const Q: usize>(
    s: S,
    mut sums: [[S::Floats; 2]; Q],
    mut factors: [&[f32]; Q],
    lines: impl Iterator<Item = &'a [E; LINE]>,
    ahead: &[E],
) -> [[S::Floats; 2]; Q] {
    let count = factors[0].len();
    for factors in &mut factors {
        *factors = &factors[..count];
    }
    for (i, line) in (0..count).zip(lines) {
        for offset in (0..LINE).step_by(CACHE_LINE / size_of::<E>()) {
            prefetch(ahead.as_ptr().wrapping_add(i * LINE + offset));
        }
        let halves = line.as_chunks().0;
        let (low, high) = (E::load_lanes(s, &halves[0]), E::load_lanes(s, &halves[1]));
        for (sums, factors) in sums.iter_mut().zip(factors) {
            let factor = s.splat(factors[i]);
            *sums = [s.mul_add(factor, low, sums[0]), s.mul_add(factor, high, sums[1])];
        }
    }
    sums
}

/// `totals + sums * scales`, for each query.
#[inline(always)]
fn add_scaled<S: Simd, const Q: usize>(
    s: S,
    mut totals: [[S::Floats; 2]; Q],
    sums: [[S::Floats; 2]; Q],
    scales: &[f32; LINE],
) -> [[S::Floats; 2]; Q] {
    for (totals, sums) in totals.iter_mut().zip(sums) {
        for ((total, sum), scales) in totals.iter_mut().zip(sums).zip(scales.as_chunks().0) {
            *total = s.mul_add(sum, s.load(scales), *total);
        }
    }
    totals
}

#[inline(always)]
fn store_line<S: Simd>(s: S, [low, high]: [S::Floats; 2], out: &mut [f32]) {
    out[..LANES].copy_from_slice(&s.to_array(low));
    out[LANES..LINE].copy_from_slice(&s.to_array(high));
}
