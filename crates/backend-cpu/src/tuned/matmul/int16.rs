//! Dot products of dense weights and inputs that are both rounded to int16, which AVX2 takes at twice the rate of f32.
//!
//! Each block of an input, and the longest block of each row of weights, is scaled to one [length](LENGTH). By the
//! Cauchy-Schwarz inequality, the dot product of two blocks then fits 32 bits. A typical value keeps 12 bits, where
//! bf16 has 8.
//!
//! ```text
//! panel:  | 16 scales | pair of columns 0 of rows 0..16 | pair 1 | ...
//! tile:   for each block: | [run][input] of 8 pairs |      and then: | [block][input] of the step |
//! ```

use anyhow::{Result, bail};
use celer_core::{Call, Format, Query, Slab, Support, require};

use super::{Method, RUN, driver, format_of, may_round};
use crate::matmul::LoadedMatmul;
use crate::matrix::{Layout, PANEL_ROWS, VECTOR_BYTES};
use crate::simd::avx2::Avx2;
use crate::simd::{Level, Math, Simd};
use crate::{Kernel, Loader};

crate::provide!(celer_core::ops::MATMUL, "int16", build, 20, supports);

/// Pairs of columns in a run.
const PAIRS: usize = RUN / 2;
/// An outlier coarsens the other values of its block, and no others.
const BLOCK_RUNS: usize = 16;
const BLOCK: usize = BLOCK_RUNS * RUN;
/// No element of a block can then be past the range of int16.
const LENGTH: f32 = i16::MAX as f32 - 1.0;
/// This keeps the inverse of a step finite when a block is all zeros.
const MIN_LENGTH: f32 = 1e-18;

fn supports(query: &Query) -> Support {
    celer_core::require_device(query.abilities.has("avx2"), "a device whose widest vectors are AVX2's")?;
    may_round(query)?;
    require(matches!(format_of(query)?, Format::Dense(_)), "needs dense weights")?;
    // A decoder is bound by memory, and its head may share its packed weights with the embeddings.
    let mut encoders = query.module.graphs.iter().filter(|graph| graph.needs_whole_texts());
    let is_in_encoder =
        encoders.any(|graph| graph.nodes.iter().any(|node| node.outputs == query.node.outputs));
    require(is_in_encoder, "it is for encoders and vision towers")
}

fn build(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let Level::Avx2(s) = loader.level else { bail!("the plan was made for a processor with AVX2") };
    let op = LoadedMatmul::load_with(loader, call, |loader, weight, count| {
        loader.matrix_packed_by(weight, count, Layout::of_scaled_pairs(weight.cols), pack_strip)
    })?;
    let runs = op.matrix.layout.cols.div_ceil(RUN);
    Ok(driver::around(s, op, Int16 { runs }))
}

/// Rounds up to a strip of rows into `out`, which holds zeros.
fn pack_strip(layout: &Layout, slab: &Slab, out: &mut [u8]) {
    let length = |block: &[f32]| block.iter().map(|weight| weight * weight).sum::<f32>().sqrt();
    for (row, weights) in slab.to_f32().chunks(layout.cols).enumerate() {
        let longest = weights.chunks(BLOCK).map(length).max_by(f32::total_cmp).unwrap_or(0.0);
        let scale = (longest + MIN_LENGTH) / LENGTH;
        let (lane, panel) = (row % PANEL_ROWS, &mut out[row / PANEL_ROWS * layout.panel_bytes..]);
        let (scales, codes) = panel.split_at_mut(layout.header_bytes);
        scales.as_chunks_mut().0[lane] = scale.to_le_bytes();
        let codes = codes.as_chunks_mut().0;
        for (col, weight) in weights.iter().enumerate() {
            codes[(col / 2 * PANEL_ROWS + lane) * 2 + col % 2] =
                ((weight / scale).round() as i16).to_le_bytes();
        }
    }
}

struct Int16 {
    runs: usize,
}

impl Method<Avx2> for Int16 {
    fn words(&self) -> usize {
        (self.runs * PAIRS + self.runs.div_ceil(BLOCK_RUNS)).next_multiple_of(PAIRS)
    }

    #[inline(always)]
    fn stage(&self, s: Avx2, inputs: &[&[f32]], tile: &mut [u32]) {
        let rows = inputs.len();
        let (pairs, steps) = tile.split_at_mut(rows * self.runs * PAIRS);
        let pairs = pairs.as_chunks_mut().0;
        for (row, x) in inputs.iter().enumerate() {
            for (block, x) in x.chunks(BLOCK).enumerate() {
                let mut squares = s.splat(0.0);
                for run in x.chunks(RUN) {
                    squares = s.mul_add(s.load_some(run), s.load_some(run), squares);
                }
                // A NaN in the block becomes its step, and so reaches the results.
                let step = (s.sum(squares).sqrt() + MIN_LENGTH) / LENGTH;
                steps[block * rows + row] = step.to_bits();
                for (run, x) in (block * BLOCK_RUNS..).zip(x.chunks(RUN)) {
                    pairs[run * rows + row] = s.to_int16_pairs(s.mul(s.load_some(x), s.splat(step.recip())));
                }
            }
        }
    }

    #[inline(always)]
    fn multiply<const P: usize, const R: usize>(
        &self,
        s: Avx2,
        panels: [&[u8]; P],
        tile: &[u32],
        totals: &mut [[<Avx2 as Simd>::Floats; P]; R],
    ) {
        let (pairs, steps) = tile.split_at(R * self.runs * PAIRS);
        let inputs: &[[[u32; PAIRS]; R]] = pairs.as_chunks().0.as_chunks().0;
        for (index, panel) in panels.into_iter().enumerate() {
            let (scales, weights) = panel.as_chunks::<VECTOR_BYTES>().0.split_at(1);
            let scales = s.as_floats(s.load_words(&scales[0]));
            let blocks = inputs.chunks(BLOCK_RUNS).zip(weights.chunks(BLOCK_RUNS * PAIRS));
            for ((inputs, weights), steps) in blocks.zip(steps.as_chunks::<R>().0) {
                let mut sums = [s.splat_word(0); R];
                for (x, weights) in inputs.iter().zip(weights.as_chunks::<PAIRS>().0) {
                    for (pair, weights) in weights.iter().enumerate() {
                        let weights = s.load_words(weights);
                        for (sum, x) in sums.iter_mut().zip(x) {
                            *sum = s.dot_int16_pairs(*sum, weights, s.splat_word(x[pair]));
                        }
                    }
                }
                for ((totals, sum), &step) in totals.iter_mut().zip(sums).zip(steps) {
                    let scales = s.mul(scales, s.splat(f32::from_bits(step)));
                    totals[index] = s.mul_add(s.convert(sum), scales, totals[index]);
                }
            }
        }
    }
}
