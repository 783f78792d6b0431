//! FP8 matrices, with a scale for each block, each row or the whole. The codes stay as they are, and each
//! row gets its own copy of the scales.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use celer_core::{Code, DType, Format, ScaleType, Slab, Weight};
use safetensors::Dtype;

use super::scheme::Method;
use super::{Wanted, supported_group};
use crate::files::Tensor;

pub(super) fn load(wanted: &Wanted, codes: Tensor, method: &Method) -> Result<Weight> {
    codes.expect_shape(wanted.shape)?;
    let (name, cols) = (wanted.name, wanted.cols);
    // Despite the first name, both multiply the codes.
    let scales = wanted.tensors.optional(&format!("{name}_scale_inv"));
    let scales = scales.map_or_else(|| wanted.tensors.take(&format!("{name}_scale")), Ok)?;
    let scale_type = match scales.dtype {
        Dtype::F8_E8M0 | Dtype::U8 => ScaleType::E8m0,
        _ => ScaleType::Float(scales.float_type()?),
    };

    // The rows of one matrix, where the tensor is a stack.
    let each = wanted.shape.iter().rev().nth(1).copied().unwrap_or(1);
    let (matrices, count) = (wanted.rows / each, scales.shape.iter().product::<usize>());
    let stated = if let Method::Fp8 { block } = method { *block } else { None };
    let grid = |[down, across]: [usize; 2]| [each.div_ceil(down), cols.div_ceil(across)];
    let fits = |block: &[usize; 2]| matrices * grid(*block)[0] * grid(*block)[1] == count;
    let block = stated.into_iter().chain([[each, cols], [1, cols], [128, 128]]).find(fits);
    let block = block.ok_or_else(|| scales.mismatch(&grid(stated.unwrap_or([128, 128]))))?;
    let [down, across] = grid(block);
    ensure!(across == 1 || scales.width() == across, scales.mismatch(&[down, across]));
    let group = supported_group(block[1], cols).with_context(|| {
        format!(
            "{codes} has a scale for every {} of {cols} values, and both must be multiples of 32",
            block[1]
        )
    })?;

    let format = Format::quantized(Code::E4m3, group, ScaleType::Float(DType::F32));
    Ok(Weight::new(name, wanted.rows, cols, format, move |rows: Range<usize>, out: &mut Slab| {
        codes.append_rows(&rows, cols, &mut out.codes);
        let scales = scales.bytes();
        for row in rows {
            let first = (row / each * down + row % each / block[0]) * across;
            for col in (0..cols).step_by(group) {
                DType::F32.push(&mut out.scales, scale_type.read(scales, first + col / block[1]));
            }
        }
        Ok(())
    }))
}
