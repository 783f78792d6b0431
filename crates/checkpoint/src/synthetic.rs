//! Random weights for benchmarks, drawn straight into their packed format.
//!
//! Each row depends only on its weight's origin and its index. A matrix has a mean of zero and keeps its
//! input's magnitude, so activations stay finite at any depth.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use celer_core::{Code, DType, Declared, Format, Multiplier, Quantized, Role, ScaleType, Slab, Weight};

use crate::quantize::push_scale;

/// About the standard deviation of a float with a random sign and mantissa, and a magnitude from 1 to 2.
const MANTISSA_SPREAD: f32 = 1.5;
/// The sign and the mantissa of each of eight E4M3 codes.
const E4M3_SIGNS_AND_MANTISSAS: u64 = 0x8787_8787_8787_8787;
/// Eight E4M3 codes of 1.0.
const E4M3_ONES: u64 = 0x3838_3838_3838_3838;
/// The smallest E4M3 value above zero.
const E4M3_MIN: f32 = 1.0 / 512.0;

pub(crate) fn weight(declared: &Declared, format: Format) -> Weight {
    let name = declared.origin.name();
    let cols = declared.cols;
    if let Role::Ids { count } = declared.role {
        let ids: Vec<_> = (0..declared.rows * cols).map(|index| (index % count) as f32).collect();
        return Weight::from_slab(name, Slab::dense(DType::F32, cols, &ids));
    }
    let spread = match cols {
        1 => 1.0 / 64.0,
        // Random attention averages tokens together. At full strength it would make them all alike after a
        // few layers, and a router would send them all to the same experts.
        _ if name.contains("o_proj") => 0.125 / (cols as f32).sqrt(),
        _ => 1.0 / (cols as f32).sqrt(),
    };
    // A buffer of one value is a gain on a whole row.
    let is_gain = declared.role == Role::Gain || (declared.role, declared.rows) == (Role::Buffer, 1);
    let pattern = match is_gain {
        // Without its random bits, a dense value of this spread is exactly one.
        true => Pattern { random_bits: 0, ..Pattern::new(format, cols, MANTISSA_SPREAD) },
        false => Pattern::new(format, cols, spread),
    };
    let mut hasher = DefaultHasher::new();
    declared.origin.hash(&mut hasher);
    let seed = hasher.finish();
    Weight::new(name, declared.rows, cols, format, move |rows: Range<usize>, out: &mut Slab| {
        for row in rows {
            pattern.append_row(seed, row, out);
        }
        Ok(())
    })
}

/// How to make a row. Its codes are 64-bit words of which some bits are random, and its scales never vary.
struct Pattern {
    random_bits: u64,
    /// The bits that are set in every word.
    fixed_bits: u64,
    code_bytes: usize,
    scales: Vec<u8>,
    biases: Vec<u8>,
}

impl Pattern {
    /// A pattern for values whose standard deviation is within a factor of √2 of `spread`.
    fn new(format: Format, cols: usize, spread: f32) -> Self {
        let [code_bytes, ..] = format.row_parts(cols);
        let mut pattern =
            Self { random_bits: u64::MAX, fixed_bits: 0, code_bytes, scales: Vec::new(), biases: Vec::new() };
        match format {
            Format::Dense(dtype) => {
                // Each value has a random sign and mantissa under a fixed exponent. Infinity is the
                // exponent's mask.
                pattern.random_bits = !repeated(dtype, f32::INFINITY);
                pattern.fixed_bits = repeated(dtype, nearest_power_of_two(spread / MANTISSA_SPREAD));
            }
            Format::Quantized(format) => {
                if format.code == Code::E4m3 {
                    pattern.random_bits = E4M3_SIGNS_AND_MANTISSAS;
                    pattern.fixed_bits = E4M3_ONES;
                }
                pattern.set_scales(format, cols, spread);
            }
        }
        pattern
    }

    fn set_scales(&mut self, format: Quantized, cols: usize, spread: f32) {
        let code_spread = if format.code == Code::E4m3 { MANTISSA_SPREAD } else { format.code.spread() };
        // As in every other format, each group's scale is then a power of two.
        let multipliers = match format.multiplier {
            Some(Multiplier::I8) => 0x20,
            Some(Multiplier::U4) => 0x88,
            Some(Multiplier::Odd4) | None => 0,
        };
        let multiplier = format.multiplier.map_or(1, |kind| kind.read(&[multipliers], 0));
        let mut scale = nearest_power_of_two(spread / code_spread / f32::from(multiplier));
        if format.scale == ScaleType::E4m3 {
            scale = scale.max(E4M3_MIN);
        }
        let mean_code = ((format.code.bits() as f32).exp2() - 1.0) / 2.0;
        let push = |number: f32, out: &mut Vec<u8>| {
            let end = out.len() + format.section_scale_bytes();
            push_scale(format.scale, number, out);
            out.resize(end, multipliers);
        };
        for _ in 0..cols / format.section() {
            push(scale, &mut self.scales);
            match format.code {
                Code::Affine(_) => push(-mean_code * scale, &mut self.biases),
                // The mean of these codes is not quite zero, so it must cancel.
                Code::Symmetric(_) | Code::Nonlinear(_) => scale = -scale,
                _ => {}
            }
        }
    }

    fn append_row(&self, seed: u64, row: usize, out: &mut Slab) {
        let start = out.codes.len();
        let row_words = self.code_bytes.div_ceil(size_of::<u64>());
        out.codes.resize(start + row_words * size_of::<u64>(), 0);
        let (words, _) = out.codes[start..].as_chunks_mut();
        for (index, word) in (row * row_words..).zip(words) {
            *word = ((random(seed, index as u64) & self.random_bits) | self.fixed_bits).to_le_bytes();
        }
        out.codes.truncate(start + self.code_bytes);
        out.scales.extend_from_slice(&self.scales);
        out.biases.extend_from_slice(&self.biases);
    }
}

fn nearest_power_of_two(value: f32) -> f32 {
    value.log2().round().exp2()
}

/// A word that is filled with copies of one value.
fn repeated(dtype: DType, value: f32) -> u64 {
    let bytes = Slab::dense(dtype, 1, &[value; 4]).codes;
    let (words, _) = bytes.as_chunks();
    u64::from_le_bytes(words[0])
}

/// Word `index` of a [wyrand](https://github.com/wangyi-fudan/wyhash) stream, which takes one multiplication.
fn random(seed: u64, index: u64) -> u64 {
    let state = seed.wrapping_add(index.wrapping_mul(0x2d35_8dcc_aa6c_78a5));
    let wide = u128::from(state) * u128::from(state ^ 0x8bb8_4b93_962e_acc9);
    (wide >> 64) as u64 ^ wide as u64
}

#[cfg(test)]
mod tests {
    use celer_core::Weights;

    use super::*;

    #[test]
    fn gains_are_one() {
        let gain = weight(&Weights::default().gain(3), Format::Dense(DType::Bf16));
        assert_eq!(gain.to_f32().unwrap(), [1.0; 3]);
    }

    #[test]
    fn every_format_is_centred_scaled_and_the_same_on_each_read() {
        let declared = Weights::default().at("up_proj").matrix(128, 1024);
        let dense = [DType::F32, DType::F16, DType::Bf16].map(Format::Dense);
        let affine = [2, 3, 4, 8].map(|bits| Format::affine(bits, 64, DType::Bf16));
        let fp8 = Format::quantized(Code::E4m3, 128, ScaleType::Float(DType::F32));
        let floats = [Format::MXFP4, Format::MXFP8, Format::NVFP4, fp8];
        for format in
            dense.into_iter().chain(affine).chain(floats).chain(Format::GGML.map(|(_, format)| format))
        {
            let values = weight(&declared, format).to_f32().unwrap();
            let moment =
                |power| values.iter().map(|v| (v * 32.0).powi(power)).sum::<f32>() / values.len() as f32;
            assert!(moment(1).abs() < 0.02, "{format} has a mean of {}", moment(1));
            assert!((0.45..2.2).contains(&moment(2)), "{format} has a variance of {}", moment(2));
            assert_eq!(weight(&declared, format).read(5..7).unwrap().to_f32(), values[5 * 1024..7 * 1024]);
            assert_ne!(values[..1024], values[1024..2048]);
        }
    }
}
