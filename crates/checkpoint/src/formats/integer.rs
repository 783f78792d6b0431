//! AWQ, GPTQ and compressed-tensors matrices. Each value is `scale * (code - zero)`, which is the affine
//! format with a bias of `-scale * zero`.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use celer_core::{DType, Format, Slab, Weight};
use safetensors::Dtype;

use super::gptq::{Encoding, Writer};
use super::scheme::Method;
use super::settings::Setting;
use super::zero_points::{Grid, Packing, ZeroPoints};
use super::{Wanted, module_of, supported_group};
use crate::files::Tensor;
use crate::quantize::AFFINE_BITS;

pub(super) const WORDS: [Dtype; 2] = [Dtype::I32, Dtype::U32];

/// GPTQ's writers disagree on how to lay out codes of any other width.
const GPTQ_BITS: [usize; 4] = [2, 3, 4, 8];

/// Where AWQ puts each of eight neighbouring rows within a word.
pub(super) const AWQ_ORDER: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// How the codes are stored.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Layout {
    /// `[cols, rows / 8]`, in [`AWQ_ORDER`].
    Awq,
    /// Each column is one row's bit stream.
    Gptq,
    /// As MLX has them.
    Compressed,
}

struct Packed {
    layout: Layout,
    grid: Grid,
    cols: usize,
    codes: Tensor,
    scales: Tensor,
    /// Without them, zero is the middle code.
    zeros: Option<ZeroPoints>,
}

/// A module with a `qweight`.
pub(super) fn load_transposed(wanted: &Wanted, method: &Method) -> Result<Weight> {
    let (rows, cols) = (wanted.rows, wanted.cols);
    let (codes, scales) = (wanted.take("qweight")?, wanted.take("scales")?);
    let setting = method.setting(module_of(wanted.name))?;
    let symmetric = setting.is_some_and(|setting| setting.symmetric);
    let groups = scales.shape.first().copied().unwrap_or(1);
    let grid_of = |bits: usize| {
        ensure!((rows * bits).is_multiple_of(32), codes.mismatch(wanted.shape));
        scales.expect_shape(&[groups, rows]).map(|()| Grid { rows, groups, bits })
    };
    codes.expect_type(&WORDS)?;
    let (layout, grid, zeros) = match *method {
        Method::Awq { has_zeros, .. } => {
            codes.expect_shape(&[cols, rows / 8])?;
            let grid = grid_of(4)?;
            let zeros = wanted.take_if(has_zeros, "qzeros")?;
            (Layout::Awq, grid, unless_centred(zeros, Packing::Awq, grid, symmetric)?)
        }
        Method::Gptq { writer, .. } => {
            let bits = bits_of(&codes, codes.shape.first().copied(), wanted)?;
            ensure!(
                GPTQ_BITS.contains(&bits),
                "{codes} has codes of {bits} bits, and GPTQ's must have 2, 3, 4 or 8"
            );
            codes.expect_shape(&[cols * bits / 32, rows])?;
            let grid = grid_of(bits)?;
            (Layout::Gptq, grid, gptq_zeros(wanted.take("qzeros")?, writer, grid, symmetric)?)
        }
        _ => bail!("{codes} is packed, but the config's `quantization_config` names neither awq nor gptq"),
    };
    Packed { layout, grid, cols, codes, scales, zeros }.into_weight(wanted, "g_idx", setting)
}

/// A module with a `weight_packed`.
pub(super) fn load_compressed(wanted: &Wanted, method: &Method) -> Result<Weight> {
    let (rows, cols) = (wanted.rows, wanted.cols);
    let (codes, scales) = (wanted.take("weight_packed")?, wanted.take("weight_scale")?);
    let setting = method.setting(module_of(wanted.name))?;
    let symmetric = setting.is_none_or(|setting| setting.symmetric);
    let zeros = wanted.take_if(!symmetric, "weight_zero_point")?;
    codes.expect_type(&WORDS)?;
    let (bits, groups) = (bits_of(&codes, Some(codes.width()), wanted)?, scales.width());
    codes.expect_shape(&wanted.shape_with(cols * bits / 32))?;
    scales.expect_shape(&wanted.shape_with(groups))?;
    let is_signed = zeros.as_ref().is_some_and(|zeros| zeros.dtype == Dtype::I8);
    let packing = if is_signed { Packing::Signed } else { Packing::Compressed };
    let grid = Grid { rows, groups, bits };
    let zeros = unless_centred(zeros, packing, grid, symmetric)?;
    Packed { layout: Layout::Compressed, grid, cols, codes, scales, zeros }.into_weight(
        wanted,
        "weight_g_idx",
        setting,
    )
}

/// A matrix's zero points, unless it is symmetric and they bear that out.
fn unless_centred(
    zeros: Option<Tensor>,
    packing: Packing,
    grid: Grid,
    symmetric: bool,
) -> Result<Option<ZeroPoints>> {
    let zeros = zeros.map(|zeros| ZeroPoints::new(zeros, packing, grid)).transpose()?;
    Ok(zeros.filter(|zeros| !(symmetric && zeros.are_centred())))
}

/// As [`unless_centred`], in the encoding of the program that wrote them.
fn gptq_zeros(zeros: Tensor, writer: Writer, grid: Grid, symmetric: bool) -> Result<Option<ZeroPoints>> {
    let read_as = |encoding| ZeroPoints::new(zeros.clone(), Packing::Gptq(encoding), grid);
    // Symmetric zero points show their own encoding. That matters, since a config may have lost the writer's
    // name, and optimum converts the tensors between the format's versions after it has made the config.
    if symmetric {
        for encoding in Encoding::ALL {
            if read_as(encoding)?.are_centred() {
                return Ok(None);
            }
        }
    }
    let encoding = writer.encoding(grid.bits).with_context(|| {
        format!(
            "{zeros} holds 3-bit zero points, which GPTQModel has stored in two ways, and the version in the \
             config's `meta.quantizer` does not tell which; quantize the model again with a release of it"
        )
    })?;
    read_as(encoding).map(Some)
}

/// The width of a code, given the words that one row takes.
fn bits_of(codes: &Tensor, words: Option<usize>, wanted: &Wanted) -> Result<usize> {
    let fits = |bits: &usize| words.and_then(|words| words.checked_mul(32)) == Some(wanted.cols * bits);
    AFFINE_BITS.into_iter().map(usize::from).find(fits).ok_or_else(|| codes.mismatch(wanted.shape))
}

impl Packed {
    fn into_weight(self, wanted: &Wanted, order: &str, setting: Option<Setting>) -> Result<Weight> {
        let (Grid { rows, groups, bits }, cols) = (self.grid, self.cols);
        let sizes =
            self.stored_group(setting).and_then(|stored| Some((stored, supported_group(stored, cols)?)));
        let (stored_group, group) = sizes.with_context(|| {
            format!("{} has {groups} groups to {cols} values; each must hold a multiple of 32", self.scales)
        })?;
        wanted.optional(order).map_or(Ok(()), |order| expect_in_order(&order, cols, stored_group))?;

        // A 16-bit scale times the middle code, a power of two, is exact. Times any other, it needs f32.
        let stored_type = self.scales.float_type()?;
        let dtype = if self.zeros.is_none() { stored_type } else { DType::F32 };
        let format = Format::affine(bits as u8, group, dtype);
        Ok(Weight::new(wanted.name, rows, cols, format, move |range: Range<usize>, out: &mut Slab| {
            self.append_codes(&range, &mut out.codes);
            let (scales, zero_at) = (self.scales.bytes(), self.zeros.as_ref().map(ZeroPoints::reader));
            for row in range {
                for group in (0..cols).step_by(group).map(|col| col / stored_group) {
                    let at = if self.layout == Layout::Compressed {
                        row * groups + group
                    } else {
                        group * rows + row
                    };
                    let scale = stored_type.read(scales, at);
                    let zero = zero_at.as_ref().map_or(self.grid.middle(), |zero_at| zero_at(row, group));
                    dtype.push(&mut out.scales, scale);
                    dtype.push(&mut out.biases, -scale * f32::from(zero));
                }
            }
            Ok(())
        }))
    }

    /// The values that share a stored scale. Only the config can tell that a row's last group is short.
    fn stored_group(&self, setting: Option<Setting>) -> Option<usize> {
        let (groups, cols) = (self.grid.groups, self.cols);
        let stated =
            setting.and_then(|setting| setting.group).filter(|&group| cols.div_ceil(group) == groups);
        let even = cols.checked_div(groups).filter(|group| group * groups == cols);
        stated.map(|group| group.min(cols)).or(even)
    }

    fn append_codes(&self, range: &Range<usize>, out: &mut Vec<u8>) {
        let (start, rows, row_bytes) = (out.len(), self.grid.rows, self.cols * self.grid.bits / 8);
        if self.layout == Layout::Compressed {
            return self.codes.append_rows(range, row_bytes, out);
        }
        out.resize(start + range.len() * row_bytes, 0);
        let (out, words) = (&mut out[start..], self.codes.bytes().as_chunks::<4>().0);
        if self.layout == Layout::Awq {
            // Two stored rows give one byte of every row.
            for (byte, pair) in words.chunks_exact(rows / 4).enumerate() {
                let (even, odd) = pair.split_at(rows / 8);
                for (row, target) in range.clone().zip(out.chunks_exact_mut(row_bytes)) {
                    let code = |words: &[[u8; 4]]| Slab::code_at(&words[row / 8], 4, AWQ_ORDER[row % 8]);
                    target[byte] = code(even) | code(odd) << 4;
                }
            }
        } else {
            for (word, stored) in words.chunks_exact(rows).enumerate() {
                for (source, target) in stored[range.clone()].iter().zip(out.chunks_exact_mut(row_bytes)) {
                    target.as_chunks_mut().0[word] = *source;
                }
            }
        }
    }
}

/// Refuses groups whose members are scattered over a row.
fn expect_in_order(order: &Tensor, cols: usize, group: usize) -> Result<()> {
    order.expect_type(&WORDS)?;
    order.expect_shape(&[cols])?;
    let groups = order.bytes().as_chunks().0.iter().map(|&word| u32::from_le_bytes(word) as usize);
    ensure!(
        groups.eq((0..cols).map(|col| col / group)),
        "{order} scatters each group over a row (`desc_act` or `actorder`), which is not supported; use a \
         release without it, or quantize the original model"
    );
    Ok(())
}
