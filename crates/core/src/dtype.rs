//! Element types of activations, caches and dense weights.

use std::fmt;

use half::{bf16, f16};

/// How one element is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    F32,
    F16,
    Bf16,
    /// Indices, such as the experts that a router chose.
    U32,
}

impl DType {
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 | Self::U32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// Element `index` of a little-endian array, which need not be aligned.
    #[inline]
    pub fn read(self, data: &[u8], index: usize) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(data.as_chunks().0[index]),
            Self::U32 => u32::from_le_bytes(data.as_chunks().0[index]) as f32,
            Self::F16 => f16::from_le_bytes(data.as_chunks().0[index]).to_f32_const(),
            Self::Bf16 => bf16::from_le_bytes(data.as_chunks().0[index]).to_f32_const(),
        }
    }

    /// Appends `value`, rounded to the nearest even.
    #[inline]
    pub fn push(self, data: &mut Vec<u8>, value: f32) {
        match self {
            Self::F32 => data.extend(value.to_le_bytes()),
            Self::U32 => data.extend((value as u32).to_le_bytes()),
            Self::F16 => data.extend(f16::from_f32(value).to_le_bytes()),
            Self::Bf16 => data.extend(bf16::from_f32(value).to_le_bytes()),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::U32 => "u32",
        })
    }
}
