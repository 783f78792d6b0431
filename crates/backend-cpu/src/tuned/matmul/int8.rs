//! Integer dot products of a weight's codes with inputs that are [rounded to int8](super::rounding).
//!
//! With `w = scale * code + bias` and `x = step * n`, a block adds
//! `scale * step * Σ code·n + bias * Σx` to the result, and the first sum is exact.

use anyhow::{Result, bail};
use celer_core::{Call, Code, Format, Quantized, Query, Support, require};

use super::codes::{E2M1, LEVELS, Scaling, Unpacker, fetch_ahead};
use super::outliers::add_outliers;
use super::rounding::{Block, Rounding};
use super::{Method, RUN, driver, format_of, may_round, super_blocks};
use crate::matrix::Layout;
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
    if q.multiplier.is_some() {
        return super_blocks::build(s, loader, call, q);
    }
    match Unpacker::kind(q.code) {
        2 => driver::build(s, loader, call, |layout| Int8::<2>::new(layout, q)),
        3 => driver::build(s, loader, call, |layout| Int8::<3>::new(layout, q)),
        4 => driver::build(s, loader, call, |layout| Int8::<4>::new(layout, q)),
        5 => driver::build(s, loader, call, |layout| Int8::<5>::new(layout, q)),
        6 => driver::build(s, loader, call, |layout| Int8::<6>::new(layout, q)),
        8 => driver::build(s, loader, call, |layout| Int8::<8>::new(layout, q)),
        E2M1 => driver::build(s, loader, call, |layout| Int8::<E2M1>::new(layout, q)),
        LEVELS => driver::build(s, loader, call, |layout| Int8::<LEVELS>::new(layout, q)),
        _ => bail!("the CPU backend can't multiply {weight:?}"),
    }
}

/// The method for one [kind](Unpacker::kind) of code.
struct Int8<const KIND: u8> {
    layout: Layout,
    unpacker: Unpacker,
    scaling: Scaling,
    rounding: Rounding,
}

impl<const KIND: u8> Int8<KIND> {
    const CHUNK: usize = if KIND == E2M1 { RUN } else { 2 * RUN };

    fn new(layout: Layout, q: Quantized) -> Self {
        Self {
            layout,
            unpacker: Unpacker::of(q.code),
            scaling: Scaling::new(q),
            rounding: Rounding::new(&layout),
        }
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
        let unpacker = self.unpacker.with_kind(KIND);
        let block_bytes = unpacker.bytes(self.rounding.block);
        let (mut section, mut start) = (0, layout.header_bytes);
        while !blocks.is_empty() {
            let block = Block::<R>::take(&mut blocks, runs, 1);
            let mut codes = panels;
            for codes in &mut codes {
                fetch_ahead(&codes[section..][..1]);
                *codes = &codes[start..][..block_bytes];
            }
            let sums = Self::dot_block::<S, P, R>(s, unpacker, codes, block.runs);
            let mut headers = [[s.splat(0.0); 2]; P];
            for (header, panel) in headers.iter_mut().zip(panels) {
                *header = self.scaling.of_section(s, &panel[section..]);
            }
            for (row, (totals, sums)) in totals.iter_mut().zip(&sums).enumerate() {
                let (step, x_sum) = (s.splat(block.steps[row]), s.splat(block.sums[0][row]));
                for ((total, &sum), &[scale, bias]) in totals.iter_mut().zip(sums).zip(&headers) {
                    *total = s.mul_add(s.convert(sum), s.mul(scale, step), s.mul_add(bias, x_sum, *total));
                }
            }
            start += block_bytes;
            if start == section + layout.section_bytes {
                (section, start) = (start, start + layout.header_bytes);
            }
        }
    }

    /// The exact sums of one block.
    #[inline(always)]
    fn dot_block<S: Simd, const P: usize, const R: usize>(
        s: S,
        unpacker: Unpacker,
        codes: [&[u8]; P],
        x: &[[[u32; 4]; R]],
    ) -> [[S::Words; P]; R] {
        let mut sums = [[s.splat_word(0); P]; R];
        for (chunk, x) in x.chunks_exact(Self::CHUNK / RUN).enumerate() {
            let mut chunks = codes;
            for bytes in &mut chunks {
                *bytes = &bytes[unpacker.bytes(chunk * Self::CHUNK)..][..unpacker.bytes(Self::CHUNK)];
                fetch_ahead(bytes);
            }
            // Spelt out, so that every shift and offset is a constant.
            Self::dot_run(s, unpacker, &mut sums, chunks, 0, &x[0]);
            if Self::CHUNK > RUN {
                Self::dot_run(s, unpacker, &mut sums, chunks, 1, &x[1]);
            }
        }
        s.settle(&mut sums);
        sums
    }

    #[inline(always)]
    fn dot_run<S: Simd, const P: usize, const R: usize>(
        s: S,
        unpacker: Unpacker,
        sums: &mut [[S::Words; P]; R],
        chunks: [&[u8]; P],
        run: usize,
        x: &[[u32; 4]; R],
    ) {
        let mut quads = [[s.splat_word(0); 4]; P];
        for (quads, chunk) in quads.iter_mut().zip(chunks) {
            *quads = unpacker.run(s, chunk, 4 * run);
        }
        s.dot(sums, &quads, unpacker.top, x);
    }
}

impl<S: Simd, const KIND: u8> Method<S> for Int8<KIND> {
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
        add_outliers(s, &self.layout, self.unpacker.with_kind(KIND), &self.scaling, panels, outliers, totals);
    }
}
