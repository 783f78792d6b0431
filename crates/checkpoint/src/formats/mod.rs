//! The ways in which checkpoints store a matrix, each mapped onto one of core's formats.
//!
//! The tensors that are there, and their shapes, decide a matrix's format. Configs are wrong too often to
//! be asked for more than shapes can't tell.

mod fp8;
mod gptq;
mod integer;
mod mlx;
#[cfg(test)]
mod packers;
mod scheme;
mod settings;
mod zero_points;

use std::ops::Range;

use anyhow::Result;
use celer_core::{Format, Slab, Weight};
use safetensors::Dtype;

pub(crate) use self::scheme::Scheme;
use crate::files::{Tensor, Tensors};
use crate::quantize::AFFINE_GROUPS;

/// A matrix that a model asks for.
struct Wanted<'a> {
    tensors: &'a Tensors,
    name: &'a str,
    /// Its shape when it is not packed.
    shape: &'a [usize],
    rows: usize,
    cols: usize,
}

/// Whether the checkpoint has the tensor `name`, in any format.
pub(crate) fn is_stored(tensors: &Tensors, name: &str) -> bool {
    tensors.has(name) || tensors.has(&sibling(name, "qweight")) || tensors.has(&format!("{name}_packed"))
}

/// The tensor `name`, whose unpacked shape is `shape`, as rows of `cols` values.
pub(crate) fn load(
    tensors: &Tensors,
    scheme: &Scheme,
    name: &str,
    shape: &[usize],
    cols: usize,
) -> Result<Weight> {
    let wanted = Wanted::new(tensors, name, shape, cols);
    if !tensors.has(name) && tensors.has(&sibling(name, "qweight")) {
        return integer::load_transposed(&wanted, &scheme.method);
    }
    if tensors.has(&format!("{name}_packed")) {
        return integer::load_compressed(&wanted, &scheme.method);
    }
    let tensor = tensors.take(name)?;
    match tensor.dtype {
        Dtype::U32 => mlx::load(&wanted, tensor),
        Dtype::U8 if name.ends_with("_blocks") => mlx::load_blocks(&wanted, tensor),
        Dtype::F8_E4M3 => fp8::load(&wanted, tensor, &scheme.method),
        _ => load_dense(tensors, name, shape, cols),
    }
}

/// As [`load`], for a tensor that must hold floats.
pub(crate) fn load_dense(tensors: &Tensors, name: &str, shape: &[usize], cols: usize) -> Result<Weight> {
    let tensor = tensors.take(name)?;
    let format = Format::Dense(tensor.float_type()?);
    tensor.expect_shape(shape)?;
    Ok(Wanted::new(tensors, name, shape, cols).as_stored(format, vec![tensor]))
}

/// The tensor `leaf` of the module that has the tensor `name`.
pub(crate) fn sibling(name: &str, leaf: &str) -> String {
    format!("{}.{leaf}", module_of(name))
}

pub(crate) fn module_of(name: &str) -> &str {
    name.strip_suffix(".weight").unwrap_or(name)
}

/// The largest group that kernels support and that divides a stored one. Its scale is then repeated.
fn supported_group(stored: usize, cols: usize) -> Option<usize> {
    AFFINE_GROUPS.into_iter().rev().find(|&group| stored.is_multiple_of(group) && cols.is_multiple_of(group))
}

impl<'a> Wanted<'a> {
    fn new(tensors: &'a Tensors, name: &'a str, shape: &'a [usize], cols: usize) -> Self {
        Self { tensors, name, shape, rows: shape.iter().product::<usize>() / cols, cols }
    }

    fn take(&self, leaf: &str) -> Result<Tensor> {
        self.tensors.take(&sibling(self.name, leaf))
    }

    fn optional(&self, leaf: &str) -> Option<Tensor> {
        self.tensors.optional(&sibling(self.name, leaf))
    }

    fn take_if(&self, required: bool, leaf: &str) -> Result<Option<Tensor>> {
        if required { self.take(leaf).map(Some) } else { Ok(self.optional(leaf)) }
    }

    /// The shape with another last axis.
    fn shape_with(&self, width: usize) -> Vec<usize> {
        self.shape.iter().rev().skip(1).rev().copied().chain([width]).collect()
    }

    /// A weight whose codes, scales and biases are already laid out as a slab has them.
    fn as_stored(&self, format: Format, parts: Vec<Tensor>) -> Weight {
        let sizes = format.row_parts(self.cols);
        Weight::new(self.name, self.rows, self.cols, format, move |rows: Range<usize>, out: &mut Slab| {
            let targets = [&mut out.codes, &mut out.scales, &mut out.biases];
            for ((part, size), target) in parts.iter().zip(sizes).zip(targets) {
                part.append_rows(&rows, size, target);
            }
            Ok(())
        })
    }
}
