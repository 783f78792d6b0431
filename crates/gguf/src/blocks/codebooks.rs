//! The IQ1 to IQ3 types, which have a code for each [octet](celer_core::Codebook) of weights.

use celer_core::Slab;

use super::{fields, unpack};

/// The octets in a block.
const OCTETS: usize = 32;
/// The octets in a group of 32 weights, which many of these types describe in one word.
const GROUP_OCTETS: usize = 4;

pub(super) fn iq1_s(block: &[u8], out: &mut Slab) {
    let [scale, low, words] = fields(block, [2, 32, 16]);
    // A group's word has three high bits for each index, then its multiplier, and last the sign of its shift.
    let word = |group: usize| u32::from(u16::from_le_bytes(words.as_chunks().0[group]));
    push_scales::<8>(scale, |group| word(group) >> 12 & 7, out);
    push_octets([8, 3, 1], out, |octet| {
        let word = word(octet / GROUP_OCTETS);
        [low[octet].into(), word >> (octet % GROUP_OCTETS * 3), word >> 15]
    });
}

pub(super) fn iq1_m(block: &[u8], out: &mut Slab) {
    let [low, high, words] = fields(block, [32, 16, 8]);
    // A word has four multipliers of three bits, and then one nibble of the block's scale.
    let word = |index: usize| u16::from_le_bytes(words.as_chunks().0[index]);
    let scale = (0..4).fold(0, |scale, index| scale | word(index) >> 12 << (4 * index));
    push_scales::<16>(&scale.to_le_bytes(), |group| (word(group / 4) >> (group % 4 * 3) & 7).into(), out);
    // A nibble has the three high bits of an index, and the sign of its shift.
    let high = unpack::<OCTETS, 4, 1>(high);
    push_octets([8, 4], out, |octet| [low[octet], high[octet]].map(u32::from));
}

pub(super) fn iq2_xxs(block: &[u8], out: &mut Slab) {
    let [scale, groups] = fields(block, [2, 64]);
    // A group has its four indices, and then its word.
    let (halves, _) = groups.as_chunks::<4>();
    let word = |group: usize| SignWord(u32::from_le_bytes(halves[2 * group + 1]));
    push_scales::<8>(scale, |group| word(group).multiplier(), out);
    push_octets([8, 8], out, |octet| {
        let (group, within) = (octet / GROUP_OCTETS, octet % GROUP_OCTETS);
        [halves[2 * group][within].into(), word(group).signs(within)]
    });
}

pub(super) fn iq2_xs(block: &[u8], out: &mut Slab) {
    let [scale, codes, multipliers] = fields(block, [2, 64, 8]);
    out.scales.extend(scale.iter().chain(multipliers));
    out.codes.extend(codes);
}

pub(super) fn iq2_s(block: &[u8], out: &mut Slab) {
    let [scale, low, signs, high, multipliers] = fields(block, [2, 32, 32, 8, 8]);
    out.scales.extend(scale.iter().chain(multipliers));
    let high = unpack::<OCTETS, 2, 1>(high);
    push_octets([8, 2, 8], out, |octet| [low[octet], high[octet], signs[octet]].map(u32::from));
}

pub(super) fn iq3_xxs(block: &[u8], out: &mut Slab) {
    let [scale, indices, words] = fields(block, [2, 64, 32]);
    let word = |group: usize| SignWord(u32::from_le_bytes(words.as_chunks().0[group]));
    push_scales::<8>(scale, |group| word(group).multiplier(), out);
    push_octets([8, 8, 8], out, |octet| {
        let signs = word(octet / GROUP_OCTETS).signs(octet % GROUP_OCTETS);
        [indices[2 * octet].into(), indices[2 * octet + 1].into(), signs]
    });
}

pub(super) fn iq3_s(block: &[u8], out: &mut Slab) {
    let [scale, low, high, signs, multipliers] = fields(block, [2, 64, 8, 32, 4]);
    out.scales.extend(scale.iter().chain(multipliers));
    let high = unpack::<{ 2 * OCTETS }, 1, 1>(high);
    push_octets([8, 1, 8, 1, 8], out, |octet| {
        let (first, second) = (2 * octet, 2 * octet + 1);
        [low[first], high[first], low[second], high[second], signs[octet]].map(u32::from)
    });
}

/// Seven signs for each of a group's octets, and then its multiplier.
struct SignWord(u32);

impl SignWord {
    fn multiplier(&self) -> u32 {
        self.0 >> 28
    }

    /// The eighth sign makes the number of negative weights even.
    fn signs(&self, octet: usize) -> u32 {
        let seven = self.0 >> (7 * octet) & 0x7f;
        seven | (seven.count_ones() % 2) << 7
    }
}

fn push_scales<const GROUPS: usize>(scale: &[u8], multiplier: impl Fn(usize) -> u32, out: &mut Slab) {
    out.scales.extend(scale);
    Slab::pack(&std::array::from_fn::<_, GROUPS, _>(|group| multiplier(group) as u8), 4, &mut out.scales);
}

/// Appends each octet's code, whose pieces have these `widths` in bits. Any higher bits of a piece are ignored.
fn push_octets<const N: usize>(widths: [u32; N], out: &mut Slab, pieces: impl Fn(usize) -> [u32; N]) {
    let (mut pending, mut pending_bits) = (0u32, 0);
    for (piece, width) in (0..OCTETS).flat_map(|octet| pieces(octet).into_iter().zip(widths)) {
        pending |= (piece & ((1 << width) - 1)) << pending_bits;
        pending_bits += width;
        if pending_bits >= 8 {
            out.codes.push(pending as u8);
            (pending, pending_bits) = (pending >> 8, pending_bits - 8);
        }
    }
}
