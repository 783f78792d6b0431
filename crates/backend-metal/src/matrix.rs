//! Weights in the banded layout of matrix.wgsl.

use std::ops::Range;

use anyhow::{Result, ensure};
use celer_core::{Code, DType, Format, ScaleType, Slab, Support, Weight};

use crate::blueprint::{Blueprint, Sliced};
use crate::kernel::Kernel;

/// Rows in a band.
pub(crate) const BAND: usize = 16;
/// Rows are padded with zeros to a multiple of this many columns.
const COLUMN_RUN: usize = 64;
/// Bands go to the device about this many bytes at a time.
const PIECE_BYTES: usize = 8 << 20;

/// A weight in device memory: one matrix or a stack, in which each starts a new band.
#[derive(Clone)]
pub(crate) struct Matrix {
    pub(crate) weight: Weight,
    pub(crate) count: usize,
    /// Its units are bands.
    pub(crate) memory: Sliced,
}

/// The words of a padded row's codes, scales and biases.
fn row_words(weight: &Weight) -> [usize; 3] {
    let cols = weight.cols.next_multiple_of(COLUMN_RUN);
    let [codes, ..] = weight.format.row_parts(cols);
    let group = if let Format::Quantized(q) = weight.format { q.group } else { 1 };
    let [_, scales, biases] = weight.format.row_parts(cols.next_multiple_of(group));
    [codes, scales, biases].map(|bytes| bytes.div_ceil(4))
}

impl Matrix {
    pub(crate) fn supports(weight: &Weight) -> Support {
        let fits = match weight.format {
            Format::Dense(dtype) => dtype != DType::U32,
            Format::Quantized(q) => q.group.is_multiple_of(16) && matches!(q.code.bits(), 2..=6 | 8),
        };
        ensure!(fits, "no kernel reads {}", weight.format);
        Ok(())
    }

    pub(crate) fn new(blueprint: &mut Blueprint, weight: Weight, count: usize) -> Result<Self> {
        let band_bytes = 4 * BAND * row_words(&weight).iter().sum::<usize>();
        let memory = blueprint.sliced(count * (weight.rows / count).div_ceil(BAND), band_bytes)?;
        Ok(Self { weight, count, memory })
    }

    /// Of each matrix.
    pub(crate) fn rows(&self) -> usize {
        self.weight.rows / self.count
    }

    /// Of each matrix.
    pub(crate) fn bands(&self) -> usize {
        self.rows().div_ceil(BAND)
    }

    pub(crate) fn padded_cols(&self) -> usize {
        self.weight.cols.next_multiple_of(COLUMN_RUN)
    }

    /// Gives a kernel what matrix.wgsl needs.
    pub(crate) fn bind(&self, kernel: Kernel) -> Kernel {
        let float = |dtype: DType| dtype.to_string().to_uppercase();
        let (code, bits, group, scale) = match self.weight.format {
            Format::Dense(dtype) => (float(dtype), 8 * dtype.bytes(), 1, ScaleType::Float(DType::F32)),
            Format::Quantized(q) => {
                let code = match q.code {
                    Code::Affine(_) => "AFFINE",
                    Code::E2m1 => "E2M1",
                    Code::E4m3 => "E4M3",
                };
                (code.into(), q.code.bits(), q.group, q.scale)
            }
        };
        let scale_name = match scale {
            ScaleType::Float(dtype) => float(dtype),
            ScaleType::E8m0 => "E8M0".into(),
            ScaleType::E4m3 => "E4M3".into(),
        };
        let [codes, scales, _] = row_words(&self.weight);
        kernel
            .define("CODE", code)
            .constant("BITS", bits)
            .constant("OCTET_WORDS", bits.div_ceil(4))
            .constant("GROUP", group)
            .define("SCALE", scale_name)
            .constant("SCALE_BITS", 8 * scale.bytes())
            .int("scales", codes)
            .int("biases", codes + scales)
            .sliced("weights", &self.memory, (DType::U32, 4), false)
    }

    /// Runs of bands that each lie within one slice.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let cut = |all: Range<usize>, size: usize| {
            all.clone().step_by(size).map(move |at| at..all.end.min(at + size))
        };
        let piece = PIECE_BYTES.div_ceil(self.memory.unit_bytes);
        cut(0..self.count * self.bands(), self.memory.slice_units).flat_map(move |slice| cut(slice, piece))
    }

    /// Reads a run of bands, and lays them out.
    pub(crate) fn pack(&self, bands: Range<usize>) -> Result<Vec<[[u8; 4]; BAND]>> {
        let first_row = |band: usize| band / self.bands() * self.rows() + band % self.bands() * BAND;
        let start = first_row(bands.start);
        let slab = self.weight.read(start..first_row(bands.end))?;
        let parts = row_words(&self.weight);
        let words = parts.iter().sum();
        let mut packed = vec![[[0; 4]; BAND]; bands.len() * words];
        for (band, out) in bands.zip(packed.chunks_mut(words)) {
            for (lane, row) in (first_row(band)..first_row(band + 1)).enumerate() {
                spread(&slab, row - start, parts, lane, out);
            }
        }
        Ok(packed)
    }
}

/// Puts one row's words in its lane of a band.
fn spread(slab: &Slab, row: usize, parts: [usize; 3], lane: usize, band: &mut [[[u8; 4]; BAND]]) {
    let mut start = 0;
    for (bytes, words) in slab.row(row).into_iter().zip(parts) {
        let (whole, rest) = bytes.as_chunks();
        for (out, word) in band[start..].iter_mut().zip(whole) {
            out[lane] = *word;
        }
        if !rest.is_empty() {
            band[start + whole.len()][lane][..rest.len()].copy_from_slice(rest);
        }
        start += words;
    }
}
