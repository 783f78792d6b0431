//! 4-bit floats as NVIDIA's ModelOpt, compressed-tensors and DeepSeek write them: two codes to a byte, the first in
//! its low half, and a one-byte scale for each group.
//!
//! In NVFP4 the whole matrix has one more scale. That is multiplied into each group's, which then takes an f32.

use std::ops::Range;

use anyhow::{Result, ensure};
use celer_core::{Code, DType, Format, ScaleType, Slab, Weight};
use safetensors::Dtype;

use super::wanted::Wanted;
use crate::files::Tensor;
use crate::names::sibling;

pub(super) const NVFP4_GROUP: usize = 16;
pub(super) const MXFP4_GROUP: usize = 32;

/// The format of NVFP4 once it is loaded.
pub(super) const NVFP4: Format = Format::quantized(Code::E2m1, NVFP4_GROUP, ScaleType::Float(DType::F32));

/// Whether a matrix of bytes has the powers of two beside it that DeepSeek's MXFP4 has.
pub(super) fn has_deepseek_scales(wanted: &Wanted) -> bool {
    let names = [sibling(wanted.name, "scale"), format!("{}_scale_inv", wanted.name)];
    let mut found = names.iter().filter_map(|name| wanted.tensors.peek(name));
    found.any(|scales| matches!(scales.dtype, Dtype::F8_E8M0 | Dtype::U8))
}

pub(super) fn load(wanted: &Wanted, codes: Tensor) -> Result<Weight> {
    let Wanted { name, rows, cols, .. } = *wanted;
    let scales = wanted.float_scales()?;
    scales.expect_type(&[Dtype::F8_E4M3, Dtype::U8, Dtype::F8_E8M0])?;
    let is_nvfp4 = scales.dtype == Dtype::F8_E4M3;
    let group = if is_nvfp4 { NVFP4_GROUP } else { MXFP4_GROUP };
    ensure!(cols.is_multiple_of(group), codes.mismatch(wanted.shape));
    codes.expect_shape(&wanted.shape_with(cols / 2))?;
    scales.expect_shape(&wanted.shape_with(cols / group))?;
    if !is_nvfp4 {
        return Ok(wanted.as_stored(Format::MXFP4, vec![codes, scales]));
    }

    let global_scales = global_scales(wanted)?;
    let (matrix_rows, row_groups) = (rows / global_scales.len(), cols / group);
    Ok(Weight::new(name, rows, cols, NVFP4, move |rows: Range<usize>, out: &mut Slab| {
        codes.append_rows(&rows, cols / 2, &mut out.codes);
        let mut stored = Vec::new();
        scales.append_rows(&rows, row_groups, &mut stored);
        for (row, stored) in rows.zip(stored.chunks(row_groups)) {
            let global = global_scales[row / matrix_rows];
            for index in 0..row_groups {
                DType::F32.push(&mut out.scales, ScaleType::E4m3.read(stored, index) * global);
            }
        }
        Ok(())
    }))
}

/// What the whole tensor is multiplied by, or each matrix if it is a stack. compressed-tensors stores the inverse.
fn global_scales(wanted: &Wanted) -> Result<Vec<f32>> {
    let name = wanted.name;
    let (tensor, is_inverse) = match wanted.tensors.optional(&format!("{name}_global_scale")) {
        Some(tensor) => (tensor, true),
        None => (wanted.tensors.take(&format!("{name}_scale_2"))?, false),
    };
    let (dtype, count) = (tensor.float_type()?, tensor.shape.iter().product());
    if count != 1 {
        tensor.expect_shape(&wanted.shape[..wanted.shape.len().saturating_sub(2)])?;
    }
    let stored = (0..count).map(|index| dtype.read(tensor.bytes(), index));
    let scales: Vec<_> = stored.map(|scale| if is_inverse { scale.recip() } else { scale }).collect();
    ensure!(scales.iter().all(|scale| scale.is_finite()), "{tensor} gives a scale that is not finite");
    Ok(scales)
}
