//! The ways to quantize, and the format that each gives a weight.
//!
//! Apart from FP8, the modes are those of
//! [`mx.quantize`](https://ml-explore.github.io/mlx/build/html/python/_autosummary/mlx.core.quantize.html).

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use celer_core::{Code, DType, Declared, Format, Quantized, Role, ScaleType};

use crate::mix::Mix;
use crate::names::is_in_layer;

pub(crate) const AFFINE_BITS: [u8; 6] = [2, 3, 4, 5, 6, 8];
pub(crate) const AFFINE_GROUPS: [usize; 3] = [32, 64, 128];

/// A way to quantize.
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
    /// 8-bit floats, with a scale for each group. A GPU with FP8 tensor cores rounds the activations to 8-bit floats
    /// too. MLX has no such mode.
    Fp8,
}

/// The widths and the group sizes that a mode supports.
struct Choices {
    bits: &'static [u8],
    groups: &'static [usize],
    default_bits: u8,
    default_group: usize,
}

impl Mode {
    const ALL: [Self; 5] = [Self::Affine, Self::Mxfp4, Self::Mxfp8, Self::Nvfp4, Self::Fp8];

    pub(crate) fn is_in_mlx(self) -> bool {
        self != Self::Fp8
    }

    fn choices(self) -> Choices {
        match self {
            Self::Affine => {
                Choices { bits: &AFFINE_BITS, groups: &AFFINE_GROUPS, default_bits: 4, default_group: 64 }
            }
            Self::Mxfp4 => Choices { bits: &[4], groups: &[32], default_bits: 4, default_group: 32 },
            Self::Mxfp8 => Choices { bits: &[8], groups: &[32], default_bits: 8, default_group: 32 },
            Self::Nvfp4 => Choices { bits: &[4], groups: &[16], default_bits: 4, default_group: 16 },
            Self::Fp8 => Choices { bits: &[8], groups: &AFFINE_GROUPS, default_bits: 8, default_group: 128 },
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
            Self::Fp8 => "fp8",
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
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Quantization {
    pub(crate) mode: Mode,
    pub(crate) bits: u8,
    pub(crate) group: usize,
    /// This takes the place of the mode, for synthetic weights.
    pub(crate) mix: Option<Mix>,
}

/// Benchmark logs hold this text, so that runs with the same setting can be told from others.
impl fmt::Debug for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { mode, bits, group, mix } = self;
        match mix {
            Some(mix) => f.write_str(mix.name),
            None => write!(f, "Quantization {{ mode: {mode:?}, bits: {bits}, group: {group} }}"),
        }
    }
}

impl Quantization {
    /// What mlx-lm gives a router.
    const ROUTER: Self = Self { mode: Mode::Affine, bits: 8, group: 64, mix: None };

    /// Checks a choice of mode, width and group size. If `bits` or `group` is not given, it is the mode's
    /// default.
    pub fn new(mode: Mode, bits: Option<u8>, group: Option<usize>) -> Result<Self> {
        let Choices { bits: widths, groups, default_bits, default_group } = mode.choices();
        let bits = bits.unwrap_or(default_bits);
        let group = group.unwrap_or(default_group);
        ensure!(widths.contains(&bits), "{mode} can't have {bits} bits; use one of {widths:?}");
        ensure!(groups.contains(&group), "{mode} can't have a group size of {group}; use one of {groups:?}");
        Ok(Self { mode, bits, group, mix: None })
    }

    /// The affine mode, in groups of 64.
    pub fn affine(bits: u8) -> Result<Self> {
        Self::new(Mode::Affine, Some(bits), None)
    }

    /// A GGUF type such as `Q6_K`, or the mix `Q4_K_M` or `Q5_K_M`. Only synthetic weights can be given one.
    pub fn gguf(name: &str) -> Result<Self> {
        Ok(Self { mix: Some(Mix::named(name)?), ..Self::ROUTER })
    }

    /// Fails if real weights can't be quantized in this way.
    pub(crate) fn check_encodable(self) -> Result<()> {
        let Some(Mix { name, .. }) = self.mix else { return Ok(()) };
        bail!("celer reads {name} but does not make it; use a GGUF file of that type, or add --synthetic")
    }

    /// Fails if a copy that is quantized in this way can't be written.
    pub fn check_writable(self) -> Result<()> {
        self.check_encodable()?;
        let mode = self.mode;
        ensure!(
            mode.is_in_mlx(),
            "a quantized copy is in MLX's format, which has no {mode} mode; load the model with `--quantize {mode}` \
             instead, or write mxfp8 for 8-bit float weights alone"
        );
        Ok(())
    }

    /// The setting that gives `format`, if MLX has that format.
    pub(crate) fn of(format: Quantized) -> Option<Self> {
        let dtype = if let ScaleType::Float(dtype) = format.scale { dtype } else { DType::F32 };
        for mode in Mode::ALL.into_iter().filter(|mode| mode.is_in_mlx()) {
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
        // FP8 is not bound to one group size, as a config of MLX's is, so it takes a smaller one where it must.
        let group = if self.mode == Mode::Fp8 { supported_group(self.group, cols)? } else { self.group };
        if !cols.is_multiple_of(group) {
            return None;
        }
        let (code, scale) = match self.mode {
            Mode::Affine => (Code::Affine(self.bits), ScaleType::Float(dtype)),
            Mode::Mxfp4 => (Code::E2m1, ScaleType::E8m0),
            Mode::Mxfp8 => (Code::E4m3, ScaleType::E8m0),
            Mode::Nvfp4 => (Code::E2m1, ScaleType::E4m3),
            Mode::Fp8 => (Code::E4m3, ScaleType::Float(DType::Bf16)),
        };
        Some(Quantized { code, group, scale, multiplier: None, fp8_inputs: self.mode == Mode::Fp8 })
    }

    /// The format that a weight stored as `from` should take, if that is a change. No weight ever gains bits.
    pub(crate) fn target(self, declared: &Declared, from: Format, model_dtype: DType) -> Option<Quantized> {
        let wanted = self.for_weight(declared)?;
        match from {
            Format::Dense(dtype) => wanted.format(declared.cols, dtype),
            // These weights are FP8 already, so only their inputs change.
            Format::Quantized(from) if wanted.mode == Mode::Fp8 && from.code == Code::E4m3 => {
                Some(Quantized { fp8_inputs: true, ..from }).filter(|&to| to != from)
            }
            Format::Quantized(from) => wanted
                .format(declared.cols, model_dtype)
                .filter(|to| to.code.bytes(to.group) < from.code.bytes(to.group)),
        }
    }

    fn for_weight(self, declared: &Declared) -> Option<Self> {
        match declared.role {
            // As in published FP8 checkpoints, the embeddings, the output head and the routers stay as they are.
            role if self.mode == Mode::Fp8 => {
                (role == Role::Matrix && is_in_layer(declared.origin.name())).then_some(self)
            }
            Role::Matrix => Some(self),
            Role::Router => Some(Self::ROUTER),
            Role::Tower | Role::Gain | Role::Small | Role::Buffer | Role::Ids { .. } => None,
        }
    }
}

/// The largest group size that kernels support and that divides a stored one. A stored scale is then repeated
/// for each of the smaller groups.
pub(crate) fn supported_group(stored: usize, cols: usize) -> Option<usize> {
    AFFINE_GROUPS.into_iter().rev().find(|&group| stored.is_multiple_of(group) && cols.is_multiple_of(group))
}
