//! Matrices packed by [AWQ](https://arxiv.org/abs/2306.00978), [GPTQ](https://arxiv.org/abs/2210.17323) and
//! [compressed-tensors](https://github.com/vllm-project/compressed-tensors).
//!
//! Each value is `scale * (code - zero)`, which is the affine format with a bias of `-scale * zero`.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use celer_core::{DType, Format, Slab, Weight};
use safetensors::Dtype;

use super::gptq::{Encoding, Writer};
use super::group_index::{sort_codes, sorting_order};
use super::method::Method;
use super::settings::Setting;
use super::wanted::Wanted;
use super::words::{AWQ_BITS, AWQ_ROWS_PER_WORD, WORD_BITS, WORD_BYTES, WORD_TYPES, awq_field};
use super::zero_points::{Grid, Packing, ZeroPoints};
use crate::files::Tensor;
use crate::names::module_of;
use crate::quantization::AFFINE_BITS;
use crate::quantization::supported_group;
use crate::reorder::Reordered;

/// GPTQ's writers disagree on how to lay out codes of any other width.
const GPTQ_BITS: [usize; 4] = [2, 3, 4, 8];

/// How the codes and the scales are stored.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Layout {
    /// The codes are `[cols, rows / 8]` words in [AWQ's order](awq_field), and the scales are
    /// `[groups, rows]`.
    Awq,
    /// Each stored column of words is one row's bit stream, and the scales are `[groups, rows]`.
    Gptq,
    /// Each stored row of words is one row's bit stream, as in MLX, and the scales are `[rows, groups]`.
    Compressed,
}

/// The tensors of one matrix, with their shapes checked.
struct Packed {
    layout: Layout,
    grid: Grid,
    cols: usize,
    codes: Tensor,
    scales: Tensor,
    /// Without them, zero is the middle code.
    zeros: Option<ZeroPoints>,
}

/// Loads a module that has a `qweight`, as AWQ and GPTQ write it.
pub(super) fn load_transposed(wanted: &Wanted, method: &Method) -> Result<Reordered> {
    let Wanted { rows, cols, .. } = *wanted;
    let codes = wanted.take("qweight")?;
    let scales = wanted.take("scales")?;
    let setting = method.setting(module_of(wanted.name))?;
    let symmetric = setting.is_some_and(|setting| setting.symmetric);
    codes.expect_type(&WORD_TYPES)?;
    let packed = match *method {
        Method::Awq { has_zeros, .. } => {
            codes.expect_shape(&[cols, rows / AWQ_ROWS_PER_WORD])?;
            let grid = transposed_grid(wanted, &codes, &scales, AWQ_BITS)?;
            let zeros = unless_centred(wanted.take_if(has_zeros, "qzeros")?, Packing::Awq, grid, symmetric)?;
            Packed { layout: Layout::Awq, grid, cols, codes, scales, zeros }
        }
        Method::Gptq { writer, .. } => {
            let bits = bits_of(&codes, codes.shape.first().copied(), wanted)?;
            ensure!(
                GPTQ_BITS.contains(&bits),
                "{codes} has codes of {bits} bits, and GPTQ's must have 2, 3, 4 or 8"
            );
            codes.expect_shape(&[cols * bits / WORD_BITS, rows])?;
            let grid = transposed_grid(wanted, &codes, &scales, bits)?;
            let zeros = gptq_zeros(wanted.take("qzeros")?, writer, grid, symmetric)?;
            Packed { layout: Layout::Gptq, grid, cols, codes, scales, zeros }
        }
        _ => bail!("{codes} is packed, but the config's `quantization_config` names neither awq nor gptq"),
    };
    packed.into_weight(wanted, "g_idx", setting)
}

/// Checks the scales of an AWQ or GPTQ matrix, and that each group's zero points fill whole words.
fn transposed_grid(wanted: &Wanted, codes: &Tensor, scales: &Tensor, bits: usize) -> Result<Grid> {
    let rows = wanted.rows;
    let groups = scales.shape.first().copied().unwrap_or(1);
    ensure!((rows * bits).is_multiple_of(WORD_BITS), codes.mismatch(wanted.shape));
    scales.expect_shape(&[groups, rows])?;
    Ok(Grid { rows, groups, bits })
}

/// Loads a module that has a `weight_packed`, as compressed-tensors writes it.
pub(super) fn load_compressed(wanted: &Wanted, codes: Tensor, method: &Method) -> Result<Reordered> {
    let Wanted { rows, cols, .. } = *wanted;
    let scales = wanted.take("weight_scale")?;
    let setting = method.setting(module_of(wanted.name))?;
    let symmetric = setting.is_none_or(|setting| setting.symmetric);
    let zeros = wanted.take_if(!symmetric, "weight_zero_point")?;

    codes.expect_type(&WORD_TYPES)?;
    let grid = Grid { rows, groups: scales.width(), bits: bits_of(&codes, Some(codes.width()), wanted)? };
    codes.expect_shape(&wanted.shape_with(cols * grid.bits / WORD_BITS))?;
    scales.expect_shape(&wanted.shape_with(grid.groups))?;

    let is_signed = zeros.as_ref().is_some_and(|zeros| zeros.dtype == Dtype::I8);
    let packing = if is_signed { Packing::Signed } else { Packing::Compressed };
    let zeros = unless_centred(zeros, packing, grid, symmetric)?;
    let packed = Packed { layout: Layout::Compressed, grid, cols, codes, scales, zeros };
    packed.into_weight(wanted, "weight_g_idx", setting)
}

/// A matrix's zero points, unless it is symmetric and they bear that out.
fn unless_centred(
    zeros: Option<Tensor>,
    packing: Packing,
    grid: Grid,
    symmetric: bool,
) -> Result<Option<ZeroPoints>> {
    let Some(zeros) = zeros else { return Ok(None) };
    let zeros = ZeroPoints::new(zeros, packing, grid)?;
    if symmetric && zeros.are_centred() { Ok(None) } else { Ok(Some(zeros)) }
}

/// Like [`unless_centred`], in the encoding of the program that wrote the zero points.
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
fn bits_of(codes: &Tensor, row_words: Option<usize>, wanted: &Wanted) -> Result<usize> {
    let row_bits = row_words.and_then(|words| words.checked_mul(WORD_BITS));
    let mut widths = AFFINE_BITS.into_iter().map(usize::from);
    widths.find(|bits| row_bits == Some(wanted.cols * bits)).ok_or_else(|| codes.mismatch(wanted.shape))
}

impl Packed {
    /// `group_index` names the optional tensor that says which group each column is in.
    fn into_weight(self, wanted: &Wanted, group_index: &str, setting: Option<Setting>) -> Result<Reordered> {
        let Grid { rows, groups, bits } = self.grid;
        let cols = self.cols;
        let bad_groups = || {
            format!("{} has {groups} groups to {cols} values; each must hold a multiple of 32", self.scales)
        };
        let stored_group = self.stored_group(setting).with_context(bad_groups)?;
        let group = supported_group(stored_group, cols).with_context(bad_groups)?;
        let order = match wanted.optional(group_index) {
            Some(group_index) => sorting_order(&group_index, cols, stored_group)?,
            None => None,
        };
        let orders = Vec::from_iter(order.clone());

        // A 16-bit scale times the middle code, which is a power of two, is exact. Times any other code, it
        // needs f32.
        let stored_type = self.scales.float_type()?;
        let dtype = if self.zeros.is_none() { stored_type } else { DType::F32 };
        let format = Format::affine(bits as u8, group, dtype);
        let weight =
            Weight::new(wanted.name, rows, cols, format, move |rows: Range<usize>, out: &mut Slab| {
                let start = out.codes.len();
                self.append_codes(&rows, &mut out.codes);
                if let Some(order) = &order {
                    sort_codes(&mut out.codes[start..], bits, order);
                }
                let scales = self.scales.bytes();
                let zero_at = self.zeros.as_ref().map(ZeroPoints::reader);
                for row in rows {
                    for first_col in (0..cols).step_by(group) {
                        let source_group = first_col / stored_group;
                        let scale = stored_type.read(scales, self.scale_index(row, source_group));
                        let zero =
                            zero_at.as_ref().map_or(self.grid.middle(), |zero_at| zero_at(row, source_group));
                        dtype.push(&mut out.scales, scale);
                        dtype.push(&mut out.biases, -scale * f32::from(zero));
                    }
                }
                Ok(())
            });
        Ok(Reordered { weight, orders })
    }

    /// How many values share a stored scale. Only the config can tell that a row's last group is short.
    fn stored_group(&self, setting: Option<Setting>) -> Option<usize> {
        let groups = self.grid.groups;
        if let Some(stated) = setting.and_then(|setting| setting.group)
            && self.cols.div_ceil(stated) == groups
        {
            return Some(stated.min(self.cols));
        }
        self.cols.checked_div(groups).filter(|group| group * groups == self.cols)
    }

    fn scale_index(&self, row: usize, group: usize) -> usize {
        match self.layout {
            Layout::Awq | Layout::Gptq => group * self.grid.rows + row,
            Layout::Compressed => row * self.grid.groups + group,
        }
    }

    fn row_bytes(&self) -> usize {
        self.cols * self.grid.bits / 8
    }

    /// Appends the bit streams of some rows.
    fn append_codes(&self, rows: &Range<usize>, out: &mut Vec<u8>) {
        if self.layout == Layout::Compressed {
            return self.codes.append_rows(rows, self.row_bytes(), out);
        }
        let start = out.len();
        out.resize(start + rows.len() * self.row_bytes(), 0);
        if self.layout == Layout::Awq {
            self.gather_awq(rows, &mut out[start..]);
        } else {
            self.gather_gptq(rows, &mut out[start..]);
        }
    }

    /// Each stored row holds one column of the matrix, so two of them give one byte of every row.
    fn gather_awq(&self, rows: &Range<usize>, out: &mut [u8]) {
        let (words, _) = self.codes.bytes().as_chunks::<WORD_BYTES>();
        let column_words = self.grid.rows / AWQ_ROWS_PER_WORD;
        for (byte, two_columns) in words.chunks_exact(2 * column_words).enumerate() {
            let (even_column, odd_column) = two_columns.split_at(column_words);
            for (row, target) in rows.clone().zip(out.chunks_exact_mut(self.row_bytes())) {
                let low = Slab::code_at(&even_column[row / AWQ_ROWS_PER_WORD], AWQ_BITS, awq_field(row));
                let high = Slab::code_at(&odd_column[row / AWQ_ROWS_PER_WORD], AWQ_BITS, awq_field(row));
                target[byte] = low | (high << AWQ_BITS);
            }
        }
    }

    /// Each stored row holds one word of every row of the matrix.
    fn gather_gptq(&self, rows: &Range<usize>, out: &mut [u8]) {
        let (words, _) = self.codes.bytes().as_chunks::<WORD_BYTES>();
        for (word, stored) in words.chunks_exact(self.grid.rows).enumerate() {
            for (source, target) in stored[rows.clone()].iter().zip(out.chunks_exact_mut(self.row_bytes())) {
                let (target_words, _) = target.as_chunks_mut();
                target_words[word] = *source;
            }
        }
    }
}
