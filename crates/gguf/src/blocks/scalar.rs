//! The types that have a code for each weight.

use celer_core::Slab;

use super::{fields, joined, unpack};

/// A whole number, such as an expert's. f32 holds any below 2²⁴.
pub(super) fn id(block: &[u8], out: &mut Slab) {
    out.codes.extend((i32::from_le_bytes(block.as_chunks().0[0]) as f32).to_le_bytes());
}

pub(super) fn q4_0(block: &[u8], out: &mut Slab) {
    let [scale, codes] = fields(block, [2, 16]);
    out.scales.extend(scale);
    push_nibbles(codes, out);
}

pub(super) fn q4_1(block: &[u8], out: &mut Slab) {
    let [scale, bias, codes] = fields(block, [2, 2, 16]);
    out.scales.extend(scale);
    out.biases.extend(bias);
    push_nibbles(codes, out);
}

pub(super) fn mxfp4(block: &[u8], out: &mut Slab) {
    let [exponent, codes] = fields(block, [1, 16]);
    out.scales.extend(exponent);
    push_nibbles(codes, out);
}

/// Byte j has code j in its low half, and code j + 16 in its high half.
fn push_nibbles(codes: &[u8], out: &mut Slab) {
    Slab::pack(&unpack::<32, 4, 16>(codes), 4, &mut out.codes);
}

pub(super) fn q5_0(block: &[u8], out: &mut Slab) {
    let [scale, high, low] = fields(block, [2, 4, 16]);
    out.scales.extend(scale);
    push_five_bits(low, high, out);
}

pub(super) fn q5_1(block: &[u8], out: &mut Slab) {
    let [scale, bias, high, low] = fields(block, [2, 2, 4, 16]);
    out.scales.extend(scale);
    out.biases.extend(bias);
    push_five_bits(low, high, out);
}

fn push_five_bits(low: &[u8], high: &[u8], out: &mut Slab) {
    Slab::pack(&joined(unpack::<32, 4, 16>(low), 4, unpack::<32, 1, 1>(high)), 5, &mut out.codes);
}

pub(super) fn q8_0(block: &[u8], out: &mut Slab) {
    let [scale, codes] = fields(block, [2, 32]);
    out.scales.extend(scale);
    // The file's codes are signed, and a slab's count from the least value.
    out.codes.extend(codes.iter().map(|code| code ^ 0x80));
}

pub(super) fn q2_k(block: &[u8], out: &mut Slab) {
    let [multipliers, codes, scale, minimum] = fields(block, [16, 64, 2, 2]);
    let multipliers = unpack::<32, 4, 16>(multipliers);
    let (of_scale, of_minimum) = multipliers.split_at(16);
    out.scales.extend(scale);
    Slab::pack(of_scale, 4, &mut out.scales);
    out.biases.extend(negated(minimum));
    Slab::pack(of_minimum, 4, &mut out.biases);
    Slab::pack(&unpack::<256, 2, 32>(codes), 2, &mut out.codes);
}

pub(super) fn q3_k(block: &[u8], out: &mut Slab) {
    let [high, low, multipliers_low, multipliers_high, scale] = fields(block, [32, 64, 8, 4, 2]);
    out.scales.extend(scale);
    out.scales.extend(signed(unpack::<16, 4, 8>(multipliers_low), unpack::<16, 2, 4>(multipliers_high)));
    Slab::pack(&joined(unpack::<256, 2, 32>(low), 2, unpack::<256, 1, 32>(high)), 3, &mut out.codes);
}

pub(super) fn q4_k(block: &[u8], out: &mut Slab) {
    let [scales, codes] = fields(block, [16, 128]);
    push_scales_and_minimums(scales, out);
    Slab::pack(&unpack::<256, 4, 32>(codes), 4, &mut out.codes);
}

pub(super) fn q5_k(block: &[u8], out: &mut Slab) {
    let [scales, high, low] = fields(block, [16, 32, 128]);
    push_scales_and_minimums(scales, out);
    Slab::pack(&joined(unpack::<256, 4, 32>(low), 4, unpack::<256, 1, 32>(high)), 5, &mut out.codes);
}

/// Each of the eight groups has two multipliers of six bits. Those of the first four groups have a byte each. Those of
/// the last four have a nibble each, and the two bits that are spare in those bytes.
fn push_scales_and_minimums(bytes: &[u8], out: &mut Slab) {
    let [scale, minimum, of_scale, of_minimum, nibbles] = fields(bytes, [2, 2, 4, 4, 4]);
    let push = |target: &mut Vec<u8>, first_four: &[u8], nibble_shift: u8| {
        target.extend(first_four.iter().map(|byte| byte & 0x3f));
        let last_four = first_four.iter().zip(nibbles);
        target.extend(last_four.map(|(byte, nibbles)| nibbles >> nibble_shift & 0xf | byte >> 6 << 4));
    };
    out.scales.extend(scale);
    push(&mut out.scales, of_scale, 0);
    out.biases.extend(negated(minimum));
    push(&mut out.biases, of_minimum, 4);
}

pub(super) fn q6_k(block: &[u8], out: &mut Slab) {
    let [low, high, multipliers, scale] = fields(block, [128, 64, 16, 2]);
    out.scales.extend(scale);
    out.scales.extend(multipliers);
    Slab::pack(&joined(unpack::<256, 4, 64>(low), 4, unpack::<256, 2, 32>(high)), 6, &mut out.codes);
}

pub(super) fn iq4_xs(block: &[u8], out: &mut Slab) {
    let [scale, multipliers_high, multipliers_low, codes] = fields(block, [2, 2, 4, 128]);
    out.scales.extend(scale);
    out.scales.extend(signed(unpack::<8, 4, 1>(multipliers_low), unpack::<8, 2, 1>(multipliers_high)));
    Slab::pack(&unpack::<256, 4, 16>(codes), 4, &mut out.codes);
}

/// The signed bytes for multipliers of six bits, which count from -32.
fn signed<const N: usize>(low_nibbles: [u8; N], high_bits: [u8; N]) -> [u8; N] {
    joined(low_nibbles, 4, high_bits).map(|multiplier| multiplier.wrapping_sub(32))
}

/// ggml subtracts a minimum where a slab adds a bias, so this turns the sign of an f16.
fn negated(half: &[u8]) -> [u8; 2] {
    [half[0], half[1] ^ 0x80]
}
