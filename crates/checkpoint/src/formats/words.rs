//! The 32-bit words into which integer formats pack their codes and zero points.

use safetensors::Dtype;

pub(super) const WORD_BITS: usize = 32;
pub(super) const WORD_BYTES: usize = 4;
pub(super) const WORD_TYPES: [Dtype; 2] = [Dtype::I32, Dtype::U32];

pub(super) const AWQ_BITS: usize = 4;
pub(super) const AWQ_ROWS_PER_WORD: usize = WORD_BITS / AWQ_BITS;

/// The field of its word in which AWQ puts a row. Each word holds eight neighbouring rows, the even ones
/// first:
///
/// ```text
/// field (low bits first)   0  1  2  3  4  5  6  7
/// row % 8                  0  2  4  6  1  3  5  7
/// ```
pub(super) fn awq_field(row: usize) -> usize {
    const FIELD_OF_ROW: [usize; AWQ_ROWS_PER_WORD] = [0, 4, 1, 5, 2, 6, 3, 7];
    FIELD_OF_ROW[row % AWQ_ROWS_PER_WORD]
}

/// The field at `index` of a little-endian stream of `bits`-wide fields. A field may straddle two words.
pub(super) fn field(word_at: impl Fn(usize) -> u32, bits: usize, index: usize) -> i16 {
    let word = index * bits / WORD_BITS;
    let shift = index * bits % WORD_BITS;
    let mut value = word_at(word) >> shift;
    if shift + bits > WORD_BITS {
        value |= word_at(word + 1) << (WORD_BITS - shift);
    }
    let mask = (1 << bits) - 1;
    (value & mask) as i16
}
