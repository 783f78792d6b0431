//! FP8 matrices, with a scale for each block, for each row or for the whole matrix.
//!
//! The codes stay as they are, and each row gets its own copy of the scales. Block scales are described in
//! the [DeepSeek-V3 report](https://arxiv.org/abs/2412.19437).

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use celer_core::{Code, DType, Format, ScaleType, Slab, Weight};
use safetensors::Dtype;

use super::wanted::Wanted;
use crate::files::Tensor;
use crate::quantization::supported_group;

/// The block that is assumed when neither the config nor the number of scales says otherwise.
const USUAL_BLOCK: BlockSize = BlockSize { rows: 128, cols: 128 };

/// What a config says about an FP8 matrix.
#[derive(Clone, Copy, Default)]
pub(super) struct Fp8Setting {
    pub(super) block: Option<BlockSize>,
    pub(super) fp8_inputs: bool,
}

/// The part of an FP8 matrix that shares one scale.
#[derive(Clone, Copy)]
pub(super) struct BlockSize {
    pub(super) rows: usize,
    pub(super) cols: usize,
}

/// The scales of one matrix, which has one for each block.
#[derive(Clone, Copy)]
struct ScaleGrid {
    block: BlockSize,
    down: usize,
    across: usize,
}

impl ScaleGrid {
    fn new(matrix: BlockSize, block: BlockSize) -> Self {
        Self { block, down: matrix.rows.div_ceil(block.rows), across: matrix.cols.div_ceil(block.cols) }
    }

    fn shape(self) -> [usize; 2] {
        [self.down, self.across]
    }
}

/// The format that a matrix has once it is loaded.
pub(super) fn format(group: usize, setting: Fp8Setting) -> Format {
    match setting.fp8_inputs {
        true => Format::fp8(group, DType::F32),
        false => Format::quantized(Code::E4m3, group, ScaleType::Float(DType::F32)),
    }
}

pub(super) fn load(wanted: &Wanted, codes: Tensor, setting: Fp8Setting) -> Result<Weight> {
    codes.expect_shape(wanted.shape)?;
    let Wanted { name, cols, .. } = *wanted;
    let scales = wanted.float_scales()?;
    let scale_type = match scales.dtype {
        Dtype::F8_E8M0 | Dtype::U8 => ScaleType::E8m0,
        _ => ScaleType::Float(scales.float_type()?),
    };

    // The tensor may be a stack of matrices, such as a layer's experts.
    let matrix_rows = if let [.., rows, _] = *wanted.shape { rows } else { 1 };
    let grid =
        find_grid(&scales, wanted.rows / matrix_rows, BlockSize { rows: matrix_rows, cols }, setting.block)?;
    let group = supported_group(grid.block.cols, cols).with_context(|| {
        format!(
            "{codes} has a scale for every {} of {cols} values, and both must be multiples of 32",
            grid.block.cols
        )
    })?;

    let format = format(group, setting);
    Ok(Weight::new(name, wanted.rows, cols, format, move |rows: Range<usize>, out: &mut Slab| {
        codes.append_rows(&rows, cols, &mut out.codes);
        let scales = scales.bytes();
        for row in rows {
            let matrix = row / matrix_rows;
            let scale_row = matrix * grid.down + row % matrix_rows / grid.block.rows;
            for col in (0..cols).step_by(group) {
                let scale = scale_type.read(scales, scale_row * grid.across + col / grid.block.cols);
                DType::F32.push(&mut out.scales, scale);
            }
        }
        Ok(())
    }))
}

/// The first of the likely block sizes that accounts for the number of scales in a stack of `matrices`.
fn find_grid(
    scales: &Tensor,
    matrices: usize,
    matrix: BlockSize,
    stated: Option<BlockSize>,
) -> Result<ScaleGrid> {
    let count: usize = scales.shape.iter().product();
    let one_row = BlockSize { rows: 1, cols: matrix.cols };
    for block in stated.into_iter().chain([matrix, one_row, USUAL_BLOCK]) {
        let grid = ScaleGrid::new(matrix, block);
        if matrices * grid.down * grid.across == count {
            ensure!(grid.across == 1 || scales.width() == grid.across, scales.mismatch(&grid.shape()));
            return Ok(grid);
        }
    }
    Err(scales.mismatch(&ScaleGrid::new(matrix, stated.unwrap_or(USUAL_BLOCK)).shape()))
}
