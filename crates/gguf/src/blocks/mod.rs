//! Rearranges ggml's blocks into core's layout, which holds exactly the same values.
//!
//! A block has its scales and its codes together, in an order that suits llama.cpp's vector code. A [`Slab`] has them
//! apart, with the codes in the order of their columns.

mod codebooks;
mod scalar;

use std::ops::Range;

use anyhow::{Context, Result};
use celer_core::{DType, Format, Slab, Weight};
use celer_gguf_file::StoredTensor;

/// Appends one block to a slab.
type Rearrange = fn(&[u8], &mut Slab);

/// Blocks are read about this many bytes at a time, so that they are still in the cache when they are rearranged.
const READ_BYTES: usize = 128 << 10;

/// A stored tensor as rows of `cols` values, which must be whole blocks.
pub(crate) fn weight(stored: StoredTensor, cols: usize) -> Result<Weight> {
    let (kind, name) = (stored.kind, stored.name.clone());
    let (format, rearrange) = layout(kind.name).with_context(|| {
        format!("{stored} has the type {}, which celer does not read; use another type", kind.name)
    })?;
    let (rows, row_blocks) = (stored.shape.iter().product::<usize>() / cols, cols / kind.block_values);
    Ok(Weight::new(&name, rows, cols, format, move |rows: Range<usize>, out: &mut Slab| {
        let blocks = rows.start * row_blocks..rows.end * row_blocks;
        let Some(rearrange) = rearrange else {
            let start = out.codes.len();
            out.codes.resize(start + blocks.len() * kind.block_bytes, 0);
            return stored.read_blocks(blocks.start, &mut out.codes[start..]);
        };
        let (mut bytes, most) = (Vec::new(), READ_BYTES / kind.block_bytes);
        for first in blocks.clone().step_by(most) {
            bytes.resize(most.min(blocks.end - first) * kind.block_bytes, 0);
            stored.read_blocks(first, &mut bytes)?;
            bytes.chunks_exact(kind.block_bytes).for_each(|block| rearrange(block, out));
        }
        Ok(())
    }))
}

/// The format for a type, and what its blocks need unless they are floats.
fn layout(kind: &str) -> Option<(Format, Option<Rearrange>)> {
    let (format, rearrange): (_, Rearrange) = match kind {
        "F32" => return Some((Format::Dense(DType::F32), None)),
        "F16" => return Some((Format::Dense(DType::F16), None)),
        "BF16" => return Some((Format::Dense(DType::Bf16), None)),
        "I32" => (Format::Dense(DType::F32), scalar::id),
        "Q4_0" => (Format::Q4_0, scalar::q4_0),
        "Q4_1" => (Format::Q4_1, scalar::q4_1),
        "Q5_0" => (Format::Q5_0, scalar::q5_0),
        "Q5_1" => (Format::Q5_1, scalar::q5_1),
        "Q8_0" => (Format::Q8_0, scalar::q8_0),
        "Q2_K" => (Format::Q2_K, scalar::q2_k),
        "Q3_K" => (Format::Q3_K, scalar::q3_k),
        "Q4_K" => (Format::Q4_K, scalar::q4_k),
        "Q5_K" => (Format::Q5_K, scalar::q5_k),
        "Q6_K" => (Format::Q6_K, scalar::q6_k),
        "IQ4_NL" => (Format::IQ4_NL, scalar::q4_0),
        "IQ4_XS" => (Format::IQ4_XS, scalar::iq4_xs),
        "MXFP4" => (Format::MXFP4, scalar::mxfp4),
        "IQ1_S" => (Format::IQ1_S, codebooks::iq1_s),
        "IQ1_M" => (Format::IQ1_M, codebooks::iq1_m),
        "IQ2_XXS" => (Format::IQ2_XXS, codebooks::iq2_xxs),
        "IQ2_XS" => (Format::IQ2_XS, codebooks::iq2_xs),
        "IQ2_S" => (Format::IQ2_S, codebooks::iq2_s),
        "IQ3_XXS" => (Format::IQ3_XXS, codebooks::iq3_xxs),
        "IQ3_S" => (Format::IQ3_S, codebooks::iq3_s),
        _ => return None,
    };
    Some((format, Some(rearrange)))
}

/// Cuts a block into its fields, which have these sizes.
#[inline]
fn fields<const N: usize>(mut block: &[u8], sizes: [usize; N]) -> [&[u8]; N] {
    sizes.map(|size| {
        let field;
        (field, block) = block.split_at(size);
        field
    })
}

/// The `N` numbers of `BITS` bits that `bytes` hold. The lowest bits of `RUN` bytes in a row are the first `RUN`
/// numbers, their next bits are the next `RUN`, and so on until those bytes are used up.
#[inline]
fn unpack<const N: usize, const BITS: usize, const RUN: usize>(bytes: &[u8]) -> [u8; N] {
    let (mut numbers, planes) = ([0; N], 8 / BITS);
    let (runs, _) = bytes.as_chunks::<RUN>();
    for (index, plane) in numbers.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
        *plane = runs[index / planes].map(|byte| byte >> (index % planes * BITS) & ((1 << BITS) - 1));
    }
    numbers
}

/// Numbers whose lowest `low_bits` are stored apart from the others.
#[inline]
fn joined<const N: usize>(mut low: [u8; N], low_bits: usize, high: [u8; N]) -> [u8; N] {
    low.iter_mut().zip(high).for_each(|(low, high)| *low |= high << low_bits);
    low
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use celer_gguf_file::Gguf;

    use super::*;

    /// The file has each type's tensor, and then what the `gguf` package makes of it.
    #[test]
    fn every_type_has_exactly_the_values_that_llama_cpp_gives_it() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/oracle/converted/blocks.gguf");
        let tensors = Gguf::open(&path).unwrap().tensors;
        assert_eq!(tensors.len(), 2 * 22);
        for pair in tensors.chunks(2) {
            let [ours, expected] =
                [0, 1].map(|index| weight(pair[index].clone(), pair[index].shape[1]).unwrap());
            assert!(ours.to_f32().unwrap() == expected.to_f32().unwrap(), "{}", ours.name);
            assert!(
                ours.read(1..2).unwrap().to_f32() == expected.read(1..2).unwrap().to_f32(),
                "{}",
                ours.name
            );
            let stored_bytes = ours.rows * ours.cols / pair[0].kind.block_values * pair[0].kind.block_bytes;
            assert!(
                ours.format != Format::Dense(DType::F32) && ours.bytes() < 2 * stored_bytes,
                "{}",
                ours.name
            );
        }
    }
}
