//! A tensor in either kind of file.

use std::fmt;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};

use super::Tensor;

pub(crate) enum Stored {
    Safetensors(Tensor),
    Gguf(celer_gguf::Tensor),
}

impl Stored {
    /// Its name as the file spells it.
    pub(crate) fn name(&self) -> &str {
        match self {
            Self::Safetensors(tensor) => &tensor.name,
            Self::Gguf(tensor) => tensor.name(),
        }
    }

    pub(crate) fn shape(&self) -> &[usize] {
        match self {
            Self::Safetensors(tensor) => &tensor.shape,
            Self::Gguf(tensor) => &tensor.shape,
        }
    }

    pub(super) fn path(&self) -> &Path {
        match self {
            Self::Safetensors(tensor) => &tensor.path,
            Self::Gguf(tensor) => &tensor.path,
        }
    }

    pub(crate) fn is_zero(&self) -> bool {
        match self {
            Self::Safetensors(tensor) => tensor.bytes().iter().all(|&byte| byte == 0),
            Self::Gguf(tensor) => {
                tensor.setting().is_ok_and(|values| values.iter().all(|&value| value == 0.0))
            }
        }
    }
}

impl fmt::Display for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Safetensors(tensor) => tensor.fmt(f),
            Self::Gguf(tensor) => tensor.fmt(f),
        }
    }
}

/// Axes of length one don't count, as libraries disagree on where they go.
pub(crate) fn expect_shape(tensor: &impl fmt::Display, shape: &[usize], expected: &[usize]) -> Result<()> {
    let is_real = |length: &&usize| **length != 1;
    ensure!(
        shape.iter().filter(is_real).eq(expected.iter().filter(is_real)),
        mismatch(tensor, shape, expected)
    );
    Ok(())
}

pub(super) fn mismatch(tensor: &impl fmt::Display, shape: &[usize], expected: &[usize]) -> anyhow::Error {
    anyhow!(
        "{tensor} has the shape {shape:?}, but the config calls for {expected:?}; check that the two belong together"
    )
}
