//! The launch of a kernel that takes a recurrence through a span one token after another. See recurrence.cuh.

use crate::{DeviceStep, KernelSource, Launch, WARP_SIZE};

const WARPS: usize = 8;
/// The rows of a state that one warp keeps.
const WARP_CHANNELS: usize = 4;

pub(super) struct SequentialKernel {
    source: KernelSource,
    blocks_per_span: usize,
}

impl SequentialKernel {
    /// Each head's state has a row of `state_width` elements for each of its channels.
    pub(super) fn new(source: KernelSource, heads: usize, head_channels: usize, state_width: usize) -> Self {
        let source = source
            .define("HEAD_CHANNELS", head_channels)
            .define("STATE_WIDTH", state_width)
            .define("WARPS", WARPS)
            .define("WARP_CHANNELS", WARP_CHANNELS);
        Self { source, blocks_per_span: (heads * head_channels.div_ceil(WARP_CHANNELS)).div_ceil(WARPS) }
    }

    pub(super) fn launch(&self, step: &DeviceStep, runs: usize) -> Launch {
        let grid = [step.shape.short_spans + runs, self.blocks_per_span, 1];
        self.source.launch(grid, WARPS * WARP_SIZE).inlinable()
    }
}
