//! The vector layer on AVX-512 with VNNI: one register a vector.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::avx2::Avx2;
use super::{LANES, Simd, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

/// Proves that the processor has bf16 dot products too.
#[derive(Clone, Copy)]
pub(crate) struct Avx512Bf16(pub(crate) Avx512);

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let found = Avx2::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        found.then_some(Self(()))
    }

    pub(crate) fn with_bf16(self) -> Option<Avx512Bf16> {
        is_x86_feature_detected!("avx512bf16").then_some(Avx512Bf16(self))
    }
}

impl Simd for Avx512 {
    type Floats = __m512;
    type Words = __m512i;

    const REGISTERS: usize = 32;

    #[inline]
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,popcnt,bmi1,bmi2")]
        fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` proves that the instructions exist.
        unsafe { enabled(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(values: &[f32; LANES]) -> __m512 { _mm512_loadu_ps(values.as_ptr()) }
        fn to_array(a: __m512) -> [f32; LANES] { cast(a) }
        fn load_f16(bytes: &[u8; 2 * LANES]) -> __m512 { _mm512_cvtph_ps(cast(*bytes)) }
        fn to_f16(a: __m512) -> [u16; LANES] { cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)) }
        fn load_e4m3(codes: &[u8; LANES]) -> __m512 {
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(*codes)));
            _mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(!0x4000)))
        }

        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn sum(a: __m512) -> f32 { _mm512_reduce_add_ps(a) }
        fn greatest(a: __m512) -> f32 { _mm512_reduce_max_ps(a) }

        fn beyond(a: __m512, limit: f32) -> u16 { _mm512_cmp_ps_mask::<_CMP_GT_OQ>(_mm512_abs_ps(a), _mm512_set1_ps(limit)) }
        fn within(a: __m512, limit: f32) -> __m512 {
            _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NGT_UQ>(_mm512_abs_ps(a), _mm512_set1_ps(limit)), a)
        }

        fn as_words(a: __m512) -> __m512i { _mm512_castps_si512(a) }
        fn as_floats(a: __m512i) -> __m512 { _mm512_castsi512_ps(a) }
        fn convert(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }

        fn splat_word(word: u32) -> __m512i { _mm512_set1_epi32(word as i32) }
        fn load_words(bytes: &[u8; 4 * LANES]) -> __m512i { _mm512_loadu_si512(bytes.as_ptr().cast()) }
        fn load_u16(bytes: &[u8; 2 * LANES]) -> __m512i { _mm512_cvtepu16_epi32(cast(*bytes)) }
        fn load_u8(bytes: &[u8; LANES]) -> __m512i { _mm512_cvtepu8_epi32(cast(*bytes)) }
        fn load_i8(bytes: &[i8; LANES]) -> __m512i { _mm512_cvtepi8_epi32(cast(*bytes)) }
        fn to_bytes(a: __m512i) -> [u8; LANES] { cast(_mm512_cvtepi32_epi8(a)) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn mul_add_words(a: __m512i, b: __m512i, c: __m512i) -> __m512i { _mm512_add_epi32(_mm512_mullo_epi32(a, b), c) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn shift_left(a: __m512i, bits: usize) -> __m512i { _mm512_sllv_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn shift_right(a: __m512i, bits: usize) -> __m512i { _mm512_srlv_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn look_up(table: &[u8; 16], a: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*table)), a)
        }
    }

    #[inline(always)]
    fn dot<const P: usize, const R: usize>(
        self,
        sums: &mut [[__m512i; P]; R],
        codes: &[[__m512i; 4]; P],
        _: u8,
        x: &[[u32; 4]; R],
    ) {
        for quad in 0..4 {
            for (sums, x) in sums.iter_mut().zip(x) {
                for (sum, codes) in sums.iter_mut().zip(codes) {
                    // SAFETY: `self` proves that the instruction exists.
                    *sum = unsafe { _mm512_dpbusd_epi32(*sum, codes[quad], self.splat_word(x[quad])) };
                }
            }
        }
    }
}

impl Avx512Bf16 {
    #[inline]
    pub(crate) fn run<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(
            enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,popcnt,bmi1,bmi2,avx512bf16"
        )]
        fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` proves that the instructions exist.
        unsafe { enabled(kernel) }
    }

    /// Rounds to bf16, two to a word.
    #[inline(always)]
    pub(crate) fn to_pairs(self, a: __m512) -> [u32; LANES / 2] {
        // SAFETY: `self` proves that the instruction exists, and any bits make a valid array.
        unsafe { std::mem::transmute(_mm512_cvtneps_pbh(a)) }
    }

    /// Adds the products of each lane's two pairs of bf16 to its sum.
    #[inline(always)]
    pub(crate) fn dot_pairs(self, sum: __m512, a: __m512i, b: __m512i) -> __m512 {
        // SAFETY: `self` proves that the instruction exists, and any bits make a valid vector.
        unsafe {
            let [a, b] = std::mem::transmute::<[__m512i; 2], [__m512bh; 2]>([a, b]);
            _mm512_dpbf16_ps(sum, a, b)
        }
    }
}
