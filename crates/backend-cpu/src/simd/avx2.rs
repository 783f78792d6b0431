//! The vector layer on AVX2 with FMA and F16C: two registers a vector.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{LANES, Simd, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

type Floats = [__m256; 2];
type Words = [__m256i; 2];

/// Evaluates an expression for both registers, with each listed name standing for its half.
macro_rules! halves {
    (|$($name:ident),*| $body:expr) => {
        [{ $(let $name = $name[0];)* $body }, { $(let $name = $name[1];)* $body }]
    };
}

/// Folds sixteen lanes into one, with an operation on four.
macro_rules! reduce {
    ($a:expr, $op:ident) => {{
        let [a, b, c, d]: [__m128; 4] = cast($a);
        let four = $op($op(a, c), $op(b, d));
        let two = $op(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($op(two, _mm_movehdup_ps(two)))
    }};
}

/// All ones in each lane whose magnitude is above the limit.
macro_rules! is_beyond {
    ($a:expr, $limit:expr) => {
        _mm256_cmp_ps::<_CMP_GT_OQ>(_mm256_andnot_ps(_mm256_set1_ps(-0.0), $a), _mm256_set1_ps($limit))
    };
}

/// The rows whose 16-bit sums fit the registers.
const ROWS_AT_ONCE: usize = 4;

/// Keeps the compiler from regrouping a long sum, for which it would need more registers than there are.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && is_x86_feature_detected!("popcnt")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2");
        found.then_some(Self(()))
    }

    /// Rounds each lane to an int16, and puts two neighbours in each word.
    #[inline(always)]
    pub(crate) fn to_int16_pairs(self, a: Floats) -> [u32; LANES / 2] {
        // SAFETY: `self` proves that the instructions exist.
        unsafe {
            let [low, high] = halves!(|a| _mm256_cvtps_epi32(a));
            // Packing takes four values of each register in turn, and this puts them back in order.
            cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(low, high)))
        }
    }

    /// Adds to each lane the dot product of its two int16 in `a` with those in `b`.
    #[inline(always)]
    pub(crate) fn dot_int16_pairs(self, sums: Words, a: Words, b: Words) -> Words {
        // SAFETY: `self` proves that the instructions exist.
        unsafe { halves!(|sums, a, b| _mm256_add_epi32(sums, _mm256_madd_epi16(a, b))) }
    }

    /// Copies the low half of each lane to its high half.
    #[inline(always)]
    fn in_both_halves(self, a: Words) -> Words {
        let order: __m256i = cast([[0u8, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13]; 2]);
        // SAFETY: `self` proves that the instruction exists.
        unsafe { halves!(|a| _mm256_shuffle_epi8(a, order)) }
    }

    /// Adds the products of `N` runs with some rows from `first` on to those rows' `sums`. No code is above 63.
    #[inline(always)]
    fn add_runs<const R: usize, const N: usize>(
        self,
        sums: &mut [Words],
        first: usize,
        multipliers: Words,
        codes: &[[Words; 4]; N],
        top: u8,
        x: &[[[u32; 4]; R]; N],
    ) {
        let quads_that_fit = (1 << (i16::MAX as usize / (2 * 127 * top as usize)).ilog2()).min(4 * N);
        let mut pairs = [self.splat_word(0); ROWS_AT_ONCE];
        // Spelt out, so that every offset is a constant.
        macro_rules! each_quad {
            ($($index:literal)*) => {$(
                if $index < 4 * N {
                    let codes = codes[$index / 4][$index % 4];
                    for row in 0..R.min(ROWS_AT_ONCE) {
                        let (sum, x) = (pairs[row], self.splat_word(x[$index / 4][first + row][$index % 4]));
                        // SAFETY: `self` proves that the instructions exist.
                        pairs[row] = unsafe {
                            halves!(|sum, codes, x| in_order(_mm256_add_epi16(sum, _mm256_maddubs_epi16(codes, x))))
                        };
                    }
                    if ($index + 1) % quads_that_fit == 0 {
                        for row in 0..R.min(ROWS_AT_ONCE) {
                            sums[first + row] = self.dot_int16_pairs(sums[first + row], pairs[row], multipliers);
                            pairs[row] = self.splat_word(0);
                        }
                    }
                }
            )*};
        }
        each_quad!(0 1 2 3 4 5 6 7);
    }

    /// The same for all the rows.
    #[inline(always)]
    fn add_runs_to_all<const R: usize, const N: usize>(
        self,
        sums: &mut [Words; R],
        multipliers: Words,
        codes: &[[Words; 4]; N],
        top: u8,
        x: &[[[u32; 4]; R]; N],
    ) {
        self.add_runs(sums, 0, multipliers, codes, top, x);
        if R > ROWS_AT_ONCE {
            self.add_runs(sums, ROWS_AT_ONCE, multipliers, codes, top, x);
        }
    }

    /// The products of some quads, added up in 16 bits and then widened.
    #[inline(always)]
    fn dot_quads(self, codes: &[__m256i], x: &[u32]) -> __m256i {
        // SAFETY: `self` proves that the instructions exist.
        unsafe {
            let mut pairs = _mm256_setzero_si256();
            for (&codes, &x) in codes.iter().zip(x) {
                pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(codes, _mm256_set1_epi32(x as i32)));
            }
            _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))
        }
    }

    /// The products of four quads. The larger the codes, the sooner a 16-bit sum would overflow.
    #[inline(always)]
    fn dot_run(self, codes: [__m256i; 4], top: u8, x: &[u32; 4]) -> __m256i {
        // SAFETY: `self` proves that the instructions exist.
        unsafe {
            match top {
                ..32 => self.dot_quads(&codes, x),
                32..64 => {
                    _mm256_add_epi32(self.dot_quads(&codes[..2], x), self.dot_quads(&codes[2..], &x[2..]))
                }
                _ => {
                    let (mut low, mut high, nibble) = (codes, codes, _mm256_set1_epi8(15));
                    for quad in 0..4 {
                        low[quad] = _mm256_and_si256(codes[quad], nibble);
                        high[quad] = _mm256_and_si256(_mm256_srli_epi32::<4>(codes[quad]), nibble);
                    }
                    _mm256_add_epi32(
                        self.dot_quads(&low, x),
                        _mm256_slli_epi32::<4>(self.dot_quads(&high, x)),
                    )
                }
            }
        }
    }
}

impl Simd for Avx2 {
    type Floats = Floats;
    type Words = Words;

    const REGISTERS: usize = 8;
    /// They take two turns, which share the work of unpacking the codes.
    const GROUP_ROWS: usize = 2 * ROWS_AT_ONCE;

    #[inline]
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c,popcnt,bmi1,bmi2")]
        fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` proves that the instructions exist.
        unsafe { enabled(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [_mm256_set1_ps(value); 2] }
        fn load(values: &[f32; LANES]) -> Floats { cast(*values) }
        fn to_array(a: Floats) -> [f32; LANES] { cast(a) }
        fn load_f16(bytes: &[u8; 2 * LANES]) -> Floats {
            let a: [__m128i; 2] = cast(*bytes);
            halves!(|a| _mm256_cvtph_ps(a))
        }
        fn to_f16(a: Floats) -> [u16; LANES] { cast(halves!(|a| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a))) }
        fn load_e4m3(codes: &[u8; LANES]) -> Floats {
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(*codes)));
            let a: [__m128i; 2] = cast(_mm256_and_si256(shifted, _mm256_set1_epi16(!0x4000)));
            halves!(|a| _mm256_cvtph_ps(a))
        }

        fn add(a: Floats, b: Floats) -> Floats { halves!(|a, b| _mm256_add_ps(a, b)) }
        fn sub(a: Floats, b: Floats) -> Floats { halves!(|a, b| _mm256_sub_ps(a, b)) }
        fn mul(a: Floats, b: Floats) -> Floats { halves!(|a, b| _mm256_mul_ps(a, b)) }
        fn div(a: Floats, b: Floats) -> Floats { halves!(|a, b| _mm256_div_ps(a, b)) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { halves!(|a, b, c| _mm256_fmadd_ps(a, b, c)) }
        fn max(a: Floats, b: Floats) -> Floats { halves!(|a, b| _mm256_max_ps(a, b)) }
        fn min(a: Floats, b: Floats) -> Floats { halves!(|a, b| _mm256_min_ps(a, b)) }
        fn sum(a: Floats) -> f32 { reduce!(a, _mm_add_ps) }
        fn greatest(a: Floats) -> f32 { reduce!(a, _mm_max_ps) }

        fn beyond(a: Floats, limit: f32) -> u16 {
            let [low, high] = halves!(|a| _mm256_movemask_ps(is_beyond!(a, limit)));
            (low | high << 8) as u16
        }
        fn within(a: Floats, limit: f32) -> Floats { halves!(|a| _mm256_andnot_ps(is_beyond!(a, limit), a)) }

        fn as_words(a: Floats) -> Words { cast(a) }
        fn as_floats(a: Words) -> Floats { cast(a) }
        fn convert(a: Words) -> Floats { halves!(|a| _mm256_cvtepi32_ps(a)) }

        fn splat_word(word: u32) -> Words { [_mm256_set1_epi32(word as i32); 2] }
        fn load_words(bytes: &[u8; 4 * LANES]) -> Words { cast(*bytes) }
        fn load_u16(bytes: &[u8; 2 * LANES]) -> Words {
            let a: [__m128i; 2] = cast(*bytes);
            halves!(|a| _mm256_cvtepu16_epi32(a))
        }
        fn load_u8(bytes: &[u8; LANES]) -> Words {
            let a: [i64; 2] = cast(*bytes);
            halves!(|a| _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(a)))
        }
        fn load_i8(bytes: &[i8; LANES]) -> Words {
            let a = [bytes.as_ptr(), bytes[8..].as_ptr()];
            halves!(|a| _mm256_cvtepi8_epi32(_mm_loadl_epi64(a.cast())))
        }
        fn to_bytes(a: Words) -> [u8; LANES] {
            let [a, b, c, d]: [__m128i; 4] = cast(halves!(|a| _mm256_and_si256(a, _mm256_set1_epi32(0xff))));
            cast(_mm_packus_epi16(_mm_packus_epi32(a, b), _mm_packus_epi32(c, d)))
        }
        fn and(a: Words, b: Words) -> Words { halves!(|a, b| _mm256_and_si256(a, b)) }
        fn mul_add_words(a: Words, b: Words, c: Words) -> Words {
            halves!(|a, b, c| _mm256_add_epi32(_mm256_mullo_epi32(a, b), c))
        }
        fn or(a: Words, b: Words) -> Words { halves!(|a, b| _mm256_or_si256(a, b)) }
        fn shift_left(a: Words, bits: usize) -> Words { halves!(|a| _mm256_sllv_epi32(a, _mm256_set1_epi32(bits as i32))) }
        fn shift_right(a: Words, bits: usize) -> Words { halves!(|a| _mm256_srlv_epi32(a, _mm256_set1_epi32(bits as i32))) }
        fn look_up(table: &[u8; 16], a: Words) -> Words { halves!(|a| _mm256_shuffle_epi8(cast([*table; 2]), a)) }
    }

    #[inline(always)]
    fn dot<const P: usize, const R: usize>(
        self,
        sums: &mut [[Words; P]; R],
        codes: &[[Words; 4]; P],
        top: u8,
        x: &[[u32; 4]; R],
    ) {
        for (sums, x) in sums.iter_mut().zip(x) {
            for (sum, [a, b, c, d]) in sums.iter_mut().zip(codes) {
                // SAFETY: `self` proves that the instruction exists.
                *sum = unsafe {
                    halves!(|sum, a, b, c, d| _mm256_add_epi32(sum, self.dot_run([a, b, c, d], top, x)))
                };
            }
        }
    }

    /// Products are added up in 16 bits for as long as they fit, and the instruction that widens them multiplies for free.
    #[inline(always)]
    fn dot_group<const P: usize, const R: usize, const N: usize>(
        self,
        sums: &mut [[Words; P]; R],
        multipliers: [Words; P],
        codes: &[[[Words; 4]; P]; N],
        top: u8,
        x: &[[[u32; 4]; R]; N],
    ) {
        for (panel, multipliers) in multipliers.into_iter().enumerate() {
            let multipliers = self.in_both_halves(multipliers);
            let mut own_sums = std::array::from_fn(|row| sums[row][panel]);
            let mut own_codes = std::array::from_fn(|run| codes[run][panel]);
            if top >= 64 {
                // Even two products of such codes could overflow, so their nibbles are multiplied apart.
                let (mut high, nibble) = (own_codes, self.splat_word(0x0f0f_0f0f));
                for (low, high) in own_codes.as_flattened_mut().iter_mut().zip(high.as_flattened_mut()) {
                    (*low, *high) = (self.and(*low, nibble), self.and(self.shift_right(*high, 4), nibble));
                }
                // SAFETY: `self` proves that the instruction exists.
                let times_16 = unsafe { halves!(|multipliers| _mm256_slli_epi16::<4>(multipliers)) };
                self.add_runs_to_all(&mut own_sums, times_16, &high, 15, x);
            }
            self.add_runs_to_all(&mut own_sums, multipliers, &own_codes, if top >= 64 { 15 } else { top }, x);
            for (sums, own) in sums.iter_mut().zip(own_sums) {
                sums[panel] = own;
            }
        }
    }
}
