//! The launch of merge_splits.cu, which follows an attention kernel that splits a row's keys among blocks.

use anyhow::Result;
use celer_core::ops::Attention;

use crate::launch::block_threads;
use crate::{
    Address, Builder, CacheArg, DeviceStep, KernelSource, Launch, RowsArg, ScoringArg, SplitsArg, Tensor,
    kernel_file, kernel_struct,
};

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
    threads: usize,
    value_dim: usize,
    window: i32,
    scoring: ScoringArg,
    y: Tensor,
}

impl SplitMerge {
    pub fn new(builder: &mut Builder, attention: &Attention, y: Tensor) -> Result<Self> {
        let value_dim = attention.cache.layout.value_dim();
        let threads = block_threads(value_dim);
        let kernel = KernelSource::new(kernel_file!("merge_splits.cu"), "merge_splits")
            .define("VALUE_DIM", value_dim)
            .define("Y", y.dtype)
            .define("THREADS", threads);
        let window = CacheArg::new(builder, attention.cache)?.window;
        Ok(Self { kernel, threads, value_dim, window, scoring: ScoringArg::new(builder, attention)?, y })
    }

    /// The size of a `Partial` of splits.cuh: a sum of values, with its greatest score and its total weight.
    pub fn partial_bytes(&self) -> usize {
        (self.value_dim + 2) * size_of::<f32>()
    }

    /// Merges `rows` rows, which are those `listed`, or else the step's first.
    pub fn launch(&self, step: &DeviceStep, rows: usize, listed: Address, splits: SplitsArg) -> Launch {
        let &Self { window, scoring, y, .. } = self;
        let args = MergeSplitsArgs { rows: step.rows, listed, splits, window, scoring, y: y.arg() };
        let grid = [rows, y.width / self.value_dim, self.value_dim.div_ceil(self.threads)];
        let launch = self.kernel.launch(grid, self.threads).inlinable().args(args);
        if rows == step.shape.rows { launch.forwards(y, rows) } else { launch }
    }
}
