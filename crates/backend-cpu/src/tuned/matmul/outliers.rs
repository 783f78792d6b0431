//! Multiplies the inputs that [rounding](super::rounding) has left in f32.

use super::codes::{Scaling, Unpacker};
use super::rounding::Outlier;
use crate::matrix::Layout;
use crate::simd::Simd;

#[inline(always)]
pub(super) fn add_outliers<S: Simd, const P: usize, const R: usize>(
    s: S,
    layout: &Layout,
    unpacker: Unpacker,
    scaling: &Scaling,
    panels: [&[u8]; P],
    outliers: &[Outlier],
    totals: &mut [[S::Floats; P]; R],
) {
    for outlier in outliers {
        let (start, col) = (outlier.section as usize * layout.section_bytes, outlier.col as usize);
        // Only a super-block has several groups, and their width is a power of two.
        let group = col >> layout.group.trailing_zeros();
        for (total, panel) in totals[outlier.input as usize % R].iter_mut().zip(panels) {
            let [scale, bias] = scaling.of_group(s, &panel[start..], group);
            let code = s.convert(unpacker.column(s, &panel[start + layout.header_bytes..], col));
            *total = s.mul_add(s.mul_add(code, scale, bias), s.splat(outlier.value), *total);
        }
    }
}
