//! Weight matrices in the packed layout that the kernels read.

mod expansion;
mod layout;
mod pack;

use anyhow::{Result, ensure};
use celer_core::{Format, Slab, Weight};

pub(crate) use self::expansion::Expansion;
pub(crate) use self::layout::*;
use crate::memory::{Arena, Region};
use crate::thread_pool::ThreadPool;

/// Packs up to a strip of rows into bytes that are all zero.
pub(crate) type PackStrip = fn(&Layout, &Slab, &mut [u8]);

/// A stack of equal matrices, each padded with zero rows to whole strips.
pub(crate) struct PackedMatrix {
    memory: Region,
    pub(crate) layout: Layout,
    /// Rows in each matrix.
    pub(crate) rows: usize,
}

impl PackedMatrix {
    /// Packs `weight` as `count` matrices, reading a strip at a time.
    pub(crate) fn pack(weight: &Weight, count: usize, arena: &mut Arena, pool: &ThreadPool) -> Result<Self> {
        if let Format::Quantized(q) = weight.format {
            let known = matches!(q.code.bits(), 2..=6 | 8);
            let whole = q.group > 0
                && weight.cols.is_multiple_of(q.section())
                && (q.group * q.code.bits()).is_multiple_of(8);
            ensure!(known && whole, "the CPU backend can't hold {weight:?}");
        }
        Self::pack_by(weight, count, Layout::new(weight.format, weight.cols), pack::strip, arena, pool)
    }

    pub(crate) fn pack_by(
        weight: &Weight,
        count: usize,
        layout: Layout,
        pack_strip: PackStrip,
        arena: &mut Arena,
        pool: &ThreadPool,
    ) -> Result<Self> {
        let rows = weight.rows / count;
        let (strips, strip_bytes) = (rows.div_ceil(STRIP_ROWS), layout.strip_bytes());
        let mut memory = arena.take(count * strips * strip_bytes)?;
        pool.try_chunks(memory.bytes_mut(), strip_bytes, |index, strip| {
            let (base, first) = (index / strips * rows, index % strips * STRIP_ROWS);
            let slab = weight.read(base + first..base + rows.min(first + STRIP_ROWS))?;
            pack_strip(&layout, &slab, strip);
            Ok(())
        })?;
        Ok(Self { memory, layout, rows })
    }

    /// Strips in each matrix.
    pub(crate) fn strips(&self) -> usize {
        self.rows.div_ceil(STRIP_ROWS)
    }

    #[inline]
    pub(crate) fn strip(&self, matrix: usize, strip: usize) -> &[u8] {
        let bytes = self.layout.strip_bytes();
        &self.memory.bytes()[(matrix * self.strips() + strip) * bytes..][..bytes]
    }

    /// Decodes one row of one matrix.
    pub(crate) fn decode_row(&self, matrix: usize, row: usize, out: &mut [f32]) {
        let panel = row % STRIP_ROWS / PANEL_ROWS * self.layout.panel_bytes;
        pack::decode_row(&self.layout, &self.strip(matrix, row / STRIP_ROWS)[panel..], row % PANEL_ROWS, out);
    }
}

#[cfg(test)]
mod tests {
    use celer_core::{Code, DType, ScaleType};

    use super::*;

    #[test]
    fn packed_rows_decode_as_the_checkpoint_rows_do() {
        let mut formats = vec![Format::MXFP4, Format::MXFP8, Format::NVFP4];
        formats.push(Format::quantized(Code::E4m3, 24, ScaleType::Float(DType::F32)));
        formats.extend(Format::GGML.map(|(_, format)| format));
        for dtype in [DType::F32, DType::F16, DType::Bf16] {
            formats.push(Format::Dense(dtype));
            formats.extend(
                [2, 3, 4, 5, 6, 8]
                    .into_iter()
                    .flat_map(|bits| [24, 32, 128].map(|group| Format::affine(bits, group, dtype))),
            );
        }
        let (pool, mut arena, rows) = (ThreadPool::new(2).unwrap(), Arena::default(), 35);
        let mut seed = 1u32;
        for format in formats {
            let cols = if matches!(format, Format::Dense(_)) { 45 } else { 768 };
            let mut noise = |len| {
                let bytes = (0..2 * rows * len).map(|_| {
                    seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                    (seed >> 24) as u8
                });
                bytes.collect::<Vec<_>>()
            };
            let [codes, scales, biases] = format.row_parts(cols).map(&mut noise);
            let slab = Slab { format, cols, codes, scales, biases };
            let matrix =
                PackedMatrix::pack(&Weight::from_slab("w", slab.clone()), 2, &mut arena, &pool).unwrap();
            let mut found = vec![0.0; cols];
            for (row, expected) in slab.to_f32().chunks(cols).enumerate() {
                matrix.decode_row(row / rows, row % rows, &mut found);
                let same = |(a, b): (&f32, &f32)| a == b || a.is_nan() && b.is_nan();
                assert!(found.iter().zip(expected).all(same), "{format}, row {row}");
            }
        }
    }
}
