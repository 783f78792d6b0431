//! The rounding of a matmul's inputs to FP8, for weights that [ask for it](crate::Quantized::fp8_inputs).
//!
//! Each input gets one scale, which takes its largest magnitude to E4M3's. This is what other engines call dynamic
//! per-token quantization. E4M3 is a float, so an outlier costs its neighbours no precision until it is about
//! 30,000 times their size.
//!
//! FP8 Formats for Deep Learning: <https://arxiv.org/abs/2209.05433>

use crate::{Abilities, Module, ops};

const E4M3_MAX: f32 = 448.0;
const E4M3_MIN_NORMAL: f32 = 1.0 / 64.0;
const E4M3_MANTISSA_BITS: u32 = 3;
/// An input of zeros is scaled as if this were its largest magnitude.
const MIN_LARGEST: f32 = 1e-30;

/// Replaces each value of one input with what its E4M3 code and the input's scale stand for.
pub fn round_to_fp8(input: &mut [f32]) {
    let largest = input.iter().fold(MIN_LARGEST, |largest, value| value.abs().max(largest));
    let (scale, inverse) = (largest / E4M3_MAX, E4M3_MAX / largest);
    for value in input {
        *value = nearest_e4m3(*value * inverse) * scale;
    }
}

/// Halves go to even. The value must be within E4M3's range.
fn nearest_e4m3(value: f32) -> f32 {
    const EXPONENT: u32 = f32::INFINITY.to_bits();
    // Subnormals are spaced as the smallest normal values are.
    let power_of_two = f32::from_bits(value.to_bits() & EXPONENT).max(E4M3_MIN_NORMAL);
    let spacing = power_of_two / (1 << E4M3_MANTISSA_BITS) as f32;
    (value / spacing).round_ties_even() * spacing
}

impl Module {
    /// Whether a device with these abilities may round the inputs of some of its matmuls to FP8.
    pub fn has_fp8_inputs(&self, abilities: &Abilities) -> bool {
        let mut weights = self.nodes().filter_map(|node| self.weight(node.attrs(ops::MATMUL)?.weight).ok());
        weights.any(|weight| abilities.rounds_to_fp8(weight.format))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::e4m3_to_f32;

    #[test]
    fn every_code_is_kept_and_halves_go_to_the_even_one() {
        const MAX_CODE: u8 = 0x7e;
        for code in 0..MAX_CODE {
            let (value, next) = (e4m3_to_f32(code), e4m3_to_f32(code + 1));
            assert_eq!(nearest_e4m3(-value), -value);
            assert_eq!(nearest_e4m3(value.midpoint(next)), if code % 2 == 0 { value } else { next });
        }
    }

    #[test]
    fn an_input_is_scaled_by_its_largest_magnitude() {
        let mut input = [-7.0, 1.1, 1e-3, 1e-6];
        round_to_fp8(&mut input);
        assert_eq!(input, [-7.0, 1.125, 1.0 / 1024.0, 0.0]);

        let mut zeros = [0.0; 2];
        round_to_fp8(&mut zeros);
        assert_eq!(zeros, [0.0; 2]);
    }
}
