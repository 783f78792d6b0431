//! The [int8 method](super::int8) for weights with two levels of scales.
//!
//! A group's scale is a whole multiple of its super-block's, so the products of several groups add up as integers. With
//! `w = scale * m * code + bias * b` and `x = step * n`, a block adds
//! `scale * step * Σ m (Σ code·n) + bias * Σ b (Σx)` to the result.

use std::array::from_ref;

use anyhow::{Result, bail};
use celer_core::{Call, Format, Multiplier, Quantized};

use super::codes::{Scaling, Unpacker, fetch_ahead, multipliers};
use super::outliers::add_outliers;
use super::rounding::{Block, Rounding};
use super::{Method, RUN, driver};
use crate::matrix::{Layout, PANEL_ROWS};
use crate::simd::Simd;
use crate::{Kernel, Loader};

const BLOCK: usize = Rounding::LONG_BLOCK;
const CHUNK: usize = 2 * RUN;

/// The method is compiled for each of these. The last two stand for every codebook, once it has been expanded.
const FORMATS: [Format; 8] = [
    Format::Q2_K,
    Format::Q3_K,
    Format::Q4_K,
    Format::Q5_K,
    Format::Q6_K,
    Format::IQ4_XS,
    Format::IQ2_S,
    Format::IQ3_S,
];

const fn format_at(index: usize) -> Quantized {
    let Format::Quantized(format) = FORMATS[index] else { unreachable!() };
    format
}

pub(super) fn build<S: Simd>(s: S, loader: &mut Loader, call: &Call, q: Quantized) -> Result<Kernel> {
    let shape = |q: Quantized| (Unpacker::kind(q.code), q.code.has_bias(), q.group, q.scale, q.multiplier);
    match (0..FORMATS.len()).find(|&index| shape(format_at(index)) == shape(q)) {
        Some(0) => driver::build(s, loader, call, |layout| SuperBlocks::<0>::new(layout, q)),
        Some(1) => driver::build(s, loader, call, |layout| SuperBlocks::<1>::new(layout, q)),
        Some(2) => driver::build(s, loader, call, |layout| SuperBlocks::<2>::new(layout, q)),
        Some(3) => driver::build(s, loader, call, |layout| SuperBlocks::<3>::new(layout, q)),
        Some(4) => driver::build(s, loader, call, |layout| SuperBlocks::<4>::new(layout, q)),
        Some(5) => driver::build(s, loader, call, |layout| SuperBlocks::<5>::new(layout, q)),
        Some(6) => driver::build(s, loader, call, |layout| SuperBlocks::<6>::new(layout, q)),
        Some(7) => driver::build(s, loader, call, |layout| SuperBlocks::<7>::new(layout, q)),
        _ => bail!("the CPU backend can't multiply {}", Format::Quantized(q)),
    }
}

/// The method for one of the [`FORMATS`].
struct SuperBlocks<const FORMAT: usize> {
    layout: Layout,
    unpacker: Unpacker,
    scaling: Scaling,
    rounding: Rounding,
}

impl<const FORMAT: usize> SuperBlocks<FORMAT> {
    const Q: Quantized = format_at(FORMAT);
    const GROUP: usize = Self::Q.group;
    const MULTIPLIER: Multiplier = Self::Q.multiplier.unwrap();
    const MULTIPLIERS_STARTS: [usize; 2] = Scaling::multipliers_starts(Self::Q);
    const HEADER_BYTES: usize =
        PANEL_ROWS * (1 + Self::Q.code.has_bias() as usize) * Self::Q.section_scale_bytes();
    const CHUNK_BYTES: usize = PANEL_ROWS * CHUNK * Self::Q.code.bits() / 8;
    const SECTION_BYTES: usize = Self::HEADER_BYTES + Quantized::SUPER_BLOCK / CHUNK * Self::CHUNK_BYTES;

    fn new(layout: Layout, q: Quantized) -> Self {
        Self {
            layout,
            unpacker: Unpacker::of(q.code),
            scaling: Scaling::new(q),
            rounding: Rounding::new(&layout),
        }
    }

    #[inline(always)]
    fn unpacker(&self) -> Unpacker {
        self.unpacker.with_kind(const { Unpacker::kind(Self::Q.code) })
    }

    #[inline(always)]
    fn scaling(&self) -> Scaling {
        self.scaling.with_format(Self::Q, Self::MULTIPLIERS_STARTS)
    }

    /// Adds one of the blocks of each panel's super-block.
    #[inline(always)]
    fn add_block<S: Simd, const P: usize, const R: usize>(
        &self,
        s: S,
        sections: [&[u8]; P],
        index: usize,
        block: Block<R>,
        totals: &mut [[S::Floats; P]; R],
    ) {
        let sums = self.dot_block(s, sections, index, block.runs);
        let groups = BLOCK / Self::GROUP;
        for (panel, section) in sections.into_iter().enumerate() {
            let [scale, bias] = self.scaling().of_section(s, section);
            let mut x_sums = [s.splat(0.0); R];
            for group in 0..groups {
                let stored = &section[Self::MULTIPLIERS_STARTS[1]..];
                let multiplier = s.convert(multipliers(s, Self::MULTIPLIER, stored, index * groups + group));
                for (x_sum, &group_sum) in x_sums.iter_mut().zip(&block.sums[group]) {
                    *x_sum = s.mul_add(multiplier, s.splat(group_sum), *x_sum);
                }
            }
            for (row, totals) in totals.iter_mut().enumerate() {
                let with_biases = s.mul_add(bias, x_sums[row], totals[panel]);
                let scale = s.mul(scale, s.splat(block.steps[row]));
                totals[panel] = s.mul_add(s.convert(sums[row][panel]), scale, with_biases);
            }
        }
    }

    /// The exact sums of that block, with each group's multiplier.
    #[inline(always)]
    fn dot_block<S: Simd, const P: usize, const R: usize>(
        &self,
        s: S,
        sections: [&[u8]; P],
        index: usize,
        runs: &[[[u32; 4]; R]],
    ) -> [[S::Words; P]; R] {
        let mut sums = [[s.splat_word(0); P]; R];
        for in_block in 0..BLOCK / CHUNK {
            let (chunk, x) = (index * (BLOCK / CHUNK) + in_block, &runs.as_chunks::<2>().0[in_block]);
            let mut chunks = sections;
            for bytes in &mut chunks {
                *bytes = &bytes[Self::HEADER_BYTES + chunk * Self::CHUNK_BYTES..][..Self::CHUNK_BYTES];
                fetch_ahead(bytes);
            }
            if Self::GROUP == CHUNK {
                self.dot_group::<S, P, R, 2, 0>(s, &mut sums, sections, chunks, chunk, x);
            } else {
                self.dot_group::<S, P, R, 1, 0>(s, &mut sums, sections, chunks, 2 * chunk, from_ref(&x[0]));
                self.dot_group::<S, P, R, 1, 4>(
                    s,
                    &mut sums,
                    sections,
                    chunks,
                    2 * chunk + 1,
                    from_ref(&x[1]),
                );
            }
        }
        sums
    }

    /// Adds a group of `N` runs, which starts at the chunks' quad `FIRST`.
    #[inline(always)]
    fn dot_group<S: Simd, const P: usize, const R: usize, const N: usize, const FIRST: usize>(
        &self,
        s: S,
        sums: &mut [[S::Words; P]; R],
        sections: [&[u8]; P],
        chunks: [&[u8]; P],
        group: usize,
        x: &[[[u32; 4]; R]; N],
    ) {
        let unpacker = self.unpacker();
        let (mut of_panels, mut codes) = ([s.splat_word(0); P], [[[s.splat_word(0); 4]; P]; N]);
        for panel in 0..P {
            of_panels[panel] =
                multipliers(s, Self::MULTIPLIER, &sections[panel][Self::MULTIPLIERS_STARTS[0]..], group);
            for (run, codes) in codes.iter_mut().enumerate() {
                codes[panel] = unpacker.run(s, chunks[panel], FIRST + 4 * run);
            }
        }
        s.dot_group(sums, of_panels, &codes, unpacker.top, x);
    }
}

impl<S: Simd, const FORMAT: usize> Method<S> for SuperBlocks<FORMAT> {
    const HEIGHT: usize = S::GROUP_ROWS;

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
        let (mut blocks, outliers) = self.rounding.split(tile, R);
        for start in (0..self.layout.panel_bytes).step_by(Self::SECTION_BYTES) {
            let mut sections = panels;
            for section in &mut sections {
                *section = &section[start..][..Self::SECTION_BYTES];
                fetch_ahead(&section[..Self::HEADER_BYTES]);
            }
            for index in 0..Quantized::SUPER_BLOCK / BLOCK {
                let block = Block::take(&mut blocks, BLOCK / RUN, BLOCK / Self::GROUP);
                self.add_block(s, sections, index, block, totals);
            }
        }
        add_outliers(s, &self.layout, self.unpacker(), &self.scaling(), panels, outliers, totals);
    }
}
