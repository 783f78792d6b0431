//! How one tensor's numbers are encoded.

use std::fmt;

use super::{Codebook, Levels, Slab};
use crate::DType;

/// A tensor's encoding. Two tensors of one checkpoint may differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Dense(DType),
    Quantized(Quantized),
}

/// Small codes, with a scale for each `group` neighbours of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantized {
    pub code: Code,
    pub group: usize,
    pub scale: ScaleType,
    /// With this there are two levels of scales. Each [super-block](Self::SUPER_BLOCK) has one scale, and each of its
    /// groups has only a small whole number that multiplies it. Biases are stored in the same way.
    pub multiplier: Option<Multiplier>,
    /// A device with FP8 tensor cores should [round](crate::round_to_fp8) the inputs that meet these weights. Only
    /// E4M3 codes in groups of 32, 64 or 128 may ask for that.
    pub fp8_inputs: bool,
}

/// What a code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    /// An unsigned integer of this many bits. Its value is `scale * code + bias`.
    Affine(u8),
    /// The same with no bias. Its value is `scale * (code - 2^(bits - 1))`.
    Symmetric(u8),
    /// The 4-bit index of a level, which is multiplied by the scale.
    Nonlinear(&'static Levels),
    /// The same, with the indices of eight weights stored as one shorter code.
    Codebook(&'static Codebook),
    /// A 4-bit float, times the scale.
    E2m1,
    /// An 8-bit float, times the scale.
    E4m3,
}

/// How scales, and an affine format's biases, are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScaleType {
    Float(DType),
    /// One byte `s` that means `2^(s - 127)`.
    E8m0,
    E4m3,
}

/// How a group's whole number is stored, in a format with two levels of scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Multiplier {
    I8,
    U4,
    /// Four bits `n` that mean `2n + 1`.
    Odd4,
}

impl Format {
    pub const MXFP4: Self = Self::quantized(Code::E2m1, 32, ScaleType::E8m0);
    pub const MXFP8: Self = Self::quantized(Code::E4m3, 32, ScaleType::E8m0);
    pub const NVFP4: Self = Self::quantized(Code::E2m1, 16, ScaleType::E4m3);

    pub const fn quantized(code: Code, group: usize, scale: ScaleType) -> Self {
        Self::Quantized(Quantized { code, group, scale, multiplier: None, fp8_inputs: false })
    }

    /// E4M3 weights that are meant for [FP8 inputs](Quantized::fp8_inputs).
    pub const fn fp8(group: usize, scale: DType) -> Self {
        Self::Quantized(Quantized {
            code: Code::E4m3,
            group,
            scale: ScaleType::Float(scale),
            multiplier: None,
            fp8_inputs: true,
        })
    }

    pub const fn affine(bits: u8, group: usize, scale: DType) -> Self {
        Self::quantized(Code::Affine(bits), group, ScaleType::Float(scale))
    }

    /// Bytes of one row's codes, scales and biases, in that order.
    pub fn row_parts(self, cols: usize) -> [usize; 3] {
        match self {
            Self::Dense(dtype) => [cols * dtype.bytes(), 0, 0],
            Self::Quantized(q) => {
                let scales = cols / q.section() * q.section_scale_bytes();
                [q.code.bytes(cols), scales, if q.code.has_bias() { scales } else { 0 }]
            }
        }
    }

    pub fn row_bytes(self, cols: usize) -> usize {
        self.row_parts(cols).iter().sum()
    }
}

impl Quantized {
    /// The columns that share the first of two levels of scales.
    pub const SUPER_BLOCK: usize = 256;

    /// The columns that share one stored `scale`: a super-block, or else a group. A row is a whole number of them.
    pub const fn section(self) -> usize {
        if self.multiplier.is_some() { Self::SUPER_BLOCK } else { self.group }
    }

    /// The bytes of a section's scale, and of the multipliers that follow it.
    pub const fn section_scale_bytes(self) -> usize {
        let multiplier_bits = if let Some(multiplier) = self.multiplier { multiplier.bits() } else { 0 };
        self.scale.bytes() + self.section() / self.group * multiplier_bits / 8
    }

    /// One group's scale or bias, from those of its row.
    #[inline]
    pub fn read_scale(self, row: &[u8], group: usize) -> f32 {
        let Some(multiplier) = self.multiplier else { return self.scale.read(row, group) };
        let groups = Self::SUPER_BLOCK / self.group;
        let section = &row[group / groups * self.section_scale_bytes()..];
        self.scale.read(section, 0)
            * f32::from(multiplier.read(&section[self.scale.bytes()..], group % groups))
    }
}

impl Multiplier {
    pub const fn bits(self) -> usize {
        match self {
            Self::I8 => 8,
            Self::U4 | Self::Odd4 => 4,
        }
    }

    /// Element `index` of a little-endian bit stream.
    #[inline]
    pub fn read(self, data: &[u8], index: usize) -> i8 {
        let stored = Slab::code_at(data, self.bits(), index) as i8;
        if self == Self::Odd4 { 2 * stored + 1 } else { stored }
    }
}

impl Code {
    /// The width of one weight's code, once any codebook has been looked up.
    pub const fn bits(self) -> usize {
        match self {
            Self::Affine(bits) | Self::Symmetric(bits) => bits as usize,
            Self::Nonlinear(_) | Self::Codebook(_) | Self::E2m1 => 4,
            Self::E4m3 => 8,
        }
    }

    /// The stored size of this many weights' codes.
    pub fn bytes(self, weights: usize) -> usize {
        match self {
            Self::Codebook(codebook) => weights / Codebook::OCTET * codebook.bits() / 8,
            _ => weights * self.bits() / 8,
        }
    }

    /// Whether a bias is stored beside each scale.
    pub const fn has_bias(self) -> bool {
        matches!(self, Self::Affine(_))
    }

    /// The table of its values, if it has one.
    pub const fn levels(self) -> Option<&'static Levels> {
        match self {
            Self::Nonlinear(levels) => Some(levels),
            Self::Codebook(codebook) => Some(&codebook.levels),
            _ => None,
        }
    }

    /// One weight's code, from those of its row.
    #[inline]
    pub fn read(self, row: &[u8], col: usize) -> u8 {
        let Self::Codebook(codebook) = self else {
            return Slab::code_at(row, self.bits(), col);
        };
        let nibbles = codebook.expand(bits_at(row, col / Codebook::OCTET * codebook.bits(), codebook.bits()));
        (nibbles >> (col % Codebook::OCTET * self.bits())) as u8 & 0xf
    }

    /// About the standard deviation of random codes' values.
    pub fn spread(self) -> f32 {
        const SAMPLES: usize = 256;
        // Multiples of an odd number visit every byte, in an order that is mixed enough for a codebook's indices.
        let stream: [u8; SAMPLES] = std::array::from_fn(|index| (index * 167) as u8);
        let values = (0..SAMPLES).map(|col| self.value(self.read(&stream, col)));
        let mean = values.clone().sum::<f32>() / SAMPLES as f32;
        (values.map(|value| (value - mean).powi(2)).sum::<f32>() / SAMPLES as f32).sqrt()
    }

    /// The code's value before scale and bias.
    #[inline]
    pub fn value(self, code: u8) -> f32 {
        match self {
            Self::Affine(_) => f32::from(code),
            Self::Symmetric(bits) => f32::from(code) - f32::from(1u8 << (bits - 1)),
            Self::Nonlinear(levels) | Self::Codebook(Codebook { levels, .. }) => {
                f32::from(levels.values[usize::from(code)]) * levels.unit()
            }
            Self::E2m1 => e2m1_to_f32(code),
            Self::E4m3 => e4m3_to_f32(code),
        }
    }
}

/// The `count` bits from bit `first` of a little-endian bit stream.
#[inline]
fn bits_at(stream: &[u8], first: usize, count: usize) -> u32 {
    let bytes = &stream[first / 8..(first + count).div_ceil(8)];
    let window = bytes.iter().rev().fold(0, |window, &byte| window << 8 | u64::from(byte));
    (window >> (first % 8) & ((1 << count) - 1)) as u32
}

impl ScaleType {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.bytes(),
            Self::E8m0 | Self::E4m3 => 1,
        }
    }

    /// Element `index` of an array of scales or biases.
    #[inline]
    pub fn read(self, data: &[u8], index: usize) -> f32 {
        match self {
            Self::Float(dtype) => dtype.read(data, index),
            // 2^-127 is subnormal, so it has no exponent field of its own.
            Self::E8m0 => f32::from_bits((u32::from(data[index]) << 23).max(1 << 22)),
            Self::E4m3 => e4m3_to_f32(data[index]),
        }
    }
}

/// The 4-bit float in the low half of `code`.
#[inline]
pub const fn e2m1_to_f32(code: u8) -> f32 {
    let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][(code & 7) as usize];
    if code & 8 == 0 { magnitude } else { -magnitude }
}

/// An 8-bit float with exponent bias 7. As in MLX, the all-ones pattern is 480 rather than NaN.
#[inline]
pub const fn e4m3_to_f32(code: u8) -> f32 {
    let bits = (code & 0x7f) as u32;
    let magnitude = if bits < 8 { bits as f32 / 512.0 } else { f32::from_bits((bits << 20) + (120 << 23)) };
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = self.ggml_name() {
            return f.write_str(name);
        }
        match *self {
            Self::Dense(dtype) => write!(f, "{dtype}"),
            Self::MXFP4 => f.write_str("mxfp4"),
            Self::MXFP8 => f.write_str("mxfp8"),
            Self::NVFP4 => f.write_str("nvfp4"),
            Self::Quantized(Quantized { fp8_inputs: true, group, .. }) => write!(f, "fp8, group {group}"),
            Self::Quantized(Quantized { code, group, .. }) => {
                let kind = match code {
                    Code::Affine(_) => "affine",
                    Code::Symmetric(_) => "symmetric",
                    Code::Nonlinear(_) | Code::Codebook(_) => "nonlinear",
                    Code::E2m1 | Code::E4m3 => "float",
                };
                write!(f, "{kind} {}-bit, group {group}", code.bits())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_floats_decode_to_their_defined_values() {
        assert_eq!([1, 7, 9, 15].map(e2m1_to_f32), [0.5, 6.0, -0.5, -6.0]);
        assert_eq!([1, 8, 0x38, 0x7e, 0xb8].map(e4m3_to_f32), [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -1.0]);
        assert_eq!(ScaleType::E8m0.read(&[127, 129], 1), 4.0);
        assert_eq!(ScaleType::E8m0.read(&[0], 0), f32::MIN_POSITIVE / 2.0);
    }

    #[test]
    fn three_bit_codes_straddle_bytes() {
        let codes: Vec<_> = (0..8).map(|col| Code::Affine(3).read(&[0x88, 0xc6, 0xfa], col)).collect();
        assert_eq!(codes, [0, 1, 2, 3, 4, 5, 6, 7]);
    }

    #[test]
    fn four_bits_in_groups_of_64_take_four_and_a_half_bits() {
        assert_eq!(Format::affine(4, 64, DType::Bf16).row_bytes(128), 72);
        assert_eq!(Format::MXFP4.row_parts(64), [32, 2, 0]);
    }
}
