//! The zero points of an integer matrix, in each way that they are stored.

use anyhow::Result;
use safetensors::Dtype;

use super::gptq::Encoding;
use super::words::{AWQ_ROWS_PER_WORD, WORD_BITS, WORD_TYPES, awq_field, field};
use crate::files::Tensor;

#[derive(Clone, Copy)]
pub(super) enum Packing {
    /// `[groups, rows / 8]` words, in [AWQ's order](awq_field).
    Awq,
    /// `[groups, words]`, where each stored row is one group's bit stream.
    Gptq(Encoding),
    /// `[words, groups]`, where each stored column is one group's bit stream.
    Compressed,
    /// `[rows, groups]` signed bytes that count from the middle code, as compressed-tensors first wrote them.
    Signed,
}

/// The sizes that say where a zero point is.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub(super) rows: usize,
    pub(super) groups: usize,
    pub(super) bits: usize,
}

impl Grid {
    /// The zero point of symmetric codes.
    pub(super) fn middle(self) -> i16 {
        1 << (self.bits - 1)
    }
}

pub(super) struct ZeroPoints {
    tensor: Tensor,
    packing: Packing,
    grid: Grid,
}

impl ZeroPoints {
    pub(super) fn new(tensor: Tensor, packing: Packing, grid: Grid) -> Result<Self> {
        let Grid { rows, groups, bits } = grid;
        let words = (rows * bits).div_ceil(WORD_BITS);
        tensor.expect_type(if matches!(packing, Packing::Signed) { &[Dtype::I8] } else { &WORD_TYPES })?;
        tensor.expect_shape(&match packing {
            Packing::Awq | Packing::Gptq(_) => [groups, words],
            Packing::Compressed => [words, groups],
            Packing::Signed => [rows, groups],
        })?;
        Ok(Self { tensor, packing, grid })
    }

    /// Whether every zero point is the middle code.
    pub(super) fn are_centred(&self) -> bool {
        let zero_at = self.reader();
        let Grid { rows, groups, .. } = self.grid;
        (0..groups).all(|group| (0..rows).all(|row| zero_at(row, group) == self.grid.middle()))
    }

    /// A function that gives the zero point of a row and a group.
    pub(super) fn reader(&self) -> impl Fn(usize, usize) -> i16 {
        let bytes = self.tensor.bytes();
        let Grid { rows, groups, bits } = self.grid;
        let word_at = move |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        move |row, group| match self.packing {
            Packing::Awq => {
                let first_row_of_word = row - row % AWQ_ROWS_PER_WORD;
                field(word_at, bits, group * rows + first_row_of_word + awq_field(row))
            }
            Packing::Gptq(encoding) => {
                let restored_word_at = |index| word_at(index).wrapping_add(encoding.word_addend(bits, index));
                let stored = field(restored_word_at, bits, group * rows + row);
                (stored + i16::from(encoding.field_addend())) % (1 << bits)
            }
            Packing::Compressed => field(|index| word_at(index * groups + group), bits, row),
            Packing::Signed => i16::from(bytes[row * groups + group].cast_signed()) + self.grid.middle(),
        }
    }
}
