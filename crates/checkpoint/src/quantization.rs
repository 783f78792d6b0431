//! The ways to quantize that MLX has, and the format that each gives a weight.
//!
//! The modes are those of
//! [`mx.quantize`](https://ml-explore.github.io/mlx/build/html/python/_autosummary/mlx.core.quantize.html).

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use celer_core::{Code, DType, Declared, Format, Quantized, Role, ScaleType};

pub(crate) const AFFINE_BITS: [u8; 6] = [2, 3, 4, 5, 6, 8];
pub(crate) const AFFINE_GROUPS: [usize; 3] = [32, 64, 128];

/// One of MLX's ways to quantize.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Integer codes, with a scale and a bias for each group.
    #[default]
    Affine,
    /// 4-bit floats, with a power of two as the scale of every 32.
    Mxfp4,
    /// 8-bit floats, with a power of two as the scale of every 32.
    Mxfp8,
    /// 4-bit floats, with an 8-bit float as the scale of every 16.
    Nvfp4,
}

/// The widths and the group sizes that a mode supports.
struct Choices {
    bits: &'static [u8],
    groups: &'static [usize],
    default_bits: u8,
    default_group: usize,
}

impl Mode {
    const ALL: [Self; 4] = [Self::Affine, Self::Mxfp4, Self::Mxfp8, Self::Nvfp4];

    fn choices(self) -> Choices {
        match self {
            Self::Affine => {
                Choices { bits: &AFFINE_BITS, groups: &AFFINE_GROUPS, default_bits: 4, default_group: 64 }
            }
            Self::Mxfp4 => Choices { bits: &[4], groups: &[32], default_bits: 4, default_group: 32 },
            Self::Mxfp8 => Choices { bits: &[8], groups: &[32], default_bits: 8, default_group: 32 },
            Self::Nvfp4 => Choices { bits: &[4], groups: &[16], default_bits: 4, default_group: 16 },
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Affine => "affine",
            Self::Mxfp4 => "mxfp4",
            Self::Mxfp8 => "mxfp8",
            Self::Nvfp4 => "nvfp4",
        })
    }
}

impl FromStr for Mode {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|mode| mode.to_string() == name);
        found.with_context(|| {
            format!("the quantization mode `{name}` is not supported; use affine, mxfp4, mxfp8 or nvfp4")
        })
    }
}

/// A mode, with a width and a group size that it supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantization {
    pub(crate) mode: Mode,
    pub(crate) bits: u8,
    pub(crate) group: usize,
}

impl Quantization {
    /// What mlx-lm gives a router.
    const ROUTER: Self = Self { mode: Mode::Affine, bits: 8, group: 64 };

    /// Checks a choice of mode, width and group size. If `bits` or `group` is not given, it is the mode's
    /// default.
    pub fn new(mode: Mode, bits: Option<u8>, group: Option<usize>) -> Result<Self> {
        let Choices { bits: widths, groups, default_bits, default_group } = mode.choices();
        let bits = bits.unwrap_or(default_bits);
        let group = group.unwrap_or(default_group);
        ensure!(widths.contains(&bits), "{mode} can't have {bits} bits; use one of {widths:?}");
        ensure!(groups.contains(&group), "{mode} can't have a group size of {group}; use one of {groups:?}");
        Ok(Self { mode, bits, group })
    }

    /// The affine mode, in groups of 64.
    pub fn affine(bits: u8) -> Result<Self> {
        Self::new(Mode::Affine, Some(bits), None)
    }

    /// The setting that gives `format`, if MLX has that format.
    pub(crate) fn of(format: Quantized) -> Option<Self> {
        let dtype = if let ScaleType::Float(dtype) = format.scale { dtype } else { DType::F32 };
        for mode in Mode::ALL {
            if let Ok(setting) = Self::new(mode, Some(format.code.bits() as u8), Some(format.group))
                && setting.format(format.group, dtype) == Some(format)
            {
                return Some(setting);
            }
        }
        None
    }

    /// The format of a matrix that is `cols` wide, if that is a whole number of groups. Affine scales take
    /// `dtype`.
    pub(crate) fn format(self, cols: usize, dtype: DType) -> Option<Quantized> {
        if !cols.is_multiple_of(self.group) {
            return None;
        }
        let group = self.group;
        Some(match self.mode {
            Mode::Affine => {
                Quantized { code: Code::Affine(self.bits), group, scale: ScaleType::Float(dtype) }
            }
            Mode::Mxfp4 => Quantized { code: Code::E2m1, group, scale: ScaleType::E8m0 },
            Mode::Mxfp8 => Quantized { code: Code::E4m3, group, scale: ScaleType::E8m0 },
            Mode::Nvfp4 => Quantized { code: Code::E2m1, group, scale: ScaleType::E4m3 },
        })
    }

    /// The format that a weight stored as `from` should take, if that is a change. No weight ever gains bits.
    pub(crate) fn target(self, declared: &Declared, from: Format, model_dtype: DType) -> Option<Quantized> {
        let wanted = self.for_role(declared.role)?;
        match from {
            Format::Dense(dtype) => wanted.format(declared.cols, dtype),
            Format::Quantized(from) => {
                wanted.format(declared.cols, model_dtype).filter(|to| to.code.bits() < from.code.bits())
            }
        }
    }

    fn for_role(self, role: Role) -> Option<Self> {
        match role {
            Role::Matrix => Some(self),
            Role::Router => Some(Self::ROUTER),
            Role::Gain | Role::Small | Role::Buffer => None,
        }
    }
}
