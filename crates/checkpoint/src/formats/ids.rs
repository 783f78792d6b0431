//! Tables of whole numbers, such as each token's experts. They are loaded as f32, which holds any id below 2²⁴.

use anyhow::Result;
use celer_core::{DType, Slab, Weight};
use safetensors::Dtype;

use super::wanted::Wanted;
use crate::files::Tensor;

pub(super) fn load(wanted: &Wanted, tensor: &Tensor) -> Result<Weight> {
    tensor.expect_shape(wanted.shape)?;
    let ids: Vec<f32> = match tensor.dtype {
        Dtype::I64 => tensor.bytes().as_chunks().0.iter().map(|&id| i64::from_le_bytes(id) as f32).collect(),
        _ => tensor.bytes().as_chunks().0.iter().map(|&id| i32::from_le_bytes(id) as f32).collect(),
    };
    Ok(Weight::from_slab(wanted.name, Slab::dense(DType::F32, wanted.cols, &ids)))
}
