//! Turns floats into codes, with results that are bit-identical to those of `mx.quantize`.
//!
//! The loops are shaped so that the compiler vectorises them.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use celer_core::{Code, DType, Format, Quantized, ScaleType, Slab, Weight};
use half::f16;
use half::slice::HalfFloatSliceExt;

/// Source rows are read about this many values at a time, so that they stay in the cache.
const RUN_VALUES: usize = 1 << 15;
const MAX_GROUP: usize = 128;
/// The floats in one vector.
const FLOAT_LANES: usize = 8;
/// The codes in one vector. Every group is a multiple of this.
const CODE_LANES: usize = 16;
/// MLX's least affine scale, which keeps a group of equal values from dividing by zero.
const MIN_AFFINE_SCALE: f32 = 1e-7;

const F32_MANTISSA_BITS: u32 = 23;
const F32_SIGN_BIT: u32 = 31;
const F32_EXPONENT_BIAS: u32 = 127;
/// The lowest bit of an f32's exponent.
const F32_EXPONENT_ONE: u32 = 1 << F32_MANTISSA_BITS;

/// A weight that quantizes the rows of `source` as they are read.
pub(crate) fn lazily(source: Weight, target: Quantized) -> Weight {
    if source.format == Format::Quantized(Quantized { fp8_inputs: false, ..target }) {
        // Only its inputs change, so its codes are kept.
        let mut same_codes = source;
        same_codes.format = Format::Quantized(target);
        return same_codes;
    }
    let name = source.name.clone();
    let Weight { rows, cols, .. } = source;
    let run_rows = RUN_VALUES.div_ceil(cols);
    Weight::new(&name, rows, cols, Format::Quantized(target), move |rows: Range<usize>, out: &mut Slab| {
        let mut slab = Slab::empty(source.format, cols);
        let mut values = vec![0.0; cols];
        for start in rows.clone().step_by(run_rows) {
            slab.clear();
            source.read_into(start..rows.end.min(start + run_rows), &mut slab)?;
            for row in 0..slab.rows() {
                decode_row(&slab, row, &mut values);
                append_row(&values, source.format, target, out)
                    .with_context(|| format!("can't quantize the tensor `{}`", source.name))?;
            }
        }
        Ok(())
    })
}

/// Does what [`Slab::decode_row`] does, and is faster for the 16-bit types.
fn decode_row(slab: &Slab, row: usize, out: &mut [f32]) {
    let [codes, ..] = slab.row(row);
    let (halves, _) = codes.as_chunks::<2>();
    match slab.format {
        Format::Dense(DType::Bf16) => {
            // A bf16 is the upper half of an f32.
            for (value, &bytes) in out.iter_mut().zip(halves) {
                *value = f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << u16::BITS);
            }
        }
        Format::Dense(DType::F16) => {
            let halves: Vec<_> = halves.iter().map(|&bytes| f16::from_le_bytes(bytes)).collect();
            halves.convert_to_f32_slice(out);
        }
        _ => slab.decode_row(row, out),
    }
}

fn append_row(values: &[f32], source: Format, format: Quantized, out: &mut Slab) -> Result<()> {
    ensure!(all_finite(values), "it holds a value that is not finite");
    let codes = &mut [0; MAX_GROUP][..format.group];
    for group in values.chunks_exact(format.group) {
        let Extremes { min, max } = Extremes::of(group);
        if let Code::Affine(bits) = format.code {
            let max_code = f32::from(u8::MAX >> (8 - bits));
            let AffineGrid { scale, bias } = AffineGrid::new(min, max, max_code);
            encode(group, codes, |value| round(lesser(greater((value - bias) / scale, 0.0), max_code)));
            push_scale(format.scale, scale, &mut out.scales);
            push_scale(format.scale, bias, &mut out.biases);
        } else {
            append_floats(group, codes, greater(max.abs(), min.abs()), format, source, &mut out.scales);
        }
        Slab::pack(codes, format.code.bits(), &mut out.codes);
    }
    Ok(())
}

/// Only a full exponent, which is that of an infinity or a NaN, carries into the sign when one is added to
/// it.
fn all_finite(values: &[f32]) -> bool {
    let carries = values.iter().fold(0, |all, value| all | (value.abs().to_bits() + F32_EXPONENT_ONE));
    carries >> F32_SIGN_BIT == 0
}

#[inline(never)]
fn encode(group: &[f32], codes: &mut [u8], code_of: impl Fn(f32) -> u8) {
    let (code_vectors, _) = codes.as_chunks_mut::<CODE_LANES>();
    let (value_vectors, _) = group.as_chunks::<CODE_LANES>();
    for (codes, values) in code_vectors.iter_mut().zip(value_vectors) {
        *codes = std::array::from_fn(|lane| code_of(values[lane]));
    }
}

/// Sets a group's float codes, and appends its scale.
fn append_floats(
    group: &[f32],
    codes: &mut [u8],
    largest: f32,
    format: Quantized,
    source: Format,
    scales: &mut Vec<u8>,
) {
    // MLX divides in the source's type, which shows only among f16's subnormals. Where that would make a
    // scale zero and lose its whole group, this does not follow. Nor does FP8, which is not MLX's.
    let is_half = source == Format::Dense(DType::F16) && !format.fp8_inputs;
    let narrow = |value: f32| if is_half { f16::from_f32(value).to_f32() } else { value };
    let float = if format.code == Code::E2m1 { E2M1 } else { E4M3 };
    let ratio = largest / float.max;
    push_scale(format.scale, if narrow(ratio) > 0.0 { narrow(ratio) } else { ratio }, scales);
    let scale = format.scale.read(scales, scales.len() / format.scale.bytes() - 1);
    // Adding zero drops the sign of a negative zero, which only the 8-bit code keeps.
    let zero = if format.code == Code::E2m1 { 0.0 } else { -0.0 };
    if scale > 0.0 && is_half {
        encode(group, codes, |value| float.encode(narrow(value / scale) + zero));
    } else if scale > 0.0 {
        encode(group, codes, move |value| float.encode(value / scale + zero));
    } else {
        codes.fill(0);
    }
}

/// Appends a scale or a bias. A power of two is rounded up, and any other type is rounded to the nearest.
pub(crate) fn push_scale(kind: ScaleType, value: f32, out: &mut Vec<u8>) {
    match kind {
        ScaleType::Float(dtype) => dtype.push(out, value),
        ScaleType::E8m0 if value <= f32::MIN_POSITIVE / 2.0 => out.push(0),
        // This works on the bits, because `log2` rounds a value just above a power of two down to it.
        ScaleType::E8m0 => out.push(value.to_bits().div_ceil(F32_EXPONENT_ONE) as u8),
        ScaleType::E4m3 => out.push(E4M3.encode(value)),
    }
}

/// Unlike `f32::min`, this makes no promise about NaN, and so is one instruction.
fn lesser(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

fn greater(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

struct Extremes {
    min: f32,
    max: f32,
}

impl Extremes {
    fn of(group: &[f32]) -> Self {
        let mins = fold_by_lane(group, f32::MAX, lesser);
        let maxes = fold_by_lane(group, f32::MIN, greater);
        Self { min: mins.into_iter().fold(f32::MAX, lesser), max: maxes.into_iter().fold(f32::MIN, greater) }
    }
}

/// If this is inlined beside the fold over its lanes, it stops being vectorised.
#[inline(never)]
fn fold_by_lane(group: &[f32], start: f32, pick: impl Fn(f32, f32) -> f32) -> [f32; FLOAT_LANES] {
    let step = |best: [f32; FLOAT_LANES], values: &[f32; FLOAT_LANES]| {
        std::array::from_fn(|lane| pick(best[lane], values[lane]))
    };
    let (vectors, _) = group.as_chunks();
    vectors.iter().fold([start; FLOAT_LANES], step)
}

/// The values that a group's codes stand for, which are `scale * code + bias`.
struct AffineGrid {
    scale: f32,
    bias: f32,
}

impl AffineGrid {
    /// A grid that holds both zero and the value that is farthest from zero. Code 0 stands for that value.
    fn new(min: f32, max: f32, max_code: f32) -> Self {
        let spacing = ((max - min) / max_code).max(MIN_AFFINE_SCALE);
        let starts_at_min = min.abs() > max.abs();
        let edge = if starts_at_min { min } else { max };
        let step = if starts_at_min { spacing } else { -spacing };
        let steps_from_zero = (edge / step).round_ties_even();
        if steps_from_zero == 0.0 {
            Self { scale: step, bias: 0.0 }
        } else {
            Self { scale: edge / steps_from_zero, bias: edge }
        }
    }
}

/// Rounds a value from 0 to 255, with halves going to even. Beside 2²³ a float has no room for a fraction, so
/// adding that leaves the rounded value in the low bits.
fn round(value: f32) -> u8 {
    const TWO_TO_THE_23: f32 = (1 << F32_MANTISSA_BITS) as f32;
    (value + TWO_TO_THE_23).to_bits() as u8
}

/// A float of at most eight bits, with no infinity.
#[derive(Clone, Copy)]
struct SmallFloat {
    sign_bit: u32,
    mantissa_bits: u32,
    /// The smallest value that is not subnormal.
    min_normal: f32,
    max: f32,
}

const E2M1: SmallFloat = SmallFloat { sign_bit: 3, mantissa_bits: 1, min_normal: 1.0, max: 6.0 };
const E4M3: SmallFloat = SmallFloat { sign_bit: 7, mantissa_bits: 3, min_normal: 1.0 / 64.0, max: 448.0 };

impl SmallFloat {
    /// The nearest code, with halves going to even.
    fn encode(self, value: f32) -> u8 {
        let magnitude = lesser(value.abs(), self.max);
        // Subnormals are spaced as the smallest normal values are, so they take that exponent.
        let exponent = biased_exponent(greater(magnitude, self.min_normal));
        // This is the power of two by which the spacing of values at that exponent becomes one.
        let inverse_spacing =
            f32::from_bits((2 * F32_EXPONENT_BIAS + self.mantissa_bits - exponent) << F32_MANTISSA_BITS);
        // Rounding up may carry into the next exponent, which the sum below takes care of.
        let steps = round(magnitude * inverse_spacing);
        let codes_below = (exponent - biased_exponent(self.min_normal)) << self.mantissa_bits;
        let sign = (value.to_bits() >> F32_SIGN_BIT) << self.sign_bit;
        (codes_below + u32::from(steps) + sign) as u8
    }
}

/// The exponent field of a positive value.
fn biased_exponent(value: f32) -> u32 {
    value.to_bits() >> F32_MANTISSA_BITS
}

#[cfg(test)]
mod tests {
    use safetensors::SafeTensors;

    use super::*;
    use crate::quantization::Quantization;

    /// The width of every matrix in the fixture.
    const COLS: usize = 128;

    #[test]
    fn every_mode_is_bit_identical_to_mx_quantize() {
        let file = std::fs::read("../../testdata/oracle/mx_quantize.safetensors").unwrap();
        let fixture = SafeTensors::deserialize(&file).unwrap();
        let mut checked = 0;
        for (name, expected) in fixture.iter() {
            let [source, mode, bits, group] = name.split(' ').collect::<Vec<_>>()[..] else { continue };
            let dtype = match source {
                "float32" => DType::F32,
                "float16" => DType::F16,
                _ => DType::Bf16,
            };
            let codes = fixture.tensor(source).unwrap().data().to_vec();
            let dense = Weight::from_slab(name, Slab { codes, ..Slab::empty(Format::Dense(dtype), COLS) });
            let setting =
                Quantization::new(mode.parse().unwrap(), bits.parse().ok(), group.parse().ok()).unwrap();
            let slab =
                lazily(dense.clone(), setting.format(COLS, dtype).unwrap()).read(0..dense.rows).unwrap();
            for (row, bytes) in expected.data().chunks(expected.shape()[1]).enumerate() {
                assert_eq!(slab.row(row).concat(), bytes, "{name}, row {row}");
            }
            checked += 1;
        }
        assert_eq!(checked, 33);
    }

    #[test]
    fn values_that_are_not_finite_are_refused() {
        let mut values = [1.0; 64];
        values[63] = f32::NAN;
        let dense = Weight::from_slab("up", Slab::dense(DType::F32, 64, &values));
        let target = Quantization::affine(4).unwrap().format(64, DType::F32).unwrap();
        let error = lazily(dense, target).read(0..1).unwrap_err();
        assert!(format!("{error:#}").contains("`up`: it holds a value that is not finite"), "{error:#}");
    }
}
