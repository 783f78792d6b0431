//! Random weights for benchmarks, drawn straight into their packed format.
//!
//! Each row depends only on its weight's origin and its index. A matrix has a mean of zero and keeps its
//! input's magnitude, so activations stay finite at any depth.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use celer_core::{Code, Declared, Format, Quantized, Role, ScaleType, Slab, Weight};

pub(crate) fn weight(declared: &Declared, format: Format) -> Weight {
    let (name, cols) = (declared.origin.name(), declared.cols);
    let spread = match cols {
        1 => 1.0 / 64.0,
        // Random attention averages tokens together. At full strength it would make them all alike after a
        // few layers, and a router would send them all to the same experts.
        _ if name.contains("o_proj") => 0.125 / (cols as f32).sqrt(),
        _ => 1.0 / (cols as f32).sqrt(),
    };
    let pattern = match declared.role {
        // Without its random bits, a dense value is the power of two alone.
        Role::Gain => Pattern { keep: 0, ..Pattern::new(format, cols, 1.5) },
        _ => Pattern::new(format, cols, spread),
    };
    let mut hasher = DefaultHasher::new();
    declared.origin.hash(&mut hasher);
    let seed = hasher.finish();
    Weight::new(name, declared.rows, cols, format, move |rows: Range<usize>, out: &mut Slab| {
        rows.for_each(|row| pattern.append_row(seed, row, out));
        Ok(())
    })
}

/// A row is random words, with some bits kept and others set, beside scales that never vary.
struct Pattern {
    keep: u64,
    set: u64,
    code_bytes: usize,
    scales: Vec<u8>,
    biases: Vec<u8>,
}

impl Pattern {
    /// For values whose standard deviation is within a factor of √2 of `spread`.
    fn new(format: Format, cols: usize, spread: f32) -> Self {
        let power_of_two = |unit_spread: f32| (spread / unit_spread).log2().round().exp2();
        let (mut scales, mut biases) = (Vec::new(), Vec::new());
        let (keep, set) = match format {
            // A random sign and mantissa under a fixed exponent.
            Format::Dense(dtype) => {
                let word = |value| {
                    let bytes = Slab::dense(dtype, 1, &[value; 4]).codes;
                    u64::from_le_bytes(bytes.as_chunks().0[0])
                };
                (!word(f32::INFINITY), word(power_of_two(1.5)))
            }
            Format::Quantized(Quantized { code, group, scale: scale_type }) => {
                let (unit_spread, middle, masks) = match code {
                    Code::Affine(bits) => {
                        let levels = f32::from(bits).exp2();
                        (levels / 12f32.sqrt(), (levels - 1.0) / 2.0, (!0, 0))
                    }
                    Code::E2m1 => (2.9, 0.0, (!0, 0)),
                    Code::E4m3 => (1.5, 0.0, (0x8787_8787_8787_8787, 0x3838_3838_3838_3838)),
                };
                let mut scale = power_of_two(unit_spread);
                if scale_type == ScaleType::E4m3 {
                    scale = scale.max(1.0 / 512.0);
                }
                for _ in 0..cols / group {
                    crate::quantize::push_scale(scale_type, scale, &mut scales);
                    if code.has_bias() {
                        crate::quantize::push_scale(scale_type, -middle * scale, &mut biases);
                    }
                }
                masks
            }
        };
        Self { keep, set, code_bytes: format.row_parts(cols)[0], scales, biases }
    }

    fn append_row(&self, seed: u64, row: usize, out: &mut Slab) {
        let (start, words) = (out.codes.len(), self.code_bytes.div_ceil(8));
        out.codes.resize(start + 8 * words, 0);
        for (index, word) in (row * words..).zip(out.codes[start..].as_chunks_mut().0) {
            *word = (random(seed, index as u64) & self.keep | self.set).to_le_bytes();
        }
        out.codes.truncate(start + self.code_bytes);
        out.scales.extend_from_slice(&self.scales);
        out.biases.extend_from_slice(&self.biases);
    }
}

/// Word `index` of a wyrand stream, which takes one multiplication.
fn random(seed: u64, index: u64) -> u64 {
    let state = seed.wrapping_add(index.wrapping_mul(0x2d35_8dcc_aa6c_78a5));
    let product = u128::from(state) * u128::from(state ^ 0x8bb8_4b93_962e_acc9);
    (product >> 64) as u64 ^ product as u64
}

#[cfg(test)]
mod tests {
    use celer_core::{DType, Weights};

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
        for format in
            dense.into_iter().chain(affine).chain([Format::MXFP4, Format::MXFP8, Format::NVFP4, fp8])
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
