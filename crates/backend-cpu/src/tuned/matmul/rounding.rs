//! Rounds a tile of inputs to int8.
//!
//! Each *block* of an input has a step of its own. Real models have a few *outliers*, values many times the
//! rest, which would stretch their block's step and blur its other values. So those stay in f32, apart.
//!
//! [LLM.int8()](https://arxiv.org/abs/2208.07339) treats them likewise.
//!
//! A staged tile is laid out like this:
//!
//! ```text
//! for each block:           | [run][input] of 16 bytes | [input] of the step | [group][input] of the sum |
//! then:                     | the number of outliers | each `Outlier`, block by block |
//! ```

use bytemuck::{Pod, Zeroable};

use super::{RUN, TILE_ROWS};
use crate::matrix::Layout;
use crate::simd::{INT8_MAX, Math, ROUNDER, Simd, vectorize};

/// An outlier is more than this many times the mean magnitude of its input.
const OUTLIER: f32 = 8.0;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Outlier {
    /// Its place in the tile.
    pub(super) input: u32,
    /// The section of the weights that it meets, and its column within that.
    pub(super) section: u32,
    pub(super) col: u32,
    pub(super) value: f32,
}

const OUTLIER_WORDS: usize = size_of::<Outlier>() / size_of::<u32>();

pub(super) struct Rounding {
    cols: usize,
    section: usize,
    /// Columns that share a step.
    pub(super) block: usize,
    /// Columns that are summed together, for the bias of their weights.
    group: usize,
}

/// One block of a staged tile.
pub(super) struct Block<'a, const R: usize> {
    pub(super) runs: &'a [[[u32; 4]; R]],
    pub(super) steps: &'a [f32; R],
    pub(super) sums: &'a [[f32; R]],
}

impl<'a, const R: usize> Block<'a, R> {
    /// Splits the first of some blocks off. Each has this many runs and groups.
    #[inline(always)]
    pub(super) fn take(blocks: &mut &'a [u32], runs: usize, groups: usize) -> Self {
        let (bytes, rest) = blocks.split_at(runs * R * 4);
        let (factors, rest) = rest.split_at((1 + groups) * R);
        *blocks = rest;
        let factors = bytemuck::cast_slice(factors).as_chunks().0;
        Self { runs: bytes.as_chunks().0.as_chunks().0, steps: &factors[0], sums: &factors[1..] }
    }
}

impl Rounding {
    /// The block for weights with two levels of scales. Whole numbers scale their groups' sums, so it can span several.
    pub(super) const LONG_BLOCK: usize = 128;

    pub(super) fn new(layout: &Layout) -> Self {
        let Layout { cols, section, group, .. } = *layout;
        let within_group = [64, 32].into_iter().find(|&block| group.is_multiple_of(block)).unwrap_or(RUN);
        let block = if section > group { Self::LONG_BLOCK } else { within_group };
        Self { cols, section, block, group: group.min(within_group) }
    }

    /// The words that one input's block takes.
    fn words_in_block(&self) -> usize {
        self.block / 4 + 1 + self.block / self.group
    }

    fn block_words(&self) -> usize {
        self.cols / self.block * self.words_in_block()
    }

    /// The most outliers that one input may have.
    fn max_outliers(&self) -> usize {
        self.cols / 64 + 2
    }

    /// The words that one input may need. They fill whole cache lines.
    pub(super) fn words(&self) -> usize {
        (self.block_words() + 1 + self.max_outliers() * OUTLIER_WORDS).next_multiple_of(16)
    }

    /// A tile's blocks, and its outliers.
    #[inline(always)]
    pub(super) fn split<'a>(&self, tile: &'a [u32], rows: usize) -> (&'a [u32], &'a [Outlier]) {
        let (blocks, rest) = tile.split_at(rows * self.block_words());
        (blocks, bytemuck::cast_slice(&rest[1..][..rest[0] as usize * OUTLIER_WORDS]))
    }

    pub(super) fn stage<S: Simd>(&self, s: S, inputs: &[&[f32]], tile: &mut [u32]) {
        match [self.block / RUN, self.group / RUN] {
            [8, 2] => vectorize!(s, self.stage_blocks::<S, 8, 2>(s, inputs, tile)),
            [8, _] => vectorize!(s, self.stage_blocks::<S, 8, 1>(s, inputs, tile)),
            [4, _] => vectorize!(s, self.stage_blocks::<S, 4, 4>(s, inputs, tile)),
            [2, _] => vectorize!(s, self.stage_blocks::<S, 2, 2>(s, inputs, tile)),
            _ => vectorize!(s, self.stage_blocks::<S, 1, 1>(s, inputs, tile)),
        }
    }

    /// Stages blocks of `N` runs, in groups of `G`.
    #[inline(always)]
    fn stage_blocks<S: Simd, const N: usize, const G: usize>(
        &self,
        s: S,
        inputs: &[&[f32]],
        tile: &mut [u32],
    ) {
        let rows = inputs.len();
        let mut count = 0;
        let mut limits = [0.0; TILE_ROWS];
        for (limit, x) in limits.iter_mut().zip(inputs) {
            *limit = self.limit(s, x.as_chunks().0);
        }
        let (blocks, outliers) = tile.split_at_mut(rows * self.block_words());
        for (block, staged) in blocks.chunks_exact_mut(rows * self.words_in_block()).enumerate() {
            let (bytes, factors) = staged.split_at_mut(rows * 4 * N);
            for (row, (x, &limit)) in inputs.iter().zip(&limits).enumerate() {
                let mut runs = [s.splat(0.0); N];
                // A bit for each column of the block that has an outlier.
                let mut found = 0;
                for (index, run) in x.as_chunks().0.as_chunks::<N>().0[block].iter().enumerate() {
                    found |= u128::from(s.beyond(s.load(run), limit)) << (index * RUN);
                    runs[index] = s.within(s.load(run), limit);
                }
                let (step, rounded) = round(s, runs);
                factors[row] = step.to_bits();
                for (group, rounded) in rounded.as_chunks::<G>().0.iter().enumerate() {
                    let mut sum = s.splat(0.0);
                    for (index, &run) in (group * G..).zip(rounded) {
                        bytes.as_chunks_mut::<4>().0[index * rows + row] =
                            bytemuck::cast(s.to_bytes(s.as_words(run)));
                        // Summing the rounded values keeps a weight's bias from magnifying their errors. It keeps a NaN, too.
                        sum = s.add(sum, s.sub(run, s.splat(ROUNDER)));
                    }
                    factors[(1 + group) * rows + row] = (step * s.sum(sum)).to_bits();
                }
                while found != 0 {
                    let col = block * N * RUN + found.trailing_zeros() as usize;
                    let (section, within) =
                        (col as u32 / self.section as u32, col as u32 % self.section as u32);
                    let outlier = Outlier { input: row as u32, section, col: within, value: x[col] };
                    outliers[1..].as_chunks_mut::<OUTLIER_WORDS>().0[count] = bytemuck::cast(outlier);
                    // This clears the lowest bit that is set.
                    found &= found - 1;
                    count += 1;
                }
            }
        }
        outliers[0] = count as u32;
    }

    /// The magnitude above which a value of this input is an outlier.
    #[inline(always)]
    fn limit<S: Simd>(&self, s: S, runs: &[[f32; RUN]]) -> f32 {
        let factor = OUTLIER / self.cols as f32;
        let mut limit = (factor * survey(s, runs, f32::INFINITY).1).max(f32::MIN_POSITIVE);
        let (mut outliers, mut rest) = survey(s, runs, limit);
        // A huge outlier lifts the mean, and so hides lesser ones until it is left out.
        while factor * rest < limit / 2.0 && rest > 0.0 && outliers < self.max_outliers() {
            limit = (factor * rest).max(limit / 16.0);
            (outliers, rest) = survey(s, runs, limit);
        }
        while outliers > self.max_outliers() {
            limit = (limit * 1.25).max(f32::MIN_POSITIVE);
            outliers = survey(s, runs, limit).0;
        }
        limit
    }
}

/// How many magnitudes are above `limit`, and the sum of the others.
#[inline(always)]
fn survey<S: Simd>(s: S, runs: &[[f32; RUN]], limit: f32) -> (usize, f32) {
    let (mut count, mut total) = (0, s.splat(0.0));
    for run in runs {
        count += s.beyond(s.load(run), limit).count_ones() as usize;
        total = s.add(total, s.abs(s.within(s.load(run), limit)));
    }
    (count, s.sum(total))
}

/// One block's step, and its values in steps. Those have [`ROUNDER`] added, so their low bytes are the int8.
#[inline(always)]
fn round<S: Simd, const N: usize>(s: S, mut runs: [S::Floats; N]) -> (f32, [S::Floats; N]) {
    // The floor keeps the step's inverse finite when a block is all zeros.
    let mut largest = s.splat(1e-30);
    for &run in &runs {
        largest = s.max(largest, s.abs(run));
    }
    let largest = s.greatest(largest);
    for run in &mut runs {
        *run = s.mul_add(*run, s.splat(INT8_MAX / largest), s.splat(ROUNDER));
    }
    (largest * (1.0 / INT8_MAX), runs)
}
