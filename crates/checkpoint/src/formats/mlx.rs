//! MLX's packed layouts, and gpt-oss's blocks, which hold the same bytes as MLX's mxfp4.

use anyhow::{Result, bail, ensure};
use celer_core::{Format, Weight};
use safetensors::Dtype;

use super::Wanted;
use crate::files::Tensor;
use crate::quantize::{AFFINE_BITS, AFFINE_GROUPS};

const BYTES: [Dtype; 3] = [Dtype::U8, Dtype::F8_E8M0, Dtype::F8_E4M3];

pub(super) fn load(wanted: &Wanted, codes: Tensor) -> Result<Weight> {
    let (cols, scales) = (wanted.cols, wanted.take("scales")?);
    if let Some(global) = wanted.optional("global_scale") {
        bail!("{global} is a second level of scales, which is not supported; use a conversion without one");
    }
    let (bits, group) = (codes.width().saturating_mul(32) / cols, cols / scales.width().max(1));
    let format = match (BYTES.contains(&scales.dtype), bits, group) {
        (true, 4, 32) => Some(Format::MXFP4),
        (true, 8, 32) => Some(Format::MXFP8),
        (true, 4, 16) => Some(Format::NVFP4),
        (false, ..=8, _) if AFFINE_BITS.contains(&(bits as u8)) && AFFINE_GROUPS.contains(&group) => {
            Some(Format::affine(bits as u8, group, scales.float_type()?))
        }
        _ => None,
    };
    let whole = wanted.shape.last() == Some(&cols) && cols.is_multiple_of(group);
    let Some(format) = format.filter(|_| whole) else {
        bail!(
            "{codes} has the shape {:?} with scales of {:?}, which is no MLX packing of the {:?} that the config \
             calls for",
            codes.shape,
            scales.shape,
            wanted.shape
        );
    };
    codes.expect_shape(&wanted.shape_with(cols * bits / 32))?;
    scales.expect_shape(&wanted.shape_with(cols / group))?;
    let mut parts = vec![codes, scales];
    if !BYTES.contains(&parts[1].dtype) {
        let biases = wanted.take("biases")?;
        biases.expect_shape(&parts[1].shape)?;
        biases.expect_type(&[parts[1].dtype])?;
        parts.push(biases);
    }
    Ok(wanted.as_stored(format, parts))
}

/// `X_blocks` has 16 bytes for each group of 32 values, and `X_scales` has its exponent.
pub(super) fn load_blocks(wanted: &Wanted, blocks: Tensor) -> Result<Weight> {
    let scales = wanted.tensors.take(&wanted.name.replace("_blocks", "_scales"))?;
    ensure!(wanted.cols.is_multiple_of(32), blocks.mismatch(wanted.shape));
    let groups = wanted.shape_with(wanted.cols / 32);
    blocks.expect_shape(&[&groups[..], &[16]].concat())?;
    scales.expect_shape(&groups)?;
    scales.expect_type(&BYTES[..2])?;
    Ok(wanted.as_stored(Format::MXFP4, vec![blocks, scales]))
}
