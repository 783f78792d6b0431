//! The vector layer that every tuned kernel is written over: sixteen 32-bit lanes, on any processor.
//!
//! A value of a [`Simd`] type proves that the processor has its instructions, so its methods are safe. They
//! become single instructions only inside [`vectorize`], and only if everything in between is inlined. That
//! is why kernels are marked `#[inline(always)]`, and use loops where closures would be usual.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
mod level;
mod math;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
mod portable;

pub(crate) use self::level::{Level, with_simd};
pub(crate) use self::math::{Math, ROUNDER};

/// Symmetric quantization to int8 maps the largest magnitude to this.
pub(crate) const INT8_MAX: f32 = 127.0;

pub(crate) const LANES: usize = 16;

pub(crate) trait Simd: Copy + Send + Sync + 'static {
    type Floats: Copy;
    /// 32-bit integers, or four bytes in each lane.
    type Words: Copy;

    /// How many vectors the registers hold.
    const REGISTERS: usize;
    /// The inputs whose sums a matmul can keep in them.
    const TILE_ROWS: usize = match Self::REGISTERS {
        32.. => 8,
        8.. => 4,
        _ => 2,
    };
    /// The inputs that [`dot_group`](Self::dot_group) is best given at once.
    const GROUP_ROWS: usize = Self::TILE_ROWS;

    /// Calls `kernel`, compiled for this instruction set.
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn to_array(self, a: Self::Floats) -> [f32; LANES];
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats;
    fn to_f16(self, a: Self::Floats) -> [u16; LANES];
    /// The values of 8-bit floats, divided by 256. Read as the top of an f16, that is what their bits mean.
    fn load_e4m3(self, codes: &[u8; LANES]) -> Self::Floats;

    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// A NaN in `b` is kept.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// A NaN in `b` is kept.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sum(self, a: Self::Floats) -> f32;
    fn greatest(self, a: Self::Floats) -> f32;

    /// A bit for each lane whose magnitude is above `limit`.
    fn beyond(self, a: Self::Floats, limit: f32) -> u16;
    /// `a`, with zeros in those lanes.
    fn within(self, a: Self::Floats, limit: f32) -> Self::Floats;

    fn as_words(self, a: Self::Floats) -> Self::Words;
    fn as_floats(self, a: Self::Words) -> Self::Floats;
    /// The value of each signed integer.
    fn convert(self, a: Self::Words) -> Self::Floats;

    fn splat_word(self, word: u32) -> Self::Words;
    fn load_words(self, bytes: &[u8; 4 * LANES]) -> Self::Words;
    fn load_u16(self, bytes: &[u8; 2 * LANES]) -> Self::Words;
    fn load_u8(self, bytes: &[u8; LANES]) -> Self::Words;
    fn load_i8(self, bytes: &[i8; LANES]) -> Self::Words;
    /// The low byte of each lane.
    fn to_bytes(self, a: Self::Words) -> [u8; LANES];
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    /// `a * b + c`, in the low 32 bits.
    fn mul_add_words(self, a: Self::Words, b: Self::Words, c: Self::Words) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, a: Self::Words, bits: usize) -> Self::Words;
    fn shift_right(self, a: Self::Words, bits: usize) -> Self::Words;
    /// Replaces each byte, which is below 16, with its entry in the table.
    fn look_up(self, table: &[u8; 16], a: Self::Words) -> Self::Words;

    /// For each of `R` inputs and `P` panels, adds sixteen columns' products to each lane's sum.
    ///
    /// `codes` holds four quads of unsigned bytes, none above `top`, and `x` signed bytes within ±127. The
    /// sums stay in an order of the instruction set's choosing until they are [settled](Self::settle).
    fn dot<const P: usize, const R: usize>(
        self,
        sums: &mut [[Self::Words; P]; R],
        codes: &[[Self::Words; 4]; P],
        top: u8,
        x: &[[u32; 4]; R],
    );

    #[inline(always)]
    fn settle<const P: usize, const R: usize>(self, _sums: &mut [[Self::Words; P]; R]) {}

    /// Adds the products of `N` runs of sixteen columns to `sums`, times a multiplier for each lane that fits an `i8`.
    ///
    /// Each run is as for [`dot`](Self::dot). The sums need no settling.
    #[inline(always)]
    fn dot_group<const P: usize, const R: usize, const N: usize>(
        self,
        sums: &mut [[Self::Words; P]; R],
        multipliers: [Self::Words; P],
        codes: &[[[Self::Words; 4]; P]; N],
        top: u8,
        x: &[[[u32; 4]; R]; N],
    ) {
        let mut products = [[self.splat_word(0); P]; R];
        for (codes, x) in codes.iter().zip(x) {
            self.dot(&mut products, codes, top, x);
        }
        self.settle(&mut products);
        for (sums, products) in sums.iter_mut().zip(&products) {
            for ((sum, &product), &multiplier) in sums.iter_mut().zip(products).zip(&multipliers) {
                *sum = self.mul_add_words(product, multiplier, *sum);
            }
        }
    }
}

/// Starts to fetch the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has this hint, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every Arm processor has this hint, and it never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Evaluates an expression within [`Simd::run`].
macro_rules! vectorize {
    ($s:expr, $body:expr) => {
        $s.run(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorize;

/// Defines [`Simd`] methods whose bodies are intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the instructions exist, and loads stay within the array that they are given.
            #[allow(unused_unsafe)]
            unsafe { $body }
        }
    )*};
}
use intrinsics;
