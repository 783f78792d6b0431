//! Quantizing to MLX's formats: the choice of format for each tensor, and weights that convert as they
//! are read.

mod encode;
mod mlx_config;
mod partial;
mod shard;
mod write;

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use celer_core::{Code, DType, Declared, Format, Quantized, Role, ScaleType, Slab, Weight};

pub(crate) use self::encode::push_scale;
pub use self::partial::check_output_folder;

pub(crate) const AFFINE_BITS: [u8; 6] = [2, 3, 4, 5, 6, 8];
pub(crate) const AFFINE_GROUPS: [usize; 3] = [32, 64, 128];

/// One of MLX's ways to quantize.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    #[default]
    Affine,
    Mxfp4,
    Mxfp8,
    Nvfp4,
}

/// A mode, with a width and a group size that it supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantization {
    mode: Mode,
    bits: u8,
    group: usize,
}

impl Quantization {
    /// What mlx-lm gives a router.
    const ROUTER: Self = Self { mode: Mode::Affine, bits: 8, group: 64 };

    /// Where `bits` or `group` is not given, it is the mode's usual one.
    pub fn new(mode: Mode, bits: Option<u8>, group: Option<usize>) -> Result<Self> {
        let (widths, groups, usual): (&[u8], &[usize], _) = match mode {
            Mode::Affine => (&AFFINE_BITS, &AFFINE_GROUPS, (4, 64)),
            Mode::Mxfp4 => (&[4], &[32], (4, 32)),
            Mode::Mxfp8 => (&[8], &[32], (8, 32)),
            Mode::Nvfp4 => (&[4], &[16], (4, 16)),
        };
        let (bits, group) = (bits.unwrap_or(usual.0), group.unwrap_or(usual.1));
        ensure!(widths.contains(&bits), "{mode} can't have {bits} bits; use one of {widths:?}");
        ensure!(groups.contains(&group), "{mode} can't have a group size of {group}; use one of {groups:?}");
        Ok(Self { mode, bits, group })
    }

    /// Affine, in groups of 64.
    pub fn affine(bits: u8) -> Result<Self> {
        Self::new(Mode::Affine, Some(bits), None)
    }

    /// The setting that gives `format`, if MLX has that format.
    fn of(format: Quantized) -> Option<Self> {
        let settings = Mode::ALL
            .into_iter()
            .map(|mode| Self::new(mode, Some(format.code.bits() as u8), Some(format.group)));
        let dtype = if let ScaleType::Float(dtype) = format.scale { dtype } else { DType::F32 };
        settings.flatten().find(|setting| setting.format(format.group, dtype) == Some(format))
    }

    /// The format of a matrix `cols` wide, unless its rows are no whole number of groups. Affine scales
    /// take `dtype`.
    pub(crate) fn format(self, cols: usize, dtype: DType) -> Option<Quantized> {
        let (code, scale) = match self.mode {
            Mode::Affine => (Code::Affine(self.bits), ScaleType::Float(dtype)),
            Mode::Mxfp4 => (Code::E2m1, ScaleType::E8m0),
            Mode::Mxfp8 => (Code::E4m3, ScaleType::E8m0),
            Mode::Nvfp4 => (Code::E2m1, ScaleType::E4m3),
        };
        cols.is_multiple_of(self.group).then_some(Quantized { code, group: self.group, scale })
    }

    /// The format that a weight stored as `from` should take, if that is a change. Nothing gains bits.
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

/// A weight that quantizes the rows of `source` as they are read.
pub(crate) fn lazily(source: Weight, target: Quantized) -> Weight {
    /// Source rows are read about this many values at a time, so that they stay in the cache.
    const RUN_VALUES: usize = 1 << 15;
    let (name, rows, cols) = (source.name.clone(), source.rows, source.cols);
    let run = RUN_VALUES.div_ceil(cols);
    Weight::new(&name, rows, cols, Format::Quantized(target), move |rows: Range<usize>, out: &mut Slab| {
        let (mut slab, mut values) = (Slab::empty(source.format, cols), vec![0.0; cols]);
        for start in rows.clone().step_by(run) {
            slab.clear();
            source.read_into(start..rows.end.min(start + run), &mut slab)?;
            for row in 0..slab.rows() {
                encode::decode_row(&slab, row, &mut values);
                encode::append_row(&values, source.format, target, out)
                    .with_context(|| format!("can't quantize the tensor `{}`", source.name))?;
            }
        }
        Ok(())
    })
}

impl Mode {
    const ALL: [Self; 4] = [Self::Affine, Self::Mxfp4, Self::Mxfp8, Self::Nvfp4];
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
