//! Functions that are built from the layer's operations, the same for every instruction set.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use celer_core::ops::Activation;

use super::{LANES, Simd};
use crate::reference::elementwise::activate;

/// Adding this rounds a small float to an integer, and leaves that integer in the sum's low bits.
pub(crate) const ROUNDER: f32 = (3 << 22) as f32;

pub(crate) trait Math: Simd {
    /// The first sixteen values, or all that there are and then zeros.
    #[inline(always)]
    fn load_some(self, values: &[f32]) -> Self::Floats {
        if let Some(whole) = values.first_chunk() {
            return self.load(whole);
        }
        let mut padded = [0.0; LANES];
        padded[..values.len()].copy_from_slice(values);
        self.load(&padded)
    }

    /// Stores as many lanes as `out` has room for.
    #[inline(always)]
    fn store_some(self, a: Self::Floats, out: &mut [f32]) {
        match out.first_chunk_mut() {
            Some(whole) => *whole = self.to_array(a),
            None => out.copy_from_slice(&self.to_array(a)[..out.len()]),
        }
    }

    #[inline(always)]
    fn abs(self, x: Self::Floats) -> Self::Floats {
        self.as_floats(self.and(self.as_words(x), self.splat_word(u32::MAX >> 1)))
    }

    /// The coefficients run from the highest power down.
    #[inline(always)]
    fn polynomial<const N: usize>(self, x: Self::Floats, coefficients: [f32; N]) -> Self::Floats {
        let mut sum = self.splat(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            sum = self.mul_add(sum, x, self.splat(coefficient));
        }
        sum
    }

    /// `eˣ` to within 3e-7. It is exactly zero below -88, and stops growing at 88.
    #[inline(always)]
    fn exp(self, x: Self::Floats) -> Self::Floats {
        // With x = n ln 2 + r, the result is 2ⁿ eʳ. The first part of ln 2 is short, so its products are exact.
        const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
        let x = self.min(self.splat(88.0), self.max(self.splat(-88.0), x));
        let biased = self.mul_add(x, self.splat(LOG2_E), self.splat(ROUNDER + 127.0));
        let n = self.sub(biased, self.splat(ROUNDER + 127.0));
        let r = self.mul_add(n, self.splat(-LN_2[1]), self.mul_add(n, self.splat(-LN_2[0]), x));
        let series = self.polynomial(r, [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
        self.mul(series, self.as_floats(self.shift_left(self.as_words(biased), 23)))
    }

    /// `y * sigmoid(factor * x)`.
    #[inline(always)]
    fn times_sigmoid(self, y: Self::Floats, factor: f32, x: Self::Floats) -> Self::Floats {
        self.div(y, self.add(self.splat(1.0), self.exp(self.mul(x, self.splat(-factor)))))
    }

    /// `cap * tanh(x / cap)`.
    #[inline(always)]
    fn soft_cap(self, x: Self::Floats, cap: f32) -> Self::Floats {
        self.sub(self.times_sigmoid(self.splat(2.0 * cap), 2.0 / cap, x), self.splat(cap))
    }

    #[inline(always)]
    fn activate(self, activation: Activation, gate: Self::Floats, up: Self::Floats) -> Self::Floats {
        match activation {
            Activation::Silu => self.mul(self.times_sigmoid(gate, 1.0, gate), up),
            Activation::Gelu => self.mul(self.gelu(gate), up),
            Activation::GeluTanh => self.mul(self.times_normal_cdf_tanh(gate, gate), up),
            Activation::NormalCdf => self.mul(self.normal_cdf(gate), up),
            Activation::NormalCdfTanh => self.times_normal_cdf_tanh(up, gate),
            Activation::Step => {
                self.mul(self.load(&self.to_array(gate).map(|gate| f32::from(gate > 0.0))), up)
            }
            Activation::Sigmoid => self.times_sigmoid(up, 1.0, gate),
            Activation::Relu => self.mul(self.max(self.splat(0.0), gate), up),
            Activation::Identity => self.mul(gate, up),
            // The vector layer has no square root, and this gates too few values to need one.
            Activation::RootSigmoid => {
                self.mul(self.load(&self.to_array(gate).map(|gate| activate(activation, gate, 1.0))), up)
            }
            Activation::LimitedSilu { limit } => {
                let gate = self.min(self.splat(limit), gate);
                let up = self.max(self.splat(-limit), self.min(self.splat(limit), up));
                self.mul(self.times_sigmoid(gate, 1.0, gate), up)
            }
            Activation::ClampedSilu { alpha, limit } => {
                let gate = self.min(self.splat(limit), gate);
                let up = self.max(self.splat(-limit), self.min(self.splat(limit), up));
                self.mul(self.times_sigmoid(gate, alpha, gate), self.add(up, self.splat(1.0)))
            }
        }
    }

    /// `y` times the tanh approximation of the normal distribution function at `x`.
    #[inline(always)]
    fn times_normal_cdf_tanh(self, y: Self::Floats, x: Self::Floats) -> Self::Floats {
        let inner = self.mul(x, self.polynomial(self.mul(x, x), [0.044715, 1.0]));
        self.times_sigmoid(y, 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2, inner)
    }

    /// `erfc(size / √2)`, by formula 7.1.26 of Abramowitz and Stegun. `size` is not negative.
    #[inline(always)]
    fn normal_tails(self, size: Self::Floats) -> Self::Floats {
        let t = self.div(self.splat(1.0), self.polynomial(size, [0.327_591_1 * FRAC_1_SQRT_2, 1.0]));
        let series =
            self.polynomial(t, [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0]);
        self.mul(series, self.exp(self.mul(self.mul(size, self.splat(-0.5)), size)))
    }

    /// `max(x, 0) - |x| erfc(|x| / √2) / 2`.
    #[inline(always)]
    fn gelu(self, x: Self::Floats) -> Self::Floats {
        let size = self.abs(x);
        self.mul_add(self.mul(size, self.splat(-0.5)), self.normal_tails(size), self.max(self.splat(0.0), x))
    }

    /// A half, plus the mass between zero and `x`, which has the sign of `x`.
    #[inline(always)]
    fn normal_cdf(self, x: Self::Floats) -> Self::Floats {
        let mass = self.abs(self.polynomial(self.normal_tails(self.abs(x)), [-0.5, 0.5]));
        let sign = self.and(self.as_words(x), self.splat_word(1 << 31));
        self.add(self.splat(0.5), self.as_floats(self.or(self.as_words(mass), sign)))
    }
}

impl<S: Simd> Math for S {}
