//! The [int8 method](super::int8) for weights with two levels of scales.
//!
//! A group's scale is a whole multiple of its super-block's, so the products of several groups add up as integers. With
//! `w = scale * m * code + bias * b` and `x = step * n`, a block adds
//! `scale * step * Σ m (Σ code·n) + bias * Σ b (Σx)` to the result.

use anyhow::{Result, bail};
use celer_core::{Call, Format, Multiplier, Quantized};

use super::codes::{LEVELS, Scaling, Unpacker, fetch_ahead, multipliers};
use super::outliers::add_outliers;
use super::rounding::{Block, Rounding};
use super::{Method, RUN, driver};
use crate::matrix::Layout;
use crate::simd::Simd;
use crate::{Kernel, Loader};

const BLOCK: usize = Rounding::LONG_BLOCK;
const CHUNK: usize = 2 * RUN;

pub(super) fn build<S: Simd>(s: S, loader: &mut Loader, call: &Call, q: Quantized) -> Result<Kernel> {
    let Some(multiplier) = q.multiplier else { bail!("{} has one level of scales", Format::Quantized(q)) };
    macro_rules! with_method {
        ($(($kind:expr, $group:literal)),*) => {$(
            if (Unpacker::kind(q.code), q.group) == ($kind, $group) {
                return driver::build(s, loader, call, |layout| SuperBlocks::<$kind, $group> {
                    layout,
                    unpacker: Unpacker::of(q.code),
                    scaling: Scaling::new(q),
                    multiplier,
                    rounding: Rounding::new(&layout),
                });
            }
        )*};
    }
    with_method!((2, 16), (3, 16), (4, 32), (5, 32), (6, 16), (LEVELS, 16), (LEVELS, 32));
    bail!("the CPU backend can't multiply {}", Format::Quantized(q))
}

/// The method for one [kind](Unpacker::kind) of code, in groups of `GROUP`.
struct SuperBlocks<const KIND: u8, const GROUP: usize> {
    layout: Layout,
    unpacker: Unpacker,
    scaling: Scaling,
    multiplier: Multiplier,
    rounding: Rounding,
}

impl<const KIND: u8, const GROUP: usize> SuperBlocks<KIND, GROUP> {
    /// Adds the block that starts at column `first_col` of each panel's super-block.
    #[inline(always)]
    fn add_block<S: Simd, const P: usize, const R: usize>(
        &self,
        s: S,
        sections: [&[u8]; P],
        first_col: usize,
        block: Block<R>,
        totals: &mut [[S::Floats; P]; R],
    ) {
        let sums = self.dot_block(s, sections, first_col, block.runs);
        let [_, bias_multipliers] = self.scaling.multipliers_starts();
        for (panel, section) in sections.into_iter().enumerate() {
            let [scale, bias] = self.scaling.of_section(s, section);
            let mut x_sums = [s.splat(0.0); R];
            for (group, group_sums) in (first_col / GROUP..).zip(block.sums) {
                let multiplier =
                    s.convert(multipliers(s, self.multiplier, &section[bias_multipliers..], group));
                for (x_sum, &group_sum) in x_sums.iter_mut().zip(group_sums) {
                    *x_sum = s.mul_add(multiplier, s.splat(group_sum), *x_sum);
                }
            }
            for (row, totals) in totals.iter_mut().enumerate() {
                let scale = s.mul(scale, s.splat(block.steps[row]));
                totals[panel] = s.mul_add(
                    s.convert(sums[row][panel]),
                    scale,
                    s.mul_add(bias, x_sums[row], totals[panel]),
                );
            }
        }
    }

    /// The exact sums of that block, with each group's multiplier.
    #[inline(always)]
    fn dot_block<S: Simd, const P: usize, const R: usize>(
        &self,
        s: S,
        sections: [&[u8]; P],
        first_col: usize,
        runs: &[[[u32; 4]; R]],
    ) -> [[S::Words; P]; R] {
        let unpacker = self.unpacker.with_kind::<KIND>();
        let mut sums = [[s.splat_word(0); P]; R];
        for (col, x) in (first_col..).step_by(CHUNK).zip(runs.as_chunks::<2>().0) {
            let mut chunks = sections;
            for chunk in &mut chunks {
                *chunk = &chunk[self.layout.header_bytes + unpacker.bytes(col)..][..unpacker.bytes(CHUNK)];
                fetch_ahead(chunk);
            }
            let group = col / GROUP;
            if GROUP == CHUNK {
                self.dot_group::<S, P, R, 2, 0>(s, &mut sums, sections, chunks, group, x);
            } else {
                self.dot_group::<S, P, R, 1, 0>(
                    s,
                    &mut sums,
                    sections,
                    chunks,
                    group,
                    std::array::from_ref(&x[0]),
                );
                self.dot_group::<S, P, R, 1, 4>(
                    s,
                    &mut sums,
                    sections,
                    chunks,
                    group + 1,
                    std::array::from_ref(&x[1]),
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
        let unpacker = self.unpacker.with_kind::<KIND>();
        let [scale_multipliers, _] = self.scaling.multipliers_starts();
        let mut of_panels = [s.splat_word(0); P];
        for (own, section) in of_panels.iter_mut().zip(sections) {
            *own = multipliers(s, self.multiplier, &section[scale_multipliers..], group);
        }
        s.dot_group(
            sums,
            of_panels,
            #[inline(always)]
            |panel, index| unpacker.quad(s, chunks[panel], FIRST + index),
            unpacker.top,
            x,
        );
    }
}

impl<S: Simd, const KIND: u8, const GROUP: usize> Method<S> for SuperBlocks<KIND, GROUP> {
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
        let layout = &self.layout;
        let (mut blocks, outliers) = self.rounding.split(tile, R);
        for start in (0..layout.panel_bytes).step_by(layout.section_bytes) {
            let mut sections = panels;
            for section in &mut sections {
                *section = &section[start..][..layout.section_bytes];
                fetch_ahead(&section[..layout.header_bytes]);
            }
            for first_col in (0..Quantized::SUPER_BLOCK).step_by(BLOCK) {
                self.add_block(
                    s,
                    sections,
                    first_col,
                    Block::take(&mut blocks, BLOCK / RUN, BLOCK / GROUP),
                    totals,
                );
            }
        }
        add_outliers(s, layout, self.unpacker.with_kind::<KIND>(), &self.scaling, panels, outliers, totals);
    }
}
