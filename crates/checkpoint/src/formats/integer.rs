//! AWQ, GPTQ and compressed-tensors matrices. Each value is `scale * (code - zero)`, which is the affine
//! format with a bias of `-scale * zero`.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use celer_core::{DType, Format, Slab, Weight};
use safetensors::Dtype;

use super::scheme::Method;
use super::{Wanted, module_of, supported_group};
use crate::files::Tensor;
use crate::quantize::AFFINE_BITS;

const WORDS: [Dtype; 2] = [Dtype::I32, Dtype::U32];

/// Where AWQ puts each of eight neighbouring rows within a word.
const AWQ_ORDER: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Layout {
    /// Codes are `[cols, rows / 8]` and zeros `[groups, rows / 8]`, both in [`AWQ_ORDER`].
    Awq,
    /// Each column of the codes is one row's bit stream. Zeros are a bit stream for each group, and the
    /// first version of the format stores each less one.
    Gptq { zero_offset: u8 },
    /// Codes are as MLX has them. Each column of the zeros is one group's bit stream.
    Compressed,
}

struct Packed {
    layout: Layout,
    rows: usize,
    cols: usize,
    bits: usize,
    groups: usize,
    codes: Tensor,
    scales: Tensor,
    /// Without them, zero is the middle code.
    zeros: Option<Tensor>,
}

/// A module with a `qweight`.
pub(super) fn load_transposed(wanted: &Wanted, method: &Method) -> Result<Weight> {
    let (rows, cols) = (wanted.rows, wanted.cols);
    let (codes, scales) = (wanted.take("qweight")?, wanted.take("scales")?);
    let zeros = wanted.take_if(!matches!(method, Method::Awq { has_zeros: false, .. }), "qzeros")?;
    let (layout, bits, symmetric) = match *method {
        Method::Awq { has_zeros, .. } => (Layout::Awq, 4, !has_zeros),
        Method::Gptq { zero_offset, symmetric, .. } => {
            (Layout::Gptq { zero_offset }, bits_of(&codes, codes.shape.first().copied(), wanted)?, symmetric)
        }
        _ => bail!("{codes} is packed, but the config's `quantization_config` names neither awq nor gptq"),
    };
    let groups = scales.shape.first().copied().unwrap_or(1);
    ensure!((rows * bits).is_multiple_of(32), codes.mismatch(wanted.shape));
    codes.expect_shape(&if layout == Layout::Awq { [cols, rows / 8] } else { [cols * bits / 32, rows] })?;
    scales.expect_shape(&[groups, rows])?;
    zeros.iter().try_for_each(|zeros| zeros.expect_shape(&[groups, rows * bits / 32]))?;
    Packed { layout, rows, cols, bits, groups, codes, scales, zeros }.into_weight(wanted, "g_idx", symmetric)
}

/// A module with a `weight_packed`.
pub(super) fn load_compressed(wanted: &Wanted, method: &Method) -> Result<Weight> {
    let (rows, cols) = (wanted.rows, wanted.cols);
    let (codes, scales) = (wanted.take("weight_packed")?, wanted.take("weight_scale")?);
    let rule = method.rule_for(module_of(wanted.name));
    let zeros = wanted.take_if(rule.is_some_and(|rule| !rule.symmetric), "weight_zero_point")?;
    wanted.optional("weight_shape");
    codes.expect_type(&WORDS)?;
    let (bits, groups) = (bits_of(&codes, Some(codes.width()), wanted)?, scales.width());
    codes.expect_shape(&wanted.shape_with(cols * bits / 32))?;
    scales.expect_shape(&wanted.shape_with(groups))?;
    zeros.iter().try_for_each(|zeros| zeros.expect_shape(&[(rows * bits).div_ceil(32), groups]))?;
    let symmetric = zeros.is_none();
    let packed = Packed { layout: Layout::Compressed, rows, cols, bits, groups, codes, scales, zeros };
    packed.into_weight(wanted, "weight_g_idx", symmetric)
}

/// The width of a code, given the words that one row takes.
fn bits_of(codes: &Tensor, words: Option<usize>, wanted: &Wanted) -> Result<usize> {
    let fits = |bits: &usize| words.and_then(|words| words.checked_mul(32)) == Some(wanted.cols * bits);
    AFFINE_BITS.into_iter().map(usize::from).find(fits).ok_or_else(|| codes.mismatch(wanted.shape))
}

impl Packed {
    fn into_weight(self, wanted: &Wanted, order: &str, symmetric: bool) -> Result<Weight> {
        let Self { rows, cols, groups, .. } = self;
        [&self.codes].into_iter().chain(&self.zeros).try_for_each(|tensor| tensor.expect_type(&WORDS))?;
        let stored_group = cols.checked_div(groups).filter(|group| group * groups == cols);
        let group = stored_group.and_then(|stored| supported_group(stored, cols)).with_context(|| {
            format!("{} has {groups} groups to {cols} values; each must hold a multiple of 32", self.scales)
        })?;
        let stored_group = cols / groups;
        wanted.optional(order).map_or(Ok(()), |order| expect_in_order(&order, cols, stored_group))?;

        // A 16-bit scale times the middle code, a power of two, is exact. Times any other, it needs f32.
        let stored_type = self.scales.float_type()?;
        let dtype = if symmetric && self.is_centred() { stored_type } else { DType::F32 };
        let format = Format::affine(self.bits as u8, group, dtype);
        Ok(Weight::new(wanted.name, rows, cols, format, move |range: Range<usize>, out: &mut Slab| {
            self.append_codes(&range, &mut out.codes);
            let (scales, zeros) = (self.scales.bytes(), self.zeros.as_ref().map(Tensor::bytes));
            for row in range {
                for group in (0..cols).step_by(group).map(|col| col / stored_group) {
                    let at = if self.layout == Layout::Compressed {
                        row * groups + group
                    } else {
                        group * rows + row
                    };
                    let scale = stored_type.read(scales, at);
                    dtype.push(&mut out.scales, scale);
                    dtype.push(&mut out.biases, -scale * f32::from(self.zero(zeros, row, group)));
                }
            }
            Ok(())
        }))
    }

    fn middle(&self) -> u8 {
        1 << (self.bits - 1)
    }

    fn is_centred(&self) -> bool {
        let zeros = self.zeros.as_ref().map(Tensor::bytes);
        let centred = |group| (0..self.rows).all(|row| self.zero(zeros, row, group) == self.middle());
        zeros.is_none() || (0..self.groups).all(centred)
    }

    fn zero(&self, zeros: Option<&[u8]>, row: usize, group: usize) -> u8 {
        let Some(zeros) = zeros else { return self.middle() };
        let Self { rows, bits, groups, .. } = *self;
        match self.layout {
            Layout::Awq => Slab::code_at(zeros, 4, group * rows + row / 8 * 8 + AWQ_ORDER[row % 8]),
            Layout::Gptq { zero_offset } => {
                Slab::code_at(zeros, bits, group * rows + row).wrapping_add(zero_offset)
                    & u8::MAX >> (8 - bits)
            }
            Layout::Compressed => {
                let word = |index: usize| zeros.as_chunks::<4>().0.get(index * groups + group).copied();
                let (index, shift) = (row * bits / 32, row * bits % 32);
                let [low, high] = [index, index + 1].map(|index| word(index).map_or(0, u32::from_le_bytes));
                ((u64::from(high) << 32 | u64::from(low)) >> shift) as u8 & u8::MAX >> (8 - bits)
            }
        }
    }

    fn append_codes(&self, range: &Range<usize>, out: &mut Vec<u8>) {
        let (start, row_bytes) = (out.len(), self.cols * self.bits / 8);
        if self.layout == Layout::Compressed {
            return self.codes.append_rows(range, row_bytes, out);
        }
        out.resize(start + range.len() * row_bytes, 0);
        let (out, words) = (&mut out[start..], self.codes.bytes().as_chunks::<4>().0);
        if self.layout == Layout::Awq {
            // Two stored rows give one byte of every row.
            for (byte, pair) in words.chunks_exact(self.rows / 4).enumerate() {
                let (even, odd) = pair.split_at(self.rows / 8);
                for (row, target) in range.clone().zip(out.chunks_exact_mut(row_bytes)) {
                    let code = |words: &[[u8; 4]]| Slab::code_at(&words[row / 8], 4, AWQ_ORDER[row % 8]);
                    target[byte] = code(even) | code(odd) << 4;
                }
            }
        } else {
            for (word, stored) in words.chunks_exact(self.rows).enumerate() {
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
