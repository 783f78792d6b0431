//! How one tensor's numbers are encoded.

use std::fmt;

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
    /// A device with FP8 tensor cores should [round](crate::round_to_fp8) the inputs that meet these weights. Only
    /// E4M3 codes in groups of 32, 64 or 128 may ask for that.
    pub fp8_inputs: bool,
}

/// What a code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    /// An unsigned integer of this many bits. Its value is `scale * code + bias`.
    Affine(u8),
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

impl Format {
    pub const MXFP4: Self = Self::quantized(Code::E2m1, 32, ScaleType::E8m0);
    pub const MXFP8: Self = Self::quantized(Code::E4m3, 32, ScaleType::E8m0);
    pub const NVFP4: Self = Self::quantized(Code::E2m1, 16, ScaleType::E4m3);

    pub const fn quantized(code: Code, group: usize, scale: ScaleType) -> Self {
        Self::Quantized(Quantized { code, group, scale, fp8_inputs: false })
    }

    /// E4M3 weights that are meant for [FP8 inputs](Quantized::fp8_inputs).
    pub const fn fp8(group: usize, scale: DType) -> Self {
        Self::Quantized(Quantized {
            code: Code::E4m3,
            group,
            scale: ScaleType::Float(scale),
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
                let scales = cols / q.group * q.scale.bytes();
                [cols * q.code.bits() / 8, scales, if q.code.has_bias() { scales } else { 0 }]
            }
        }
    }

    pub fn row_bytes(self, cols: usize) -> usize {
        self.row_parts(cols).iter().sum()
    }
}

impl Code {
    pub const fn bits(self) -> usize {
        match self {
            Self::Affine(bits) => bits as usize,
            Self::E2m1 => 4,
            Self::E4m3 => 8,
        }
    }

    pub const fn has_bias(self) -> bool {
        matches!(self, Self::Affine(_))
    }

    /// The code's value before scale and bias.
    #[inline]
    pub fn value(self, code: u8) -> f32 {
        match self {
            Self::Affine(_) => f32::from(code),
            Self::E2m1 => e2m1_to_f32(code),
            Self::E4m3 => e4m3_to_f32(code),
        }
    }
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
        match *self {
            Self::Dense(dtype) => write!(f, "{dtype}"),
            Self::MXFP4 => f.write_str("mxfp4"),
            Self::MXFP8 => f.write_str("mxfp8"),
            Self::NVFP4 => f.write_str("nvfp4"),
            Self::Quantized(Quantized { fp8_inputs: true, group, .. }) => write!(f, "fp8, group {group}"),
            Self::Quantized(Quantized { code, group, .. }) => {
                let kind = if code.has_bias() { "affine" } else { "float" };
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
    fn four_bits_in_groups_of_64_take_four_and_a_half_bits() {
        assert_eq!(Format::affine(4, 64, DType::Bf16).row_bytes(128), 72);
        assert_eq!(Format::MXFP4.row_parts(64), [32, 2, 0]);
    }
}
