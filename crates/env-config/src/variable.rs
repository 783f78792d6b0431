//! What is declared about each variable.

use crate::parser::Parser;
use crate::settings::Settings;
use crate::value::Value;

/// One environment variable. The help, the manual's tables and the checks are all made from these.
#[derive(Clone, Copy, Debug)]
pub struct Variable {
    pub name: &'static str,
    pub group: Group,
    pub stability: Stability,
    pub read: Read,
    /// What holds when it is unset, as Markdown.
    pub default: &'static str,
    /// What it is for, as Markdown.
    pub purpose: &'static str,
    pub(crate) parser: Parser,
    pub(crate) effect: Effect,
}

impl Variable {
    /// The values that it accepts, as Markdown.
    pub fn values(&self) -> String {
        self.parser.values()
    }

    /// The field of [`Settings`] that it acts on, such as `hub.cache`, or else why it has no effect.
    pub fn field(&self) -> Result<&'static str, &'static str> {
        match self.effect {
            Effect::Sets { field, .. } | Effect::Informs { field } => Ok(field),
            Effect::None { reason } => Err(reason),
        }
    }
}

/// How a variable reaches [`Settings`].
#[derive(Clone, Copy, Debug)]
pub(crate) enum Effect {
    /// The field is this variable's setting, so its value in force is read back from there.
    Sets { field: &'static str, in_force: fn(&Settings) -> Option<Value> },
    /// The field is derived from this variable, perhaps with others.
    Informs { field: &'static str },
    /// The name is recognised, and setting it earns a warning.
    None { reason: &'static str },
}

/// A section of the manual.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Group {
    General,
    Fusion,
    Cpu,
    Cuda,
    Hub,
    Proxy,
    RocmGather,
    RocmQmv,
    RocmDequantize,
    RocmGemm,
    RocmDenseMoe,
    RocmDevice,
    RocmLibraries,
}

impl Group {
    pub fn title(self) -> &'static str {
        match self {
            Self::General => "General",
            Self::Fusion => "Fused kernels",
            Self::Cpu => "CPU backend",
            Self::Cuda => "CUDA backend",
            Self::Hub => "Hugging Face",
            Self::Proxy => "Proxy",
            _ => "ROCm backend",
        }
    }

    /// Its part of the section, where that has several.
    pub fn subtitle(self) -> Option<&'static str> {
        Some(match self {
            Self::RocmGather => "MoE gather qmv",
            Self::RocmQmv => "Dense qmv",
            Self::RocmDequantize => "Dequantize + GEMM",
            Self::RocmGemm => "GEMM libraries",
            Self::RocmDenseMoe => "Unquantized MoE",
            Self::RocmDevice => "Allocator and device",
            Self::RocmLibraries => "Finding ROCm",
            _ => return None,
        })
    }
}

/// How far a deployment may rely on a variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stability {
    Stable,
    /// For A/B runs; what it steers may change in any release.
    Tuning,
    /// For tests and bisecting; it may change in any release.
    Debug,
    /// It turns on something that has not been shown to help.
    Experimental,
}

/// When a variable's value is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Read {
    /// Once, as the command starts.
    Start,
    /// At each model load.
    Load,
    Never,
}
