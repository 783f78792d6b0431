//! Moves vectors to and from each type of cache.

use half::f16;

use crate::cache::Element;
use crate::simd::{LANES, ROUNDER, Simd};

pub(super) trait Stored: Element {
    fn load_lanes<S: Simd>(s: S, lanes: &[Self; LANES]) -> S::Floats;
    fn to_lanes<S: Simd>(s: S, vector: S::Floats) -> [Self; LANES];
}

impl Stored for f32 {
    #[inline(always)]
    fn load_lanes<S: Simd>(s: S, lanes: &[Self; LANES]) -> S::Floats {
        s.load(lanes)
    }

    #[inline(always)]
    fn to_lanes<S: Simd>(s: S, vector: S::Floats) -> [Self; LANES] {
        s.to_array(vector)
    }
}

impl Stored for f16 {
    #[inline(always)]
    fn load_lanes<S: Simd>(s: S, lanes: &[Self; LANES]) -> S::Floats {
        s.load_f16(bytemuck::cast_ref(lanes))
    }

    #[inline(always)]
    fn to_lanes<S: Simd>(s: S, vector: S::Floats) -> [Self; LANES] {
        bytemuck::cast(s.to_f16(vector))
    }
}

impl Stored for i8 {
    #[inline(always)]
    fn load_lanes<S: Simd>(s: S, lanes: &[Self; LANES]) -> S::Floats {
        s.convert(s.load_i8(lanes))
    }

    #[inline(always)]
    fn to_lanes<S: Simd>(s: S, vector: S::Floats) -> [Self; LANES] {
        bytemuck::cast(s.to_bytes(s.as_words(s.add(vector, s.splat(ROUNDER)))))
    }
}
