//! Facts about NVIDIA's GPUs.

use celer_core::DType;

/// The warps that issue a `wgmma` together.
pub(crate) const WARPGROUP_WARPS: usize = 4;

/// The kernels put this much between rows in shared memory, so that the rows of an `ldmatrix` lie in different banks.
pub(crate) const ROW_PADDING_BYTES: usize = 16;

/// The bytes that a row of this many bf16 takes there, with its padding.
pub(crate) fn padded_row_bytes(len: usize) -> usize {
    len * DType::Bf16.bytes() + ROW_PADDING_BYTES
}

/// The size of a `Mailbox` of mailbox.cuh, which is that of the widest load.
pub(crate) const MAILBOX_BYTES: usize = 16;

/// The compute capability of Ampere, the first with bf16 tensor cores.
pub(crate) const OLDEST_ARCHITECTURE: u32 = 80;

/// The feature that allows sm_90a's instructions: `wgmma`, the TMA, clusters and programmatic dependent launch.
pub(crate) const HOPPER: &str = "hopper";

/// Whether a GPU takes the kernels for Hopper, which `portable` turns off. Later architectures dropped `wgmma`,
/// so they take the kernels for Ampere.
pub(crate) fn is_hopper(architecture: u32, portable: bool) -> bool {
    architecture == 90 && !portable
}
