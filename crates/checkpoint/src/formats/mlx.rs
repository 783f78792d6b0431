//! MLX's packed layouts, and gpt-oss's blocks, whose bytes are laid out as in MLX's mxfp4.

use anyhow::{Result, bail, ensure};
use celer_core::{Format, Weight};
use safetensors::Dtype;

use super::wanted::Wanted;
use super::words::WORD_BITS;
use crate::files::Tensor;
use crate::quantization::{AFFINE_BITS, AFFINE_GROUPS};

/// The types under which the one-byte scales of the float formats are stored.
const BYTE_SCALES: [Dtype; 3] = [Dtype::U8, Dtype::F8_E8M0, Dtype::F8_E4M3];

/// The values in one of gpt-oss's blocks.
const BLOCK_VALUES: usize = 32;
const BLOCK_BYTES: usize = 16;

pub(super) fn load(wanted: &Wanted, codes: Tensor) -> Result<Weight> {
    let cols = wanted.cols;
    let scales = wanted.take("scales")?;
    if let Some(global) = wanted.optional("global_scale") {
        bail!("{global} is a second level of scales, which is not supported; use a conversion without one");
    }
    let bits = codes.width().saturating_mul(WORD_BITS) / cols;
    let group = cols / scales.width().max(1);
    let is_affine = !BYTE_SCALES.contains(&scales.dtype);
    let format = if is_affine { affine_format(bits, group, &scales)? } else { float_format(bits, group) };
    let has_whole_groups = wanted.shape.last() == Some(&cols) && cols.is_multiple_of(group);
    let Some(format) = format.filter(|_| has_whole_groups) else {
        bail!(
            "{codes} has the shape {:?} with scales of {:?}, which is no MLX packing of the {:?} that the config \
             calls for",
            codes.shape,
            scales.shape,
            wanted.shape
        );
    };
    codes.expect_shape(&wanted.shape_with(cols * bits / WORD_BITS))?;
    scales.expect_shape(&wanted.shape_with(cols / group))?;
    if !is_affine {
        return Ok(wanted.as_stored(format, vec![codes, scales]));
    }
    let biases = wanted.take("biases")?;
    biases.expect_shape(&scales.shape)?;
    biases.expect_type(&[scales.dtype])?;
    Ok(wanted.as_stored(format, vec![codes, scales, biases]))
}

fn affine_format(bits: usize, group: usize, scales: &Tensor) -> Result<Option<Format>> {
    match u8::try_from(bits) {
        Ok(bits) if AFFINE_BITS.contains(&bits) && AFFINE_GROUPS.contains(&group) => {
            Ok(Some(Format::affine(bits, group, scales.float_type()?)))
        }
        _ => Ok(None),
    }
}

fn float_format(bits: usize, group: usize) -> Option<Format> {
    match bits {
        4 if group == 32 => Some(Format::MXFP4),
        4 if group == 16 => Some(Format::NVFP4),
        8 if group == 32 => Some(Format::MXFP8),
        _ => None,
    }
}

/// Loads gpt-oss's `X_blocks`, with the exponent of each block from `X_scales`.
pub(super) fn load_blocks(wanted: &Wanted, blocks: Tensor) -> Result<Weight> {
    let scales = wanted.tensors.take(&wanted.name.replace("_blocks", "_scales"))?;
    ensure!(wanted.cols.is_multiple_of(BLOCK_VALUES), blocks.mismatch(wanted.shape));
    let scales_shape = wanted.shape_with(wanted.cols / BLOCK_VALUES);
    blocks.expect_shape(&[&scales_shape[..], &[BLOCK_BYTES]].concat())?;
    scales.expect_shape(&scales_shape)?;
    scales.expect_type(&[Dtype::U8, Dtype::F8_E8M0])?;
    Ok(wanted.as_stored(Format::MXFP4, vec![blocks, scales]))
}
