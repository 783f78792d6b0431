//! The vector layer in plain Rust, for the compiler to vectorise as far as the target allows.

use std::array::from_fn;

use half::f16;

use super::{LANES, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

type Floats = [f32; LANES];
type Words = [u32; LANES];

/// Defines methods by their result in lane `i`.
macro_rules! by_lane {
    ($i:ident; $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline]
        fn $name(self, $($argument: $type),*) -> $result {
            from_fn(|$i| $body)
        }
    )*};
}

impl Simd for Portable {
    type Floats = Floats;
    type Words = Words;

    const REGISTERS: usize = 4;

    #[inline]
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    by_lane! { i;
        fn load(values: &[f32; LANES]) -> Floats { values[i] }
        fn to_array(a: Floats) -> Floats { a[i] }
        fn load_f16(bytes: &[u8; 2 * LANES]) -> Floats { widen(u16::from_le_bytes(bytes.as_chunks().0[i])) }
        fn to_f16(a: Floats) -> [u16; LANES] { f16::from_f32(a[i]).to_bits() }
        fn load_e4m3(codes: &[u8; LANES]) -> Floats { widen((codes[i] as i8 as u16) << 7 & 0xbfff) }

        fn add(a: Floats, b: Floats) -> Floats { a[i] + b[i] }
        fn sub(a: Floats, b: Floats) -> Floats { a[i] - b[i] }
        fn mul(a: Floats, b: Floats) -> Floats { a[i] * b[i] }
        fn div(a: Floats, b: Floats) -> Floats { a[i] / b[i] }
        // Where the hardware has no fused form, `f32::mul_add` is a slow call.
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { a[i] * b[i] + c[i] }
        fn max(a: Floats, b: Floats) -> Floats { if a[i] > b[i] { a[i] } else { b[i] } }
        fn min(a: Floats, b: Floats) -> Floats { if a[i] < b[i] { a[i] } else { b[i] } }

        fn within(a: Floats, limit: f32) -> Floats { if a[i].abs() > limit { 0.0 } else { a[i] } }

        fn as_words(a: Floats) -> Words { a[i].to_bits() }
        fn as_floats(a: Words) -> Floats { f32::from_bits(a[i]) }
        fn convert(a: Words) -> Floats { a[i] as i32 as f32 }

        fn load_words(bytes: &[u8; 4 * LANES]) -> Words { u32::from_le_bytes(bytes.as_chunks().0[i]) }
        fn load_u16(bytes: &[u8; 2 * LANES]) -> Words { u16::from_le_bytes(bytes.as_chunks().0[i]).into() }
        fn load_u8(bytes: &[u8; LANES]) -> Words { bytes[i].into() }
        fn load_i8(bytes: &[i8; LANES]) -> Words { bytes[i] as u32 }
        fn to_bytes(a: Words) -> [u8; LANES] { a[i] as u8 }
        fn and(a: Words, b: Words) -> Words { a[i] & b[i] }
        fn mul_add_words(a: Words, b: Words, c: Words) -> Words { a[i].wrapping_mul(b[i]).wrapping_add(c[i]) }
        fn or(a: Words, b: Words) -> Words { a[i] | b[i] }
        fn shift_left(a: Words, bits: usize) -> Words { a[i] << bits }
        fn shift_right(a: Words, bits: usize) -> Words { a[i] >> bits }
    }

    #[inline]
    fn splat(self, value: f32) -> Floats {
        [value; LANES]
    }

    #[inline]
    fn splat_word(self, word: u32) -> Words {
        [word; LANES]
    }

    fn beyond(self, a: Floats, limit: f32) -> u16 {
        (0..LANES).map(|lane| u16::from(a[lane].abs() > limit) << lane).sum()
    }

    fn sum(self, a: Floats) -> f32 {
        a.iter().sum()
    }

    fn greatest(self, a: Floats) -> f32 {
        a.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(never)]
    fn look_up(self, table: &[u8; 16], a: Words) -> Words {
        a.map(|word| u32::from_le_bytes(word.to_le_bytes().map(|byte| table[usize::from(byte % 16)])))
    }

    #[inline]
    fn dot<const P: usize, const R: usize>(
        self,
        sums: &mut [[Words; P]; R],
        codes: &[[Words; 4]; P],
        _: u8,
        x: &[[u32; 4]; R],
    ) {
        for (sums, x) in sums.iter_mut().zip(x) {
            sums.iter_mut().zip(codes).for_each(|(sums, codes)| dot_run(sums, codes, x));
        }
    }
}

#[inline(never)]
fn dot_run(sums: &mut Words, codes: &[Words; 4], x: &[u32; 4]) {
    for (codes, x) in codes.iter().zip(x) {
        for shift in [0, 8, 16, 24] {
            let x = i32::from((x >> shift) as i8);
            for (sum, code) in sums.iter_mut().zip(codes) {
                *sum = sum.wrapping_add_signed((code >> shift & 0xff) as i32 * x);
            }
        }
    }
}

/// The value of an f16, with no branch.
#[inline]
fn widen(bits: u16) -> f32 {
    let (sign, rest) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff) << 13);
    // The product moves the exponent's bias from 15 to 127, and mends subnormals on the way.
    let finite = f32::from_bits(rest) * f32::from_bits((127 + 112) << 23);
    f32::from_bits(sign | finite.to_bits() | if finite >= 65_536.0 { 0xff << 23 } else { 0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_widens_as_the_library_has_it() {
        for bits in 0..=u16::MAX {
            let (found, expected) = (widen(bits), f16::from_bits(bits).to_f32());
            assert!(
                found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan(),
                "{bits:#x}"
            );
        }
    }
}
