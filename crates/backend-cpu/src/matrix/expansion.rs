//! Looks up a codebook's codes, a strip at a time, so that kernels need only know 4-bit codes.

use celer_core::{Code, Codebook, Format, Quantized};

use super::{Layout, PANEL_ROWS};

/// The most tables that a codebook may have.
const TABLES: usize = 3;

pub(crate) struct Expansion {
    stored: Layout,
    pub(crate) expanded: Layout,
    code_bits: usize,
    /// The codebook's, with each entry's nibbles in the order of a cell. Any that it lacks have one entry, of zero.
    tables: [Vec<u32>; TABLES],
}

impl Expansion {
    pub(crate) fn of(stored: Layout) -> Option<Self> {
        let Format::Quantized(q @ Quantized { code: Code::Codebook(codebook), .. }) = stored.format else {
            return None;
        };
        let format = Format::Quantized(Quantized { code: Code::Nonlinear(&codebook.levels), ..q });
        let tables = std::array::from_fn(|index| {
            codebook.tables.get(index).map_or(vec![0], |table| table.iter().copied().map(as_cell).collect())
        });
        Some(Self { stored, expanded: Layout::new(format, stored.cols), code_bits: codebook.bits(), tables })
    }

    #[inline(always)]
    pub(crate) fn expand(&self, strip: &[u8], out: &mut [u8]) {
        match self.code_bits {
            12 => self.expand_codes_of::<12>(strip, out),
            16 => self.expand_codes_of::<16>(strip, out),
            18 => self.expand_codes_of::<18>(strip, out),
            24 => self.expand_codes_of::<24>(strip, out),
            _ => self.expand_codes_of::<26>(strip, out),
        }
    }

    #[inline(always)]
    fn expand_codes_of<const BITS: usize>(&self, strip: &[u8], out: &mut [u8]) {
        /// The codes of this many octets fill whole bytes.
        const RUN: usize = 4;
        let sections = strip.chunks_exact(self.stored.section_bytes);
        for (section, out) in sections.zip(out.chunks_exact_mut(self.expanded.section_bytes)) {
            let (header, codes) = section.split_at(self.stored.header_bytes);
            let (out_header, cells) = out.split_at_mut(header.len());
            out_header.copy_from_slice(header);
            let vectors =
                cells.as_chunks_mut::<4>().0.as_chunks_mut::<PANEL_ROWS>().0.as_chunks_mut::<RUN>().0;
            for (lane, row) in (0..PANEL_ROWS).zip(codes.chunks_exact(codes.len() / PANEL_ROWS)) {
                for (run, vectors) in row.chunks_exact(RUN * BITS / 8).zip(&mut *vectors) {
                    let mut bytes = [0; 16];
                    bytes[..RUN * BITS / 8].copy_from_slice(run);
                    for (octet, vector) in vectors.iter_mut().enumerate() {
                        vector[lane] =
                            self.cell((u128::from_le_bytes(bytes) >> (octet * BITS)) as u32).to_le_bytes();
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn cell(&self, mut code: u32) -> u32 {
        let mut cell = 0;
        for table in &self.tables {
            cell |= table[code as usize & (table.len() - 1)];
            code >>= table.len().trailing_zeros();
        }
        cell
    }
}

/// Moves eight nibbles from the order of their columns to that of a [cell](super::layout).
fn as_cell(nibbles: u32) -> u32 {
    let placed =
        (0..Codebook::OCTET).map(|col| (nibbles >> (4 * col) & 0xf) << (8 * (col % 4) + 4 * (col / 4)));
    placed.sum()
}
