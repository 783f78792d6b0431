//! The SIMD kernels. Each is written once, over the [vector layer](crate::simd).
//!
//! Ops that only copy or add have none, since the compiler already runs their plain kernels at the speed of
//! the cache.

mod attention;
mod elementwise;
mod matmul;
mod recurrent;

use self::attention::Angles;
use self::matmul::Schedule;
use crate::workspace::Buffer;

const NAME: &str = "simd";
const PRIORITY: i32 = 10;

/// What the kernels of one program share.
#[derive(Default)]
pub(crate) struct Shared {
    buffer: Buffer,
    schedule: Schedule,
    angles: Angles,
}

impl Shared {
    pub(crate) fn start_step(&mut self) {
        self.angles.forget();
    }
}
