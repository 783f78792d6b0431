//! Where each part of a matrix lies once it is packed.
//!
//! A *panel* is 16 rows, one for each lane of a vector, and a *strip* is two panels. A panel is a single
//! stream: for each [section](Quantized::section), a header and then the codes in [chunks](chunk_cols) of columns.
//! Within a chunk the rows take turns, a *cell* of a few bytes each.
//!
//! Integer codes and 4-bit floats come in *quads*: four columns, one in each byte of a 32-bit cell, as
//! dot-product instructions want them. Quads of narrow codes share a cell, and a width that is no power of
//! two is split into two [planes](planes), so a shift and a mask always suffice to get a quad out.
//!
//! ```text
//! strip:  | panel of rows 0..16                      | panel of rows 16..32 |
//! panel:  | section 0 | section 1 | ...              |
//! section:| 16 scales | 16 biases | the scales' multipliers | the biases' multipliers | chunk | chunk | ... |
//! chunk:  | cell 0 of rows 0..16 | cell 1 of rows 0..16 | ... |      one vector for each cell
//!
//! A cell of 4-bit codes, which holds two quads. The numbers are columns.
//!         |  byte 0 |  byte 1 |  byte 2 |  byte 3 |
//!         | hi   lo | hi   lo | hi   lo | hi   lo |
//!         |  4    0 |  5    1 |  6    2 |  7    3 |
//! ```
//!
//! The rows' multipliers take turns a byte at a time. A codebook's codes stay as the checkpoint has them, one row after
//! another, and a strip of them is [expanded](super::Expansion) before it is multiplied.

use celer_core::{Code, DType, Format, Quantized};

pub(crate) const PANEL_ROWS: usize = 16;
pub(crate) const STRIP_ROWS: usize = 2 * PANEL_ROWS;
/// A dense row is padded to a multiple of this many columns.
pub(crate) const DENSE_CHUNK_COLS: usize = 16;
/// Bytes in one 32-bit cell of every row of a panel.
pub(crate) const VECTOR_BYTES: usize = 4 * PANEL_ROWS;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) format: Format,
    pub(crate) cols: usize,
    /// Columns that share a header. A dense row is one section.
    pub(crate) section: usize,
    /// Columns that share a scale, or a multiplier of the section's.
    pub(crate) group: usize,
    pub(crate) header_bytes: usize,
    pub(crate) section_bytes: usize,
    pub(crate) panel_bytes: usize,
}

impl Layout {
    pub(crate) fn new(format: Format, cols: usize) -> Self {
        let (section, group, chunk) = match format {
            Format::Dense(_) => (cols, cols, DENSE_CHUNK_COLS),
            Format::Quantized(q) => (q.section(), q.group, chunk_cols(q.code)),
        };
        let [_, scale_bytes, bias_bytes] = format.row_parts(section);
        let [code_bytes, ..] = format.row_parts(section.next_multiple_of(chunk));
        let header_bytes = (scale_bytes + bias_bytes) * PANEL_ROWS;
        let section_bytes = header_bytes + code_bytes * PANEL_ROWS;
        let panel_bytes = cols / section * section_bytes;
        Self { format, cols, section, group, header_bytes, section_bytes, panel_bytes }
    }

    /// The cells of bf16, which are pairs of columns, after an f32 scale for each row. What the cells mean is up to the
    /// kernel that packs them.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn of_scaled_pairs(cols: usize) -> Self {
        let pairs = Self::new(Format::Dense(DType::Bf16), cols);
        let bytes = VECTOR_BYTES + pairs.panel_bytes;
        Self { header_bytes: VECTOR_BYTES, section_bytes: bytes, panel_bytes: bytes, ..pairs }
    }

    /// Whether its sections fill their chunks. If not, zeros pad them.
    pub(crate) fn is_unpadded(&self) -> bool {
        self.panel_bytes == PANEL_ROWS * self.format.row_bytes(self.cols)
    }

    pub(crate) fn strip_bytes(&self) -> usize {
        2 * self.panel_bytes
    }

    pub(crate) fn cells(&self) -> Cells {
        match self.format {
            // A pair of columns, as the bf16 dot product wants them.
            Format::Dense(DType::Bf16) => Cells::Plain(4),
            Format::Dense(dtype) => Cells::Plain(dtype.bytes()),
            Format::Quantized(q) if q.code == Code::E4m3 => Cells::Plain(1),
            Format::Quantized(Quantized { code: Code::Codebook(_), .. }) => Cells::Rows,
            Format::Quantized(q) => Cells::Quads(q.code.bits()),
        }
    }
}

/// Columns in a chunk: 32 for integer codes, whose planes may be one bit wide, and otherwise 16.
pub(crate) const fn chunk_cols(code: Code) -> usize {
    if matches!(code, Code::E2m1 | Code::E4m3) { 16 } else { 32 }
}

/// The two kinds of number in a header.
#[derive(Clone, Copy)]
pub(crate) enum Field {
    Scale,
    Bias,
}

/// Where a header has the multipliers of a field.
#[inline(always)]
pub(crate) const fn multipliers_start(q: Quantized, field: Field) -> usize {
    let fields = if q.code.has_bias() { 2 } else { 1 };
    PANEL_ROWS * (fields * q.scale.bytes() + field as usize * (q.section_scale_bytes() - q.scale.bytes()))
}

/// How a row's codes are cut into cells.
#[derive(Clone, Copy)]
pub(crate) enum Cells {
    /// This many bytes, as the checkpoint has them.
    Plain(usize),
    /// Quads of codes of this many bits.
    Quads(usize),
    /// All of a row's codes in one section.
    Rows,
}

/// Some bits of every code of a chunk.
#[derive(Clone, Copy)]
pub(crate) struct Plane {
    pub(crate) bits: usize,
    /// The bits below these are in the first plane.
    pub(crate) low_bit: usize,
}

/// The low and the high plane of a code width. The second may have no bits.
#[inline(always)]
pub(crate) const fn planes(bits: usize) -> [Plane; 2] {
    let low = 1 << bits.ilog2();
    [Plane { bits: low, low_bit: 0 }, Plane { bits: bits - low, low_bit: low }]
}

impl Plane {
    /// The cell of a chunk that holds this plane of a quad, and the bit of each byte where it starts.
    #[inline(always)]
    pub(crate) const fn place(self, quad: usize) -> (usize, usize) {
        (self.low_bit + quad * self.bits / 8, quad * self.bits % 8)
    }

    /// The plane's bits in each byte of a cell, once they are shifted down.
    #[inline(always)]
    pub(crate) const fn mask(self) -> u32 {
        const EACH_BYTE: u32 = 0x0101_0101;
        EACH_BYTE * ((1 << self.bits) - 1)
    }
}
