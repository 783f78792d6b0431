//! From floats to codes, bit for bit as `mx.quantize` does it. The loops are shaped to vectorise.

use anyhow::{Result, ensure};
use celer_core::{Code, DType, Format, Quantized, ScaleType, Slab};
use half::f16;
use half::slice::HalfFloatSliceExt;

const MAX_GROUP: usize = 128;
const LANES: usize = 8;

/// [`Slab::decode_row`], faster for the 16-bit types.
pub(super) fn decode_row(slab: &Slab, row: usize, out: &mut [f32]) {
    let halves = slab.row(row)[0].as_chunks::<2>().0;
    match slab.format {
        Format::Dense(DType::Bf16) => {
            let widen = |bytes| f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16);
            out.iter_mut().zip(halves).for_each(|(value, &bytes)| *value = widen(bytes));
        }
        Format::Dense(DType::F16) => {
            let halves: Vec<_> = halves.iter().map(|&bytes| f16::from_le_bytes(bytes)).collect();
            halves.convert_to_f32_slice(out);
        }
        _ => slab.decode_row(row, out),
    }
}

pub(super) fn append_row(values: &[f32], source: Format, format: Quantized, out: &mut Slab) -> Result<()> {
    // Only a full exponent, that of an infinity or a NaN, carries into the sign when one is added to it.
    let carries = values.iter().fold(0, |all, value| all | (value.abs().to_bits() + (1 << 23)));
    ensure!(carries >> 31 == 0, "it holds a value that is not finite");
    let codes = &mut [0; MAX_GROUP][..format.group];
    for group in values.chunks_exact(format.group) {
        let (min, max) = extremes(group);
        if let Code::Affine(bits) = format.code {
            let top = f32::from(u8::MAX >> (8 - bits));
            let (scale, bias) = affine_grid(min, max, top);
            encode(group, codes, |value| round(lesser(greater((value - bias) / scale, 0.0), top)));
            push_scale(format.scale, scale, &mut out.scales);
            push_scale(format.scale, bias, &mut out.biases);
        } else {
            append_floats(group, codes, greater(max.abs(), min.abs()), format, source, &mut out.scales);
        }
        pack(codes, format.code.bits(), &mut out.codes);
    }
    Ok(())
}

/// Every group is a multiple of 16 values, which is one vector of codes.
#[inline(never)]
fn encode(group: &[f32], codes: &mut [u8], code_of: impl Fn(f32) -> u8) {
    for (codes, values) in codes.as_chunks_mut::<16>().0.iter_mut().zip(group.as_chunks::<16>().0) {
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
    // scale zero and lose its whole group, this does not follow.
    let is_half = source == Format::Dense(DType::F16);
    let narrow = |value: f32| if is_half { f16::from_f32(value).to_f32() } else { value };
    let float = if format.code == Code::E2m1 { E2M1 } else { E4M3 };
    let ratio = largest / float.max;
    push_scale(format.scale, if narrow(ratio) > 0.0 { narrow(ratio) } else { ratio }, scales);
    let scale = format.scale.read(scales, scales.len() - 1);
    // Adding zero drops the sign of a negative zero, which only the 8-bit code keeps.
    let zero = if format.code == Code::E2m1 { 0.0 } else { -0.0 };
    match (scale > 0.0, is_half) {
        (false, _) => codes.fill(0),
        (true, false) => encode(group, codes, move |value| float.encode(value / scale + zero)),
        (true, true) => encode(group, codes, |value| float.encode(narrow(value / scale) + zero)),
    }
}

/// Appends a scale or a bias: a power of two is rounded up, and other types to the nearest.
pub(crate) fn push_scale(kind: ScaleType, value: f32, out: &mut Vec<u8>) {
    match kind {
        ScaleType::Float(dtype) => dtype.push(out, value),
        ScaleType::E8m0 if value <= f32::MIN_POSITIVE / 2.0 => out.push(0),
        // From the bits, as `log2` rounds a value just above a power of two down to it.
        ScaleType::E8m0 => out.push(value.to_bits().div_ceil(1 << 23) as u8),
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

fn extremes(group: &[f32]) -> (f32, f32) {
    let (min, max) = (by_lane(group, f32::MAX, lesser), by_lane(group, f32::MIN, greater));
    (min.into_iter().fold(f32::MAX, lesser), max.into_iter().fold(f32::MIN, greater))
}

/// Inlined beside the fold over its lanes, this stops being vectorised.
#[inline(never)]
fn by_lane(group: &[f32], start: f32, pick: impl Fn(f32, f32) -> f32) -> [f32; LANES] {
    let step = |best: [f32; LANES], values: &[f32; LANES]| {
        std::array::from_fn(|lane| pick(best[lane], values[lane]))
    };
    group.as_chunks().0.iter().fold([start; LANES], step)
}

/// A scale and a bias whose grid holds both zero and the value farthest from it.
fn affine_grid(min: f32, max: f32, top: f32) -> (f32, f32) {
    let step = ((max - min) / top).max(1e-7);
    let (edge, step) = if min.abs() > max.abs() { (min, step) } else { (max, -step) };
    let steps = (edge / step).round_ties_even();
    if steps == 0.0 { (step, 0.0) } else { (edge / steps, edge) }
}

/// Rounds a value from 0 to 255, halves to even: beside 2²³ a float has no room for a fraction.
fn round(value: f32) -> u8 {
    (value + 8_388_608.0).to_bits() as u8
}

/// Appends codes as a little-endian bit stream. Eight codes fill `bits` whole bytes.
fn pack(codes: &[u8], bits: usize, out: &mut Vec<u8>) {
    match bits {
        8 => out.extend_from_slice(codes),
        4 => out.extend(codes.as_chunks().0.iter().map(|[low, high]| low | high << 4)),
        _ => {
            for eight in codes.as_chunks::<8>().0 {
                let word = eight.iter().rev().fold(0, |word, &code| word << bits | u64::from(code));
                out.extend_from_slice(&word.to_le_bytes()[..bits]);
            }
        }
    }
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
    /// The nearest code, halves to even.
    fn encode(self, value: f32) -> u8 {
        let magnitude = lesser(value.abs(), self.max);
        let exponent = greater(magnitude, self.min_normal).to_bits() >> 23;
        // The number of this exponent's steps, which may carry into the next exponent.
        let steps = round(magnitude * f32::from_bits((254 + self.mantissa_bits - exponent) << 23));
        let below = (exponent - (self.min_normal.to_bits() >> 23)) << self.mantissa_bits;
        (below + u32::from(steps) + (value.to_bits() >> 31 << self.sign_bit)) as u8
    }
}

#[cfg(test)]
mod tests {
    use celer_core::Weight;
    use safetensors::SafeTensors;

    use crate::Quantization;
    use crate::quantize::lazily;

    use super::*;

    #[test]
    fn every_mode_gives_the_bytes_of_mx_quantize() {
        let file = std::fs::read("../../testdata/oracle/mx_quantize.safetensors").unwrap();
        let fixture = SafeTensors::deserialize(&file).unwrap();
        let (mut checked, mut wrong) = (0, Vec::new());
        for (name, expected) in fixture.iter() {
            let [source, mode, bits, group] = name.split(' ').collect::<Vec<_>>()[..] else { continue };
            let dtype = match source {
                "float32" => DType::F32,
                "float16" => DType::F16,
                _ => DType::Bf16,
            };
            let codes = fixture.tensor(source).unwrap().data().to_vec();
            let dense = Weight::from_slab(name, Slab { codes, ..Slab::empty(Format::Dense(dtype), 128) });
            let setting =
                Quantization::new(mode.parse().unwrap(), bits.parse().ok(), group.parse().ok()).unwrap();
            let slab =
                lazily(dense.clone(), setting.format(128, dtype).unwrap()).read(0..dense.rows).unwrap();
            let rows = expected.data().chunks(expected.shape()[1]).enumerate();
            let differing: Vec<_> =
                rows.filter(|&(row, bytes)| slab.row(row).concat() != bytes).map(|(row, _)| row).collect();
            if !differing.is_empty() {
                wrong.push(format!(
                    "{name}: {} rows, from {:?}",
                    differing.len(),
                    &differing[..differing.len().min(9)]
                ));
            }
            checked += 1;
        }
        assert_eq!((checked, wrong), (33, Vec::new()));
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
