//! Reads scales and codes from a packed panel into vectors.

use celer_core::{Code, DType, Quantized, ScaleType, e2m1_to_f32};

use crate::matrix::{VECTOR_BYTES, planes};
use crate::memory::CACHE_LINE;
use crate::simd::{LANES, Simd, prefetch};

/// The largest magnitude of a 4-bit float. All its values are multiples of a half.
const E2M1_MAX: f32 = 6.0;
/// [`Simd::load_e4m3`] gives values that are this many times too small.
const E4M3_SCALE: f32 = 256.0;
const F32_MANTISSA_BITS: usize = 23;
const BF16_BITS: usize = 16;
const BYTE_MASK: u32 = 0xff;
/// A chunk of 32 columns has this many quads.
const CHUNK_QUADS: usize = 8;

/// The values of 4-bit floats, raised by the largest and doubled: whole and unsigned, like affine codes.
const E2M1_AS_CODES: [u8; 16] = {
    let (mut table, mut code) = ([0; 16], 0);
    while code < 16 {
        table[code] = (2.0 * (e2m1_to_f32(code as u8) + E2M1_MAX)) as u8;
        code += 1;
    }
    table
};

/// How far ahead of its work a kernel asks for the weights.
const PREFETCH_BYTES: usize = 4096;

/// Asks for what lies a little further down the stream than `bytes`.
#[inline(always)]
pub(super) fn fetch_ahead(bytes: &[u8]) {
    for line in 0..bytes.len().div_ceil(CACHE_LINE) {
        prefetch(bytes.as_ptr().wrapping_add(PREFETCH_BYTES + line * CACHE_LINE));
    }
}

/// The greatest byte that [`quad`] can give.
pub(super) const fn max_code(code: Code) -> u8 {
    if let Code::E2m1 = code { (4.0 * E2M1_MAX) as u8 } else { u8::MAX >> (8 - code.bits()) }
}

/// The width of a code that comes in quads. Unlike a call into another crate, this always folds away.
#[inline(always)]
fn width(code: Code) -> usize {
    if let Code::Affine(bits) = code { bits as usize } else { 4 }
}

/// Four columns of a chunk, as unsigned bytes.
#[inline(always)]
pub(super) fn quad<S: Simd>(s: S, code: Code, chunk: &[u8], index: usize) -> S::Words {
    let mut bytes = s.splat_word(0);
    for plane in planes(width(code)) {
        if plane.bits > 0 {
            let (cell, shift) = plane.place(index);
            let cell = s.load_words(&chunk.as_chunks::<VECTOR_BYTES>().0[cell]);
            let placed = match shift.checked_sub(plane.low_bit) {
                Some(down) => s.shift_right(cell, down),
                None => s.shift_left(cell, plane.low_bit - shift),
            };
            bytes = s.or(bytes, s.and(placed, s.splat_word(plane.mask() << plane.low_bit)));
        }
    }
    if let Code::E2m1 = code { s.look_up(&E2M1_AS_CODES, bytes) } else { bytes }
}

/// The four columns of a group's codes from `4 * index` on, as unsigned bytes.
#[inline(always)]
pub(super) fn quad_of_group<S: Simd>(s: S, code: Code, codes: &[u8], index: usize) -> S::Words {
    quad(s, code, &codes[index / CHUNK_QUADS * width(code) * VECTOR_BYTES..], index % CHUNK_QUADS)
}

/// The weights in one byte of a quad.
#[inline(always)]
pub(super) fn decode<S: Simd>(s: S, quad: S::Words, byte: usize, [scale, bias]: [S::Floats; 2]) -> S::Floats {
    s.mul_add(s.convert(s.and(s.shift_right(quad, 8 * byte), s.splat_word(BYTE_MASK))), scale, bias)
}

/// Each group's scale and bias, for codes as [`quad`] and [`Simd::load_e4m3`] give them.
#[inline(always)]
pub(super) fn headers<S: Simd, const P: usize>(
    s: S,
    q: Quantized,
    groups: [&[u8]; P],
) -> [[S::Floats; 2]; P] {
    // Each arm has its own copy of the loop, in which the type is a constant.
    match q.scale {
        kind @ ScaleType::Float(DType::Bf16) => headers_of(s, q.code, kind, groups),
        kind @ ScaleType::Float(DType::F16) => headers_of(s, q.code, kind, groups),
        kind => headers_of(s, q.code, kind, groups),
    }
}

#[inline(always)]
fn headers_of<S: Simd, const P: usize>(
    s: S,
    code: Code,
    kind: ScaleType,
    groups: [&[u8]; P],
) -> [[S::Floats; 2]; P] {
    let mut headers = [[s.splat(0.0); 2]; P];
    for (header, group) in headers.iter_mut().zip(groups) {
        let scale = numbers(s, kind, group, 0);
        *header = match code {
            Code::Affine(_) => [scale, numbers(s, kind, group, 1)],
            Code::E2m1 => [s.mul(scale, s.splat(0.5)), s.mul(scale, s.splat(-E2M1_MAX))],
            Code::E4m3 => [s.mul(scale, s.splat(E4M3_SCALE)), s.splat(0.0)],
        };
    }
    headers
}

/// Vector number `index` of an array of numbers.
#[inline(always)]
pub(super) fn numbers<S: Simd>(s: S, kind: ScaleType, bytes: &[u8], index: usize) -> S::Floats {
    match kind {
        ScaleType::Float(DType::Bf16) => {
            s.as_floats(s.shift_left(s.load_u16(&bytes.as_chunks().0[index]), BF16_BITS))
        }
        ScaleType::Float(DType::F16) => s.load_f16(&bytes.as_chunks().0[index]),
        ScaleType::Float(DType::F32) => s.as_floats(s.load_words(&bytes.as_chunks().0[index])),
        ScaleType::Float(DType::U32) => s.convert(s.load_words(&bytes.as_chunks().0[index])),
        // The smallest scale reads as zero rather than 2^-127, which no sum can tell apart.
        ScaleType::E8m0 => {
            s.as_floats(s.shift_left(s.load_u8(&bytes.as_chunks::<LANES>().0[index]), F32_MANTISSA_BITS))
        }
        ScaleType::E4m3 => s.mul(s.load_e4m3(&bytes.as_chunks().0[index]), s.splat(E4M3_SCALE)),
    }
}
