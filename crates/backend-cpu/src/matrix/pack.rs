//! Moves rows into the packed layout, and back out of it.

use celer_core::{DType, Format, Quantized, Slab};

use super::{Cells, Field, Layout, PANEL_ROWS, VECTOR_BYTES, multipliers_start, planes};

/// Packs up to a strip of rows into `out`, which holds zeros.
pub(super) fn strip(layout: &Layout, slab: &Slab, out: &mut [u8]) {
    let pack_codes = match layout.cells() {
        Cells::Plain(1) => plain::<1>,
        Cells::Plain(2) => plain::<2>,
        Cells::Plain(_) => plain::<4>,
        Cells::Quads(2) => quads::<2>,
        Cells::Quads(3) => quads::<3>,
        Cells::Quads(4) => quads::<4>,
        Cells::Quads(5) => quads::<5>,
        Cells::Quads(6) => quads::<6>,
        Cells::Quads(_) => quads::<8>,
        Cells::Rows => rows,
    };
    let [code_bytes, scale_bytes, _] = layout.format.row_parts(layout.section);
    for row in 0..slab.rows() {
        let ([codes, scales, biases], lane) = (slab.row(row), row % PANEL_ROWS);
        let panel = &mut out[row / PANEL_ROWS * layout.panel_bytes..][..layout.panel_bytes];
        let sections = panel.chunks_exact_mut(layout.section_bytes).zip(codes.chunks_exact(code_bytes));
        for (index, (section, codes)) in sections.enumerate() {
            for (field, values) in [(Field::Scale, scales), (Field::Bias, biases)] {
                if let Format::Quantized(q) = layout.format
                    && let Some(stored) = values.get(index * scale_bytes..(index + 1) * scale_bytes)
                {
                    pack_field(q, field, stored, lane, section);
                }
            }
            pack_codes(codes, lane, &mut section[layout.header_bytes..]);
        }
    }
}

#[inline]
fn pack_field(q: Quantized, field: Field, stored: &[u8], lane: usize, header: &mut [u8]) {
    let (number, multipliers) = stored.split_at(q.scale.bytes());
    copy_few(number, &mut header[(field as usize * PANEL_ROWS + lane) * number.len()..]);
    if !multipliers.is_empty() {
        plain::<1>(
            multipliers,
            lane,
            &mut header[multipliers_start(q, field)..][..multipliers.len() * PANEL_ROWS],
        );
    }
}

/// Copies the bytes of one scale without a call to `memcpy`, which would take longer than packing its codes.
#[inline]
fn copy_few(from: &[u8], to: &mut [u8]) {
    match *from {
        [a] => to[0] = a,
        [a, b] => to[..2].copy_from_slice(&[a, b]),
        [a, b, c, d] => to[..4].copy_from_slice(&[a, b, c, d]),
        _ => {}
    }
}

fn plain<const CELL: usize>(codes: &[u8], lane: usize, out: &mut [u8]) {
    let (cells, rest) = codes.as_chunks::<CELL>();
    let mut slots = out.as_chunks_mut::<CELL>().0.as_chunks_mut::<PANEL_ROWS>().0.iter_mut();
    cells.iter().zip(&mut slots).for_each(|(cell, slot)| slot[lane] = *cell);
    if let Some(slot) = slots.next() {
        slot[lane][..rest.len()].copy_from_slice(rest);
    }
}

fn rows(codes: &[u8], lane: usize, out: &mut [u8]) {
    out[lane * codes.len()..][..codes.len()].copy_from_slice(codes);
}

fn quads<const BITS: usize>(codes: &[u8], lane: usize, out: &mut [u8]) {
    let vectors = out.as_chunks_mut::<4>().0.as_chunks_mut::<PANEL_ROWS>().0;
    for (codes, vectors) in codes.chunks(4 * BITS).zip(vectors.chunks_mut(BITS)) {
        let mut padded = [[0; BITS]; 4];
        let stream = if codes.len() == 4 * BITS {
            codes
        } else {
            padded.as_flattened_mut()[..codes.len()].copy_from_slice(codes);
            padded.as_flattened()
        };
        for (vector, cell) in vectors.iter_mut().zip(chunk_cells::<BITS>(stream)) {
            vector[lane] = cell.to_le_bytes();
        }
    }
}

/// One row's cells, for the 32 codes of `stream`.
#[inline]
fn chunk_cells<const BITS: usize>(stream: &[u8]) -> [u32; BITS] {
    let mut cells = [0; BITS];
    for (pair, eight_codes) in stream.as_chunks::<BITS>().0[..4].iter().enumerate() {
        let mut bytes = [0; 8];
        bytes[..BITS].copy_from_slice(eight_codes);
        // Three halvings move each code to a byte of its own.
        let mut spread = u64::from_le_bytes(bytes);
        for (codes, repeat) in [(4, 1), (2, 0x1_0000_0001), (1, 0x1_0001_0001_0001u64)] {
            let low = ((1 << (codes * BITS)) - 1) * repeat;
            let high = (spread >> (codes * BITS)) & low;
            spread = (spread & low) | (high << (8 * codes));
        }
        for (quad, codes) in [(2 * pair, spread as u32), (2 * pair + 1, (spread >> 32) as u32)] {
            for plane in planes(BITS).into_iter().filter(|plane| plane.bits > 0) {
                let (cell, shift) = plane.place(quad);
                cells[cell] |= (codes >> plane.low_bit & plane.mask()) << shift;
            }
        }
    }
    cells
}

/// Decodes the row in one lane of a panel.
pub(super) fn decode_row(layout: &Layout, panel: &[u8], lane: usize, out: &mut [f32]) {
    for (section, out) in panel.chunks(layout.section_bytes).zip(out.chunks_mut(layout.section)) {
        let codes = &section[layout.header_bytes..];
        match layout.format {
            Format::Dense(DType::Bf16) => {
                for (col, value) in out.iter_mut().enumerate() {
                    *value = DType::Bf16.read(codes, (col / 2 * PANEL_ROWS + lane) * 2 + col % 2);
                }
            }
            Format::Dense(dtype) => {
                for (col, value) in out.iter_mut().enumerate() {
                    *value = dtype.read(codes, col * PANEL_ROWS + lane);
                }
            }
            Format::Quantized(q) => {
                for (group, out) in out.chunks_mut(q.group).enumerate() {
                    let read = |field| read_field(q, field, section, lane, group);
                    let (scale, bias) =
                        (read(Field::Scale), if q.code.has_bias() { read(Field::Bias) } else { 0.0 });
                    for (col, value) in (group * q.group..).zip(out) {
                        *value = scale * q.code.value(code_at(q, layout.cells(), codes, lane, col)) + bias;
                    }
                }
            }
        }
    }
}

/// The scale or the bias of one group of a section.
fn read_field(q: Quantized, field: Field, header: &[u8], lane: usize, group: usize) -> f32 {
    let number = q.scale.read(header, field as usize * PANEL_ROWS + lane);
    let Some(multiplier) = q.multiplier else { return number };
    let in_byte = 8 / multiplier.bits();
    let byte = multipliers_start(q, field) + group / in_byte * PANEL_ROWS + lane;
    number * f32::from(multiplier.read(&header[byte..], group % in_byte))
}

#[inline]
fn code_at(q: Quantized, cells: Cells, codes: &[u8], lane: usize, col: usize) -> u8 {
    let bits = match cells {
        Cells::Plain(_) => return codes[col * PANEL_ROWS + lane],
        Cells::Rows => return q.code.read(&codes[lane * q.code.bytes(q.section())..], col),
        Cells::Quads(bits) => bits,
    };
    planes(bits).into_iter().filter(|plane| plane.bits > 0).fold(0, |code, plane| {
        let (cell, shift) = plane.place(col % 32 / 4);
        let byte = codes[(col / 32 * bits + cell) * VECTOR_BYTES + 4 * lane + col % 4];
        code | (byte >> shift & plane.mask() as u8) << plane.low_bit
    })
}
