//! The launch of a kernel that takes a recurrence through a span one token after another. See recurrence.cuh.

use crate::{Builder, DeviceStep, KernelSource, Launch, WARP_SIZE};

const WARPS: usize = 8;
/// The rows of a state that one warp keeps. With few, a span is spread over more of the GPU. With many, fewer warps
/// load each token.
const MIN_WARP_CHANNELS: usize = 4;
const MAX_WARP_CHANNELS: usize = 8;
/// More spans than this fill any GPU.
const FEW_SPANS: usize = 16;

pub(super) struct SequentialKernel {
    source: KernelSource,
    heads: usize,
    head_channels: usize,
    processors: usize,
}

impl SequentialKernel {
    /// Each head's state has a row of `state_width` elements for each of its channels.
    pub(super) fn new(
        builder: &Builder,
        source: KernelSource,
        heads: usize,
        head_channels: usize,
        state_width: usize,
    ) -> Self {
        let source = source
            .define("HEAD_CHANNELS", head_channels)
            .define("STATE_WIDTH", state_width)
            .define("WARPS", WARPS);
        Self { source, heads, head_channels, processors: builder.hardware().processors }
    }

    pub(super) fn launch(&self, step: &DeviceStep, runs: usize) -> Launch {
        let spans = step.shape.short_spans;
        let warp_channels = if spans > FEW_SPANS { MAX_WARP_CHANNELS } else { self.channels_for_one_wave() };
        let grid = [spans + runs, self.blocks_per_span(warp_channels), 1];
        self.source.clone().define("WARP_CHANNELS", warp_channels).launch(grid, WARPS * WARP_SIZE).inlinable()
    }

    /// In the megakernel, an SM's second block would start only when its first had finished.
    fn channels_for_one_wave(&self) -> usize {
        let fits = |&channels: &usize| self.blocks_per_span(channels) <= self.processors;
        (MIN_WARP_CHANNELS..=MAX_WARP_CHANNELS).find(fits).unwrap_or(MIN_WARP_CHANNELS)
    }

    fn blocks_per_span(&self, warp_channels: usize) -> usize {
        (self.heads * self.head_channels.div_ceil(warp_channels)).div_ceil(WARPS)
    }
}
