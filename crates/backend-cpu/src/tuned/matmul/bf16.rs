//! Dot products of bf16 weights with inputs that are rounded to bf16, at twice the rate of f32.

use std::arch::x86_64::__m512;

use anyhow::{Context, Result};
use celer_core::{Call, DType, Format, Query, Support, require};

use super::codes::fetch_ahead;
use super::{Method, RUN, driver, format_of, may_round};
use crate::matrix::VECTOR_BYTES;
use crate::simd::avx512::{Avx512, Avx512Bf16};
use crate::simd::{Level, Math, Simd};
use crate::{Kernel, Loader};

crate::provide!(celer_core::ops::MATMUL, "bf16", build, 20, supports);

/// Pairs of columns in a run.
const PAIRS: usize = RUN / 2;
/// Runs that are summed from zero before they join the total. Short sums round less, and overlap in time.
const BLOCK_RUNS: usize = 4;

fn supports(query: &Query) -> Support {
    celer_core::require_device(query.abilities.has("bf16"), "a device with AVX-512 BF16")?;
    may_round(query)?;
    require(format_of(query)? == Format::Dense(DType::Bf16), "needs bf16 weights")
}

fn build(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let dots = if let Level::Avx512(s) = loader.level { s.with_bf16() } else { None };
    let dots = dots.context("the plan was made for a processor with AVX-512 BF16")?;
    driver::build(dots.0, loader, call, |layout| Bf16 { dots, cols: layout.cols })
}

/// A staged tile holds `[run][input]` of 8 pairs.
struct Bf16 {
    dots: Avx512Bf16,
    cols: usize,
}

impl Method<Avx512> for Bf16 {
    fn words(&self) -> usize {
        self.cols.div_ceil(RUN) * PAIRS
    }

    #[inline]
    fn run(&self, _: Avx512, kernel: impl FnOnce()) {
        self.dots.run(kernel);
    }

    #[inline(always)]
    fn stage(&self, s: Avx512, inputs: &[&[f32]], tile: &mut [u32]) {
        for (row, x) in inputs.iter().enumerate() {
            for (x, staged) in x.chunks(RUN).zip(tile.as_chunks_mut().0.chunks_exact_mut(inputs.len())) {
                staged[row] = self.dots.to_pairs(s.load_some(x));
            }
        }
    }

    #[inline(always)]
    fn multiply<const P: usize, const R: usize>(
        &self,
        s: Avx512,
        panels: [&[u8]; P],
        tile: &[u32],
        totals: &mut [[__m512; P]; R],
    ) {
        let runs: &[[[u32; PAIRS]; R]] = tile.as_chunks().0.as_chunks().0;
        let panels = panels.map(|panel| panel.as_chunks::<VECTOR_BYTES>().0.as_chunks::<PAIRS>().0);

        for (block, runs) in runs.chunks(BLOCK_RUNS).enumerate() {
            let mut sums = [[s.splat(0.0); P]; R];
            for (run, x) in (block * BLOCK_RUNS..).zip(runs) {
                for pair in 0..PAIRS {
                    let mut weights = [s.splat_word(0); P];
                    for (weights, panel) in weights.iter_mut().zip(panels) {
                        fetch_ahead(&panel[run][pair]);
                        *weights = s.load_words(&panel[run][pair]);
                    }
                    for (sums, x) in sums.iter_mut().zip(x) {
                        for (sum, weights) in sums.iter_mut().zip(weights) {
                            *sum = self.dots.dot_pairs(*sum, weights, s.splat_word(x[pair]));
                        }
                    }
                }
            }
            for (total, &sum) in totals.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
                *total = s.add(*total, sum);
            }
        }
    }
}
