//! Integer dot products of a weight's codes with inputs that are [rounded to int8](super::rounding).
//!
//! With `w = scale * code + bias` and `x = step * n`, a block adds
//! `scale * step * Σ code·n + bias * Σx` to the result, and the first sum is exact.

use anyhow::{Result, bail};
use celer_core::{Call, Code, Format, Quantized, Query, Support, require};

use super::codes::{decode, fetch_ahead, headers, max_code, quad, quad_of_group};
use super::rounding::{OUTLIER_HEADER, Rounding};
use super::{Method, RUN, driver, format_of, may_round};
use crate::matrix::{Layout, PANEL_ROWS, chunk_cols};
use crate::simd::{Simd, with_simd};
use crate::{Kernel, Loader};

crate::provide!(celer_core::ops::MATMUL, "int8", with_simd!(build), 30, supports);

fn supports(query: &Query) -> Support {
    may_round(query)?;
    let whole_numbers = matches!(format_of(query)?, Format::Quantized(q) if q.code != Code::E4m3);
    require(whole_numbers, "needs integer codes or 4-bit floats")
}

fn build<S: Simd>(s: S, loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let weight = loader.module.weight(call.node.expect(celer_core::ops::MATMUL)?.weight)?;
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

struct Int8<const BITS: u8> {
    layout: Layout,
    q: Quantized,
    rounding: Rounding,
}

impl<const BITS: u8> Int8<BITS> {
    const CODE: Code = if BITS == E2M1 { Code::E2m1 } else { Code::Affine(BITS) };
    const CHUNK: usize = chunk_cols(Self::CODE);
    const CHUNK_BYTES: usize = Self::CHUNK * Self::CODE.bits() / 8 * PANEL_ROWS;

    fn new(layout: Layout, q: Quantized) -> Self {
        Self { layout, q, rounding: Rounding::new(layout.cols, q.group) }
    }

    /// Each panel's scale and bias, for the group at `start`.
    #[inline(always)]
    fn headers<S: Simd, const P: usize>(
        &self,
        s: S,
        mut panels: [&[u8]; P],
        start: usize,
    ) -> [[S::Floats; 2]; P] {
        for panel in &mut panels {
            *panel = &panel[start..];
        }
        headers(s, Quantized { code: Self::CODE, ..self.q }, panels)
    }

    #[inline(always)]
    fn add_blocks<S: Simd, const P: usize, const R: usize>(
        &self,
        s: S,
        panels: [&[u8]; P],
        mut blocks: &[u32],
        totals: &mut [[S::Floats; P]; R],
    ) {
        let (layout, runs) = (&self.layout, self.rounding.block / RUN);
        let block_bytes = self.rounding.block / Self::CHUNK * Self::CHUNK_BYTES;
        let (mut group, mut start) = (0, layout.header_bytes);
        while !blocks.is_empty() {
            let (x, factors);
            (x, factors, blocks) = Rounding::take_block::<R>(blocks, runs);
            let mut codes = panels;
            for codes in &mut codes {
                fetch_ahead(&codes[group..][..1]);
                *codes = &codes[start..][..block_bytes];
            }
            let sums = self.dot_block::<S, P, R>(s, codes, x);
            let headers = self.headers(s, panels, group);
            for ((totals, sums), factors) in totals.iter_mut().zip(&sums).zip(factors) {
                let (step, x_sum) =
                    (s.splat(f32::from_bits(factors[0])), s.splat(f32::from_bits(factors[1])));
                for ((total, &sum), &[scale, bias]) in totals.iter_mut().zip(sums).zip(&headers) {
                    *total = s.mul_add(s.convert(sum), s.mul(scale, step), s.mul_add(bias, x_sum, *total));
                }
            }
            start += block_bytes;
            if start == group + layout.group_bytes {
                (group, start) = (start, start + layout.header_bytes);
            }
        }
    }

    /// An input adds exactly zero for a column that only its neighbours need, so they never change its result.
    #[inline(always)]
    fn add_outliers<S: Simd, const P: usize, const R: usize>(
        &self,
        s: S,
        panels: [&[u8]; P],
        outliers: &[u32],
        totals: &mut [[S::Floats; P]; R],
    ) {
        let mut sums = *totals;
        for outlier in outliers.chunks_exact(OUTLIER_HEADER + R) {
            let (start, col) = (outlier[0] as usize * self.layout.group_bytes, outlier[1] as usize);
            let (headers, mut weights) = (self.headers(s, panels, start), [s.splat(0.0); P]);
            for panel in 0..P {
                let quad =
                    quad_of_group(s, Self::CODE, &panels[panel][start + self.layout.header_bytes..], col / 4);
                weights[panel] = decode(s, quad, col % 4, headers[panel]);
            }
            for (sums, &x) in sums.iter_mut().zip(&outlier[OUTLIER_HEADER..]) {
                for (sum, &weight) in sums.iter_mut().zip(&weights) {
                    *sum = s.mul_add(weight, s.splat(f32::from_bits(x)), *sum);
                }
            }
        }
        *totals = sums;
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
        s.dot(sums, &quads, const { max_code(Self::CODE) }, x);
    }
}

impl<S: Simd, const BITS: u8> Method<S> for Int8<BITS> {
    fn words(&self) -> usize {
        self.rounding.words()
    }

    #[inline(always)]
    fn stage(&self, s: S, inputs: &[&[f32]], tile: &mut [u32]) {
        self.rounding.stage(s, inputs, tile);
    }

    #[inline(always)]
    fn multiply<const P: usize, const R: usize>(
        &self,
        s: S,
        panels: [&[u8]; P],
        tile: &[u32],
        totals: &mut [[S::Floats; P]; R],
    ) {
        let (blocks, outliers) = self.rounding.split(tile, R);
        self.add_blocks(s, panels, blocks, totals);
        self.add_outliers(s, panels, outliers, totals);
    }
}
