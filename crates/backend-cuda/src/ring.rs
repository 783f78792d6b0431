//! The host's side of ring.cuh, the ring buffer that feeds both matmul kernels.

/// The most stages that a ring has barriers for.
pub(crate) const MAX_STAGES: usize = 24;

/// With fewer stages than this, the consumers would often have to wait for the producers.
pub(crate) const MIN_GOOD_STAGES: usize = 3;
