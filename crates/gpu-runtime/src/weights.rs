//! Which weights a GPU can hold, and the table that keeps each of them there only once.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use celer_core::ops::RmsNorm;
use celer_core::{DType, Format, Module, Param, Support, Weight};

/// Kernels decode this many weights of a row at a time, with one scale.
const DECODED_RUN: usize = 16;

/// Declines a weight whose format no GPU kernel reads.
pub fn supports_format(weight: &Weight) -> Support {
    let is_readable = match weight.format {
        Format::Dense(dtype) => dtype != DType::U32,
        Format::Quantized(quantized) => {
            quantized.group.is_multiple_of(DECODED_RUN) && matches!(quantized.code.bits(), 2..=6 | 8)
        }
    };
    ensure!(is_readable, "no kernel reads {}", weight.format);
    Ok(())
}

/// A norm's gain with its offset added, which is how kernels take it.
pub fn whole_gain(module: &Module, norm: RmsNorm) -> Result<Vec<f32>> {
    Ok(module.weight(norm.gain)?.to_f32()?.iter().map(|gain| norm.offset + gain).collect())
}

/// What a program has put on the device, so that all its calls and graphs share one copy.
///
/// `C` is a backend's handle to a short list of floats, such as a bias or RoPE's frequencies. `M` is its handle to
/// a packed matrix.
pub struct WeightTable<C, M> {
    /// By the floats' bits, since equal lists often come from different weights.
    constants: HashMap<Vec<u32>, C>,
    /// By weight, and by the number of matrices that it is cut into.
    matrices: HashMap<(Param, usize), M>,
}

impl<C, M> Default for WeightTable<C, M> {
    fn default() -> Self {
        Self { constants: HashMap::new(), matrices: HashMap::new() }
    }
}

impl<C: Clone, M: Clone> WeightTable<C, M> {
    /// The handle to these values. `place` makes it, the first time.
    pub fn constant<E>(&mut self, values: &[f32], place: impl FnOnce() -> Result<C, E>) -> Result<C, E> {
        let bits: &[u32] = bytemuck::cast_slice(values);
        if let Some(constant) = self.constants.get(bits) {
            return Ok(constant.clone());
        }
        let constant = place()?;
        self.constants.insert(bits.to_vec(), constant.clone());
        Ok(constant)
    }

    /// The handle to a weight as a stack of `count` matrices. `place` makes it, the first time.
    pub fn matrix(&mut self, param: Param, count: usize, place: impl FnOnce() -> Result<M>) -> Result<M> {
        if let Some(matrix) = self.matrices.get(&(param, count)) {
            return Ok(matrix.clone());
        }
        let matrix = place()?;
        self.matrices.insert((param, count), matrix.clone());
        Ok(matrix)
    }

    /// Each constant's bits, with its handle.
    pub fn constants(&self) -> impl Iterator<Item = (&[u32], &C)> {
        self.constants.iter().map(|(bits, constant)| (&bits[..], constant))
    }

    pub fn matrices(&self) -> impl Iterator<Item = &M> {
        self.matrices.values()
    }
}
