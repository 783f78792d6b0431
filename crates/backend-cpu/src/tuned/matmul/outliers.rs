//! Multiplies the inputs that [rounding](super::rounding) has left in f32.

use super::codes::{Scaling, Unpacker, decode};
use super::rounding::OUTLIER_HEADER;
use crate::matrix::Layout;
use crate::simd::Simd;

/// An input adds exactly zero for a column that only its neighbours need, so they never change its result.
#[inline(always)]
pub(super) fn add_outliers<S: Simd, const P: usize, const R: usize>(
    s: S,
    layout: &Layout,
    unpacker: Unpacker,
    scaling: &Scaling,
    panels: [&[u8]; P],
    outliers: &[u32],
    totals: &mut [[S::Floats; P]; R],
) {
    let mut sums = *totals;
    for outlier in outliers.chunks_exact(OUTLIER_HEADER + R) {
        let (start, col) = (outlier[0] as usize * layout.section_bytes, outlier[1] as usize);
        // Only a super-block has several groups, and their width is a power of two.
        let group = col >> layout.group.trailing_zeros();
        let mut weights = [s.splat(0.0); P];
        for (weight, panel) in weights.iter_mut().zip(panels) {
            let quad = unpacker.quad_of_section(s, &panel[start + layout.header_bytes..], col / 4);
            *weight = decode(s, quad, col % 4, scaling.of_group(s, &panel[start..], group));
        }
        for (sums, &x) in sums.iter_mut().zip(&outlier[OUTLIER_HEADER..]) {
            for (sum, &weight) in sums.iter_mut().zip(&weights) {
                *sum = s.mul_add(weight, s.splat(f32::from_bits(x)), *sum);
            }
        }
    }
    *totals = sums;
}
