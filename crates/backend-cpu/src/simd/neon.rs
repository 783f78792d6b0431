//! The vector layer on NEON with dotprod, and with i8mm if `I8MM`: four registers a vector.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::{LANES, Simd, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Neon<const I8MM: bool>(());

type Floats = [float32x4_t; 4];
type Words = [uint32x4_t; 4];

/// Evaluates an expression for all four registers, with each listed name standing for its quarter.
macro_rules! quarters {
    (|$($name:ident),*| $body:expr) => {[
        { $(let $name = $name[0];)* $body },
        { $(let $name = $name[1];)* $body },
        { $(let $name = $name[2];)* $body },
        { $(let $name = $name[3];)* $body },
    ]};
}

/// Defines a function for an instruction that stable Rust has no intrinsic for.
macro_rules! instruction {
    ($(#[$doc:meta])* $name:ident, $feature:literal) => {
        $(#[$doc])*
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sum: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
            // SAFETY: the function requires the feature, and the instruction touches only these registers.
            unsafe {
                asm!(
                    concat!(stringify!($name), " {:v}.4s, {:v}.16b, {:v}.16b"),
                    inout(vreg) sum, in(vreg) a, in(vreg) b,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sum
        }
    };
}

instruction!(
    /// Adds the products of four signed bytes to each lane.
    sdot, "dotprod"
);
instruction!(
    /// The same, with `a` unsigned.
    usdot, "i8mm"
);
instruction!(
    /// Adds the 2 × 2 products of two rows of eight bytes with two others, the first two unsigned.
    usmmla, "i8mm"
);

impl<const I8MM: bool> Neon<I8MM> {
    pub(super) fn detect() -> Option<Self> {
        let found =
            is_aarch64_feature_detected!("dotprod") && (!I8MM || is_aarch64_feature_detected!("i8mm"));
        found.then_some(Self(()))
    }

    #[inline(always)]
    fn widen(self, halves: uint16x4_t) -> float32x4_t {
        let wide;
        // SAFETY: every Arm processor has this instruction, and it touches only these registers.
        unsafe {
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) halves, options(pure, nomem, nostack))
        };
        wide
    }

    #[inline(always)]
    fn narrow(self, wide: float32x4_t) -> uint16x4_t {
        let halves;
        // SAFETY: every Arm processor has this instruction, and it touches only these registers.
        unsafe {
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) wide, options(pure, nomem, nostack))
        };
        halves
    }

    /// Adds one quad's products to four lanes.
    #[inline(always)]
    fn dot_quad(self, sum: uint32x4_t, codes: uint32x4_t, top: u8, x: u32) -> uint32x4_t {
        // SAFETY: `self` proves that the instructions exist.
        unsafe {
            let (x, sign) = (vdupq_n_u32(x), vdupq_n_u32(0x8080_8080));
            match top {
                _ if I8MM => usdot(sum, codes, x),
                ..128 => sdot(sum, codes, x),
                // With its top bit flipped, a code reads as 128 less, and `sign` itself reads as -128.
                _ => vsubq_u32(sdot(sum, veorq_u32(codes, sign), x), sdot(vdupq_n_u32(0), sign, x)),
            }
        }
    }

    /// Adds four quads' products with two inputs to four lanes. The first sum takes both inputs' products for
    /// the low two lanes, and the second those for the high two.
    #[inline(always)]
    fn dot_two(
        self,
        [low, high]: [uint32x4_t; 2],
        [a, b, c, d]: [uint32x4_t; 4],
        x: [[u32; 4]; 2],
    ) -> [uint32x4_t; 2] {
        // SAFETY: this is only called if `I8MM`, and then `self` proves that the instructions exist.
        unsafe {
            let [first, second]: [uint64x2_t; 2] = cast(x);
            let [front, back]: [uint32x4_t; 2] = cast([vzip1q_u64(first, second), vzip2q_u64(first, second)]);
            [
                usmmla(usmmla(low, vzip1q_u32(a, b), front), vzip1q_u32(c, d), back),
                usmmla(usmmla(high, vzip2q_u32(a, b), front), vzip2q_u32(c, d), back),
            ]
        }
    }
}

impl<const I8MM: bool> Simd for Neon<I8MM> {
    type Floats = Floats;
    type Words = Words;

    const REGISTERS: usize = 8;

    #[inline]
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "dotprod")]
        fn with_dotprod<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        #[target_feature(enable = "dotprod,i8mm")]
        fn with_i8mm<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` proves that the instructions exist.
        unsafe { if I8MM { with_i8mm(kernel) } else { with_dotprod(kernel) } }
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Floats {
        let a: [uint16x4_t; 4] = cast(*bytes);
        quarters!(|a| self.widen(a))
    }

    #[inline(always)]
    fn to_f16(self, a: Floats) -> [u16; LANES] {
        cast(quarters!(|a| self.narrow(a)))
    }

    #[inline(always)]
    fn load_e4m3(self, codes: &[u8; LANES]) -> Floats {
        let [low, high]: [int8x8_t; 2] = cast(*codes);
        // SAFETY: every Arm processor has these instructions.
        let halves = unsafe {
            let mask = vdupq_n_s16(!0x4000);
            [vandq_s16(vshll_n_s8::<7>(low), mask), vandq_s16(vshll_n_s8::<7>(high), mask)]
        };
        self.load_f16(&cast(halves))
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [vdupq_n_f32(value); 4] }
        fn load(values: &[f32; LANES]) -> Floats { cast(*values) }
        fn to_array(a: Floats) -> [f32; LANES] { cast(a) }

        fn add(a: Floats, b: Floats) -> Floats { quarters!(|a, b| vaddq_f32(a, b)) }
        fn sub(a: Floats, b: Floats) -> Floats { quarters!(|a, b| vsubq_f32(a, b)) }
        fn mul(a: Floats, b: Floats) -> Floats { quarters!(|a, b| vmulq_f32(a, b)) }
        fn div(a: Floats, b: Floats) -> Floats { quarters!(|a, b| vdivq_f32(a, b)) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { quarters!(|a, b, c| vfmaq_f32(c, a, b)) }
        fn max(a: Floats, b: Floats) -> Floats { quarters!(|a, b| vmaxq_f32(a, b)) }
        fn min(a: Floats, b: Floats) -> Floats { quarters!(|a, b| vminq_f32(a, b)) }
        fn sum(a: Floats) -> f32 { vaddvq_f32(vaddq_f32(vaddq_f32(a[0], a[1]), vaddq_f32(a[2], a[3]))) }
        fn greatest(a: Floats) -> f32 { vmaxvq_f32(vmaxq_f32(vmaxq_f32(a[0], a[1]), vmaxq_f32(a[2], a[3]))) }

        fn beyond(a: Floats, limit: f32) -> u16 {
            let bits: Words = cast(std::array::from_fn::<u32, LANES, _>(|lane| 1 << lane));
            let [a, b, c, d] = quarters!(|a, bits| vandq_u32(vcagtq_f32(a, vdupq_n_f32(limit)), bits));
            vaddvq_u32(vorrq_u32(vorrq_u32(a, b), vorrq_u32(c, d))) as u16
        }
        fn within(a: Floats, limit: f32) -> Floats {
            quarters!(|a| vbslq_f32(vcagtq_f32(a, vdupq_n_f32(limit)), vdupq_n_f32(0.0), a))
        }

        fn as_words(a: Floats) -> Words { cast(a) }
        fn as_floats(a: Words) -> Floats { cast(a) }
        fn convert(a: Words) -> Floats { quarters!(|a| vcvtq_f32_s32(vreinterpretq_s32_u32(a))) }

        fn splat_word(word: u32) -> Words { [vdupq_n_u32(word); 4] }
        fn load_words(bytes: &[u8; 4 * LANES]) -> Words { cast(*bytes) }
        fn load_u16(bytes: &[u8; 2 * LANES]) -> Words {
            let a: [uint16x4_t; 4] = cast(*bytes);
            quarters!(|a| vmovl_u16(a))
        }
        fn load_u8(bytes: &[u8; LANES]) -> Words {
            let [low, high]: [uint8x8_t; 2] = cast(*bytes);
            let a: [uint16x4_t; 4] = cast([vmovl_u8(low), vmovl_u8(high)]);
            quarters!(|a| vmovl_u16(a))
        }
        fn load_i8(bytes: &[i8; LANES]) -> Words {
            let [low, high]: [int8x8_t; 2] = cast(*bytes);
            let a: [int16x4_t; 4] = cast([vmovl_s8(low), vmovl_s8(high)]);
            cast(quarters!(|a| vmovl_s16(a)))
        }
        fn to_bytes(a: Words) -> [u8; LANES] {
            let [low, high]: [uint16x8_t; 2] = cast(quarters!(|a| vmovn_u32(a)));
            cast([vmovn_u16(low), vmovn_u16(high)])
        }
        fn and(a: Words, b: Words) -> Words { quarters!(|a, b| vandq_u32(a, b)) }
        fn mul_add_words(a: Words, b: Words, c: Words) -> Words { quarters!(|a, b, c| vmlaq_u32(c, a, b)) }
        fn or(a: Words, b: Words) -> Words { quarters!(|a, b| vorrq_u32(a, b)) }
        fn shift_left(a: Words, bits: usize) -> Words { quarters!(|a| vshlq_u32(a, vdupq_n_s32(bits as i32))) }
        fn shift_right(a: Words, bits: usize) -> Words { quarters!(|a| vshlq_u32(a, vdupq_n_s32(-(bits as i32)))) }
        fn look_up(table: &[u8; 16], a: Words) -> Words { quarters!(|a| cast(vqtbl1q_u8(cast(*table), cast(a)))) }
    }

    #[inline(always)]
    fn dot<const P: usize, const R: usize>(
        self,
        sums: &mut [[Words; P]; R],
        codes: &[[Words; 4]; P],
        top: u8,
        x: &[[u32; 4]; R],
    ) {
        let paired = if I8MM { R / 2 * 2 } else { 0 };
        for (panel, [a, b, c, d]) in codes.iter().enumerate() {
            for (part, codes) in quarters!(|a, b, c, d| [a, b, c, d]).into_iter().enumerate() {
                for ([first, second], x) in sums[..paired].as_chunks_mut().0.iter_mut().zip(x.as_chunks().0) {
                    [first[panel][part], second[panel][part]] =
                        self.dot_two([first[panel][part], second[panel][part]], codes, *x);
                }
                for (sums, x) in sums[paired..].iter_mut().zip(&x[paired..]) {
                    for (&codes, &x) in codes.iter().zip(x) {
                        sums[panel][part] = self.dot_quad(sums[panel][part], codes, top, x);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn settle<const P: usize, const R: usize>(self, sums: &mut [[Words; P]; R]) {
        for [first, second] in sums[..if I8MM { R } else { 0 }].as_chunks_mut().0 {
            for (low, high) in first.as_flattened_mut().iter_mut().zip(second.as_flattened_mut()) {
                // SAFETY: every Arm processor has these instructions.
                (*low, *high) = unsafe { (vuzp1q_u32(*low, *high), vuzp2q_u32(*low, *high)) };
            }
        }
    }
}
