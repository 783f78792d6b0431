//! Integer dot products of a weight's codes with inputs that are rounded to int8.
//!
//! Each *block* of an input has a step of its own. With `w = scale * code + bias` and `x = step * n`, a block
//! adds `scale * step * Σ code·n + bias * Σx` to the result, and the first sum is exact.

use anyhow::{Result, bail};
use celer_core::{Call, Code, Format, Quantized, Query, Support, require};

use super::codes::{fetch_ahead, header, quad, top};
use super::{Method, RUN, driver, format_of, may_round, provide_projections};
use crate::matrix::{Layout, PANEL_ROWS, chunk_cols};
use crate::projection;
use crate::simd::{LANES, Math, ROUNDER, Simd, with_simd};
use crate::{Kernel, Loader};

provide_projections!("int8", with_simd!(build), 30, supports);

fn supports(query: &Query) -> Support {
    may_round(query)?;
    let whole_numbers = matches!(format_of(query)?, Format::Quantized(q) if q.code != Code::E4m3);
    require(whole_numbers, "needs integer codes or 4-bit floats")
}

fn build<S: Simd>(s: S, loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let weight = loader.graph.weight(projection::describe(&call.node, loader.graph)?.0.linear.weight)?;
    let Format::Quantized(q) = weight.format else { bail!("{weight:?} has no codes") };
    match q.code {
        Code::Affine(2) => driver::build(s, loader, call, |layout| Int8::<2>::new(layout, q)),
        Code::Affine(3) => driver::build(s, loader, call, |layout| Int8::<3>::new(layout, q)),
        Code::Affine(4) => driver::build(s, loader, call, |layout| Int8::<4>::new(layout, q)),
        Code::Affine(5) => driver::build(s, loader, call, |layout| Int8::<5>::new(layout, q)),
        Code::Affine(6) => driver::build(s, loader, call, |layout| Int8::<6>::new(layout, q)),
        Code::Affine(8) => driver::build(s, loader, call, |layout| Int8::<8>::new(layout, q)),
        Code::E2m1 => driver::build(s, loader, call, |layout| Int8::<E2M1>::new(layout, q)),
        _ => bail!("the CPU backend can't multiply {weight:?}"),
    }
}

/// Stands for [`Code::E2m1`] where an affine code has its width.
const E2M1: u8 = 0;

/// A staged tile holds, for each block, `[run][input]` of 16 bytes and then `[input]` of step and sum.
struct Int8<const BITS: u8> {
    layout: Layout,
    q: Quantized,
    /// Columns that share a step.
    block: usize,
}

impl<const BITS: u8> Int8<BITS> {
    const CODE: Code = if BITS == E2M1 { Code::E2m1 } else { Code::Affine(BITS) };
    const CHUNK: usize = chunk_cols(Self::CODE);
    const CHUNK_BYTES: usize = Self::CHUNK * Self::CODE.bits() / 8 * PANEL_ROWS;

    fn new(layout: Layout, q: Quantized) -> Self {
        let block = [64, 32].into_iter().find(|&block| q.group.is_multiple_of(block)).unwrap_or(Self::CHUNK);
        Self { layout, q, block }
    }

    /// The exact sums of one block.
    #[inline(always)]
    fn dot_block<S: Simd, const P: usize, const R: usize>(
        &self,
        s: S,
        codes: [&[u8]; P],
        x: &[[[u32; 4]; R]],
    ) -> [[S::Words; P]; R] {
        let mut sums = [[s.splat_word(0); P]; R];
        for (chunk, x) in x.chunks_exact(Self::CHUNK / RUN).enumerate() {
            let mut chunks = codes;
            for bytes in &mut chunks {
                *bytes = &bytes[chunk * Self::CHUNK_BYTES..][..Self::CHUNK_BYTES];
                fetch_ahead(bytes);
            }
            // Spelt out, so that every shift and offset is a constant.
            Self::dot_run(s, &mut sums, chunks, 0, &x[0]);
            if Self::CHUNK > RUN {
                Self::dot_run(s, &mut sums, chunks, 1, &x[1]);
            }
        }
        s.settle(&mut sums);
        sums
    }

    #[inline(always)]
    fn dot_run<S: Simd, const P: usize, const R: usize>(
        s: S,
        sums: &mut [[S::Words; P]; R],
        chunks: [&[u8]; P],
        run: usize,
        x: &[[u32; 4]; R],
    ) {
        let mut quads = [[s.splat_word(0); 4]; P];
        for (quads, chunk) in quads.iter_mut().zip(chunks) {
            for (index, bytes) in quads.iter_mut().enumerate() {
                *bytes = quad(s, Self::CODE, chunk, 4 * run + index);
            }
        }
        s.dot(sums, &quads, top(Self::CODE), x);
    }
}

impl<S: Simd, const BITS: u8> Method<S> for Int8<BITS> {
    fn words(&self) -> usize {
        self.layout.cols / self.block * (self.block / 4 + 2)
    }

    #[inline(always)]
    fn stage(&self, s: S, x: &[f32], row: usize, rows: usize, tile: &mut [u32]) {
        for (x, staged) in x.chunks_exact(self.block).zip(tile.chunks_exact_mut(rows * (self.block / 4 + 2)))
        {
            let (runs, (bytes, factors)) =
                (x.as_chunks::<LANES>().0, staged.split_at_mut(rows * self.block / 4));
            // The floor keeps the step's inverse finite when a block is all zeros.
            let mut largest = s.splat(1e-30);
            for run in runs {
                largest = s.max(largest, s.abs(s.load(run)));
            }
            let largest = s.greatest(largest);
            let (step, inverse, mut sum) = (largest * (1.0 / 127.0), s.splat(127.0 / largest), s.splat(0.0));
            for (index, run) in runs.iter().enumerate() {
                let rounded = s.mul_add(s.load(run), inverse, s.splat(ROUNDER));
                bytes.as_chunks_mut::<4>().0[index * rows + row] =
                    bytemuck::cast(s.to_bytes(s.as_words(rounded)));
                // Summing the rounded values keeps the bias from magnifying their errors. It keeps a NaN, too.
                sum = s.add(sum, s.sub(rounded, s.splat(ROUNDER)));
            }
            factors.as_chunks_mut().0[row] = [step.to_bits(), (step * s.sum(sum)).to_bits()];
        }
    }

    #[inline(always)]
    fn multiply<const P: usize, const R: usize>(
        &self,
        s: S,
        panels: [&[u8]; P],
        mut tile: &[u32],
    ) -> [[S::Floats; P]; R] {
        let (layout, q) = (&self.layout, Quantized { code: Self::CODE, ..self.q });
        let block_bytes = self.block / Self::CHUNK * Self::CHUNK_BYTES;
        let mut totals = [[s.splat(0.0); P]; R];
        let (mut group, mut block) = (0, layout.header_bytes);
        while !tile.is_empty() {
            let (x, factors);
            (x, tile) = tile.split_at(R * self.block / 4);
            (factors, tile) = tile.split_at(R * 2);
            let mut codes = panels;
            for codes in &mut codes {
                *codes = &codes[block..][..block_bytes];
            }
            let sums = self.dot_block::<S, P, R>(s, codes, x.as_chunks().0.as_chunks().0);
            for (panel, bytes) in panels.iter().enumerate() {
                fetch_ahead(&bytes[group..][..1]);
                let [scale, bias] = header(s, q, &bytes[group..]);
                for row in 0..R {
                    let (step, sum) = (
                        s.splat(f32::from_bits(factors[2 * row])),
                        s.splat(f32::from_bits(factors[2 * row + 1])),
                    );
                    let total = s.mul_add(bias, sum, totals[row][panel]);
                    totals[row][panel] = s.mul_add(s.convert(sums[row][panel]), s.mul(scale, step), total);
                }
            }
            block += block_bytes;
            if block == group + layout.group_bytes {
                (group, block) = (block, block + layout.header_bytes);
            }
        }
        totals
    }
}
