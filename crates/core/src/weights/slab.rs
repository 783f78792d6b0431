//! A run of a matrix's rows in host memory, in the layout that checkpoints use.

use crate::{DType, Format};

/// Whole rows of one matrix. Each row of `codes` is a little-endian bit stream with no padding; a dense
/// format keeps its elements there. With two levels of scales, a row of `scales` or `biases` has for each super-block
/// its own number, and then its groups' multipliers.
#[derive(Clone, Debug, PartialEq)]
pub struct Slab {
    pub format: Format,
    pub cols: usize,
    pub codes: Vec<u8>,
    pub scales: Vec<u8>,
    pub biases: Vec<u8>,
}

impl Slab {
    pub fn empty(format: Format, cols: usize) -> Self {
        Self { format, cols, codes: Vec::new(), scales: Vec::new(), biases: Vec::new() }
    }

    /// Dense rows of `cols` values each, rounded to `dtype`.
    pub fn dense(dtype: DType, cols: usize, values: &[f32]) -> Self {
        let mut slab = Self::empty(Format::Dense(dtype), cols);
        slab.codes.reserve(values.len() * dtype.bytes());
        values.iter().for_each(|&value| dtype.push(&mut slab.codes, value));
        slab
    }

    pub fn rows(&self) -> usize {
        self.codes.len() / self.format.row_parts(self.cols)[0]
    }

    /// Forgets the rows and keeps the allocations.
    pub fn clear(&mut self) {
        self.codes.clear();
        self.scales.clear();
        self.biases.clear();
    }

    /// One row's codes, scales and biases.
    #[inline]
    pub fn row(&self, row: usize) -> [&[u8]; 3] {
        let [codes, scales, biases] = self.format.row_parts(self.cols);
        [
            &self.codes[row * codes..][..codes],
            &self.scales[row * scales..][..scales],
            &self.biases[row * biases..][..biases],
        ]
    }

    /// Code `index` of a bit stream of `bits`-wide codes.
    #[inline]
    pub fn code_at(stream: &[u8], bits: usize, index: usize) -> u8 {
        let (byte, shift) = (index * bits / 8, index * bits % 8);
        let next = if shift + bits > 8 { stream[byte + 1] } else { 0 };
        (u16::from_le_bytes([stream[byte], next]) >> shift & ((1 << bits) - 1)) as u8
    }

    /// Appends codes of at most eight bits to a little-endian bit stream. They must fill whole bytes.
    #[inline]
    pub fn pack(codes: &[u8], bits: usize, stream: &mut Vec<u8>) {
        match bits {
            8 => stream.extend_from_slice(codes),
            4 => stream.extend(codes.as_chunks().0.iter().map(|[low, high]| low | high << 4)),
            _ => {
                for &eight in codes.as_chunks::<8>().0 {
                    // Three doublings close the gaps between the codes.
                    let mut word = u64::from_le_bytes(eight);
                    for (codes, lower_halves) in
                        [(1, 0x00ff_00ff_00ff_00ff), (2, 0xffff_0000_ffff), (4, 0xffff_ffff)]
                    {
                        word = word & lower_halves | (word & !lower_halves) >> (codes * (8 - bits));
                    }
                    stream.extend_from_slice(&word.to_le_bytes());
                    stream.truncate(stream.len() - (8 - bits));
                }
            }
        }
    }

    /// Decodes one row into `out`, which holds `cols` values.
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        let [codes, scales, biases] = self.row(row);
        match self.format {
            Format::Dense(dtype) => out.iter_mut().enumerate().for_each(|(i, v)| *v = dtype.read(codes, i)),
            Format::Quantized(q) => {
                for (group, values) in out.chunks_mut(q.group).enumerate() {
                    let scale = q.read_scale(scales, group);
                    let bias = if q.code.has_bias() { q.read_scale(biases, group) } else { 0.0 };
                    for (i, value) in values.iter_mut().enumerate() {
                        let code = q.code.read(codes, group * q.group + i);
                        *value = scale * q.code.value(code) + bias;
                    }
                }
            }
        }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows() * self.cols];
        values.chunks_mut(self.cols).enumerate().for_each(|(row, out)| self.decode_row(row, out));
        values
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_codes_straddle_bytes() {
        let mut stream = vec![9];
        Slab::pack(&[0, 1, 2, 3, 4, 5, 6, 7], 3, &mut stream);
        assert_eq!(stream, [9, 0x88, 0xc6, 0xfa]);
    }

    #[test]
    fn affine_rows_apply_each_groups_scale_and_bias() {
        let floats = |values: &[f32]| Slab::dense(DType::F32, 1, values).codes;
        let slab = Slab {
            format: Format::affine(4, 2, DType::F32),
            cols: 4,
            codes: vec![0x21, 0xf0],
            scales: floats(&[2.0, -1.0]),
            biases: floats(&[0.5, 3.0]),
        };
        assert_eq!(slab.to_f32(), [2.5, 4.5, 3.0, -12.0]);
    }
}
