//! The launch of merge_splits.cu, which follows an attention kernel that splits a row's keys among blocks.

use anyhow::Result;
use celer_core::ops::Attention;

use crate::launch::block_threads;
use crate::{
    Address, Builder, CacheArg, DeviceStep, KernelSource, Launch, RowsArg, ScoringArg, SplitsArg, Tensor,
    kernel_file, kernel_struct,
};

/// The partials that a lane has registers to load at once.
const LANE_BATCH: usize = 16;
/// The lanes that share an element, if there are more partials than that.
const SHARING_LANES: usize = 4;

kernel_struct! {
    struct MergeSplitsArgs {
        rows: Address as "const Row*",
        /// The indices of the rows that attend, or null if all do.
        listed: Address as "const u32*",
        splits: SplitsArg,
        /// The cache's window.
        window: i32,
        scoring: ScoringArg,
        y: RowsArg as "Rows<Y>",
    }
}

pub struct SplitMerge {
    kernel: KernelSource,
    value_dim: usize,
    window: i32,
    scoring: ScoringArg,
    y: Tensor,
}

impl SplitMerge {
    pub fn new(builder: &mut Builder, attention: &Attention, y: Tensor) -> Result<Self> {
        let value_dim = attention.cache.layout.value_dim();
        let kernel = KernelSource::new(kernel_file!("merge_splits.cu"), "merge_splits")
            .define("VALUE_DIM", value_dim)
            .define("Y", y.dtype)
            .define("LANE_BATCH", LANE_BATCH);
        let window = CacheArg::new(builder, attention.cache)?.window;
        Ok(Self { kernel, value_dim, window, scoring: ScoringArg::new(builder, attention)?, y })
    }

    /// The size of a `Partial` of splits.cuh: a sum of values, with its greatest score and its total weight.
    pub fn partial_bytes(&self) -> usize {
        (self.value_dim + 2) * size_of::<f32>()
    }

    /// Merges `rows` rows, which are those `listed`, or else the step's first.
    pub fn launch(&self, step: &DeviceStep, rows: usize, listed: Address, splits: SplitsArg) -> Launch {
        let &Self { window, scoring, y, .. } = self;
        let args = MergeSplitsArgs { rows: step.rows, listed, splits, window, scoring, y: y.arg() };
        let lanes = if splits.most as usize > LANE_BATCH { SHARING_LANES } else { 1 };
        let threads = block_threads(self.value_dim * lanes);
        let grid = [rows, y.width / self.value_dim, (self.value_dim * lanes).div_ceil(threads)];
        let kernel = self.kernel.clone().define("THREADS", threads).define("LANES", lanes);
        let launch = kernel.launch(grid, threads).inlinable().args(args);
        if rows == step.shape.rows { launch.forwards(y, rows) } else { launch }
    }
}
