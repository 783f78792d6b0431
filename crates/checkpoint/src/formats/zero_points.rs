//! The zero points of an integer matrix, in each way that they are stored.

use anyhow::Result;
use safetensors::Dtype;

use super::gptq::Encoding;
use super::integer::{AWQ_ORDER, WORDS};
use crate::files::Tensor;

#[derive(Clone, Copy)]
pub(super) enum Packing {
    /// `[groups, rows / 8]`, in [`AWQ_ORDER`].
    Awq,
    /// A bit stream for each group.
    Gptq(Encoding),
    /// Each column is one group's bit stream.
    Compressed,
    /// `[rows, groups]` signed bytes that count from the middle code, as compressed-tensors first wrote them.
    Signed,
}

/// The sizes that place a zero point.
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
        let words = (rows * bits).div_ceil(32);
        let (types, shape) = match packing {
            Packing::Awq | Packing::Gptq(_) => (&WORDS[..], [groups, words]),
            Packing::Compressed => (&WORDS[..], [words, groups]),
            Packing::Signed => (&[Dtype::I8][..], [rows, groups]),
        };
        tensor.expect_type(types)?;
        tensor.expect_shape(&shape)?;
        Ok(Self { tensor, packing, grid })
    }

    /// Whether each is the middle code.
    pub(super) fn are_centred(&self) -> bool {
        let zero_at = self.reader();
        let Grid { rows, groups, .. } = self.grid;
        (0..groups).all(|group| (0..rows).all(|row| zero_at(row, group) == self.grid.middle()))
    }

    /// Gives the zero point of a row and a group.
    pub(super) fn reader(&self) -> impl Fn(usize, usize) -> i16 {
        let (bytes, Grid { rows, groups, bits }) = (self.tensor.bytes(), self.grid);
        let word = move |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        move |row, group| match self.packing {
            Packing::Awq => field(word, bits, group * rows + row / 8 * 8 + AWQ_ORDER[row % 8]),
            Packing::Gptq(encoding) => {
                let restored = |index| word(index).wrapping_add(encoding.word_addend(bits, index));
                (field(restored, bits, group * rows + row) + i16::from(encoding.field_addend())) % (1 << bits)
            }
            Packing::Compressed => field(|index| word(index * groups + group), bits, row),
            Packing::Signed => i16::from(bytes[row * groups + group].cast_signed()) + self.grid.middle(),
        }
    }
}

/// The field at `index` of a little-endian bit stream.
fn field(word: impl Fn(usize) -> u32, bits: usize, index: usize) -> i16 {
    let (first, shift) = (index * bits / 32, index * bits % 32);
    let spill = if shift + bits > 32 { word(first + 1) << (32 - shift) } else { 0 };
    ((word(first) >> shift | spill) & ((1 << bits) - 1)) as i16
}
