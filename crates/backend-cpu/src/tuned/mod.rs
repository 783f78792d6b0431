//! The SIMD kernels. Each is written once, over the [vector layer](crate::simd).
//!
//! Ops that only copy or add have none, since the compiler already runs their plain kernels at the speed of
//! the cache.

mod attention;
mod bidirectional;
mod elementwise;
mod layer_norm;
mod matmul;
mod recurrent;
mod scan;
mod sparse;

const NAME: &str = "simd";
const PRIORITY: i32 = 10;
