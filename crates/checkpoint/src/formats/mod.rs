//! The ways in which checkpoints store a matrix, each mapped onto one of core's formats.
//!
//! A matrix's format follows from which tensors are there, and from their shapes. Configs are often wrong, so
//! they are asked only for what shapes can't tell.

mod fp4;
mod fp8;
pub(crate) mod gguf;
mod gptq;
mod group_index;
mod ids;
mod integer;
mod method;
mod mlx;
mod modelopt;
#[cfg(test)]
mod packers;
mod scheme;
mod settings;
mod wanted;
mod words;
mod zero_points;

use anyhow::Result;
use celer_core::{Format, Weight};
use safetensors::Dtype;

pub(crate) use self::scheme::Scheme;
use self::wanted::Wanted;
use crate::files::Tensors;
use crate::names::{module_of, sibling};
use crate::reorder::Reordered;

/// Whether the checkpoint has the tensor `name`, in any format.
pub(crate) fn is_stored(tensors: &Tensors, name: &str) -> bool {
    tensors.has(name) || tensors.has(&sibling(name, "qweight")) || tensors.has(&format!("{name}_packed"))
}

/// Loads the tensor `name`, whose unpacked shape is `shape`, as rows of `cols` values.
pub(crate) fn load(
    tensors: &Tensors,
    scheme: &Scheme,
    name: &str,
    shape: &[usize],
    cols: usize,
) -> Result<Reordered> {
    if let Some(tensor) = tensors.in_gguf(name) {
        return gguf::load(tensor, shape, cols);
    }
    let wanted = Wanted::new(tensors, name, shape, cols);
    if !tensors.has(name) && tensors.has(&sibling(name, "qweight")) {
        return integer::load_transposed(&wanted, &scheme.method);
    }
    match tensors.optional(&format!("{name}_packed")) {
        Some(codes) if codes.dtype == Dtype::U8 => return fp4::load(&wanted, codes).map(Reordered::from),
        Some(codes) => return integer::load_compressed(&wanted, codes, &scheme.method),
        None => {}
    }
    let tensor = tensors.take(name)?;
    let weight = match tensor.dtype {
        Dtype::U32 => mlx::load(&wanted, tensor),
        Dtype::U8 if name.ends_with("_blocks") => mlx::load_blocks(&wanted, tensor),
        Dtype::U8 if tensors.has(&format!("{name}_scale_2")) => fp4::load(&wanted, tensor),
        Dtype::U8 | Dtype::I8 if fp4::has_deepseek_scales(&wanted) => fp4::load(&wanted, tensor),
        Dtype::I32 | Dtype::I64 if !name.ends_with(".weight") => ids::load(&wanted, &tensor),
        Dtype::F8_E4M3 => fp8::load(&wanted, tensor, scheme.method.fp8(module_of(name))?),
        _ => load_dense(tensors, name, shape, cols),
    };
    weight.map(Reordered::from)
}

/// Like [`load`], for a tensor that must hold floats.
pub(crate) fn load_dense(tensors: &Tensors, name: &str, shape: &[usize], cols: usize) -> Result<Weight> {
    let tensor = tensors.take(name)?;
    let format = Format::Dense(tensor.float_type()?);
    tensor.expect_shape(shape)?;
    Ok(Wanted::new(tensors, name, shape, cols).as_stored(format, vec![tensor]))
}
