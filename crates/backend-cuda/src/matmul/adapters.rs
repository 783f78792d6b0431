//! The adapters in a matmul's epilogue, and the launch of shrink.cu, which goes ahead of that matmul.

use anyhow::Result;
use celer_core::ops::AdapterFactors;
use celer_core::{DType, KernelChoice};
use celer_gpu_kernels::{
    Address, Builder, DeviceStep, EpilogueArg, KernelSource, Launch, Operands, RowsArg, TILE_COLS, TILE_ROWS,
    Tensor, WARP_SIZE, kernel_file, kernel_struct,
};

use super::gemm::Overlap;
use super::problem::Problem;
use super::skinny_shape::FRAGMENT_ITEMS;
use crate::hardware::MAILBOX_BYTES;

const WARPS: usize = 8;
/// A block finds its rows among this many, with one in each lane.
const TILE_TOKENS: usize = WARP_SIZE;
/// What a tile of rows aims at. With more, the kernel could not be a phase of the megakernel.
const BLOCKS_PER_SM: usize = 2;
const MAX_SPLITS: usize = 8;
/// A split of K has at least this many columns, which a block loads all at once.
const MIN_SPLIT_COLS: usize = 1024;

kernel_struct! {
    /// See adapters.cuh. All are null in a matmul that has no adapters.
    #[derive(Default)]
    pub(super) struct AdaptersArg as Adapters {
        /// The adapter of each row.
        ids: Address as "const u32*",
        /// Each row's input, times its adapter's down factor.
        shrunk: Address as "bf16*",
        up: Address as "const bf16*",
    }

    struct ShrinkArgs {
        x: RowsArg as "Rows<X>",
        adapters: AdaptersArg,
        down: Address as "const bf16*",
        /// Where the splits of K exchange their sums. It is all zeros between kernels.
        mailboxes: Address as "Mailbox*",
        /// Where each row's factor for a split norm goes, or null if it is not wanted.
        rescales: Address as "float*",
        /// What each row's input was multiplied by as it was rounded to FP8, or null.
        input_scales: Address as "const float*",
        epilogue: EpilogueArg,
        down_pitch: i32,
        rows: i32,
        splits: i32,
    }
}

pub(super) struct Adapters {
    pub(super) arg: AdaptersArg,
    factors: AdapterFactors,
    /// Theirs, once it is padded to whole tiles.
    rank: usize,
    down: Address,
    mailboxes: Address,
}

/// What a GEMM has in its workspace for each row, as [`ShrinkArgs`] takes it.
#[derive(Clone, Copy, Default)]
pub(super) struct RowFactors {
    pub(super) rescales: Address,
    pub(super) input_scales: Address,
}

impl Adapters {
    pub(super) fn new(
        builder: &mut Builder,
        operands: &Operands,
        factors: AdapterFactors,
        ids: Tensor,
    ) -> Result<Self> {
        let AdapterFactors { count, down, up, .. } = factors;
        let rank = factors.rank().next_multiple_of(TILE_ROWS);
        let results = builder.max_rows(ids.rows) * factors.parts() * rank;
        // Matmuls share this memory if their needs round to the same size.
        let mut shared = |name, bytes: usize| builder.shared_zeroed(name, bytes.next_power_of_two());
        let shrunk = shared("shrunk inputs", results * DType::Bf16.bytes())?;
        let mailboxes = (MAX_SPLITS - 1) * (results * size_of::<f32>()).next_multiple_of(MAILBOX_BYTES);
        let mailboxes = shared("mailboxes for shrinking", mailboxes)?;

        let down = builder.bf16_rows(
            down,
            count * factors.parts(),
            [rank, down.cols.next_multiple_of(TILE_COLS)],
        )?;
        let up = builder.bf16_rows(up, count, [operands.matrix.rows, rank])?;
        Ok(Self { arg: AdaptersArg { ids: ids.data, shrunk, up }, factors, rank, down, mailboxes })
    }

    /// Sets the macros of adapters.cuh.
    pub(super) fn define(adapters: Option<&Self>, kernel: KernelSource) -> KernelSource {
        let parts = adapters.map_or(&[0][..], |own| &own.factors.part_rows[..own.factors.parts()]);
        let starts =
            Vec::from_iter((0..parts.len()).map(|part| parts[..part].iter().sum::<usize>().to_string()));
        kernel
            .define("ADAPTED", adapters.is_some())
            .define("ADAPTER_RANK", adapters.map_or(TILE_ROWS, |own| own.rank))
            .define("ADAPTER_PARTS", parts.len())
            .define("PART_STARTS", starts.join(","))
    }

    pub(super) fn shrink(
        &self,
        problem: &Problem,
        step: &DeviceStep,
        row_factors: RowFactors,
        overlap: Overlap,
    ) -> Launch {
        let x = problem.operands.x;
        let rows = step.count(x.rows);
        let splits = self.splits(problem, rows, step.shape.kernel_choice.for_rows(x.rows));
        let blocks_per_adapter = splits * self.rank_tiles();
        let most_adapters = (BLOCKS_PER_SM * problem.hardware.processors / blocks_per_adapter).max(1);
        let adapters =
            (self.factors.count - 1).min(rows).min(TILE_TOKENS).min(step.shape.sequences).min(most_adapters);
        let layers = adapters.max(1) + usize::from(row_factors.rescales != Address::NULL);

        let fragments = if rows <= TILE_TOKENS { 1 } else { TILE_TOKENS / FRAGMENT_ITEMS };
        let kernel = problem
            .kernel(kernel_file!("shrink.cu"), "shrink")
            .define("WHOLE_VECTORS", problem.input_is_ready())
            .define("BESIDE_GEMM", overlap == Overlap::WithShrink)
            .define("WARPS", WARPS)
            .define("FRAGMENTS", fragments)
            .define("MAX_SPLITS", MAX_SPLITS);
        let launch =
            kernel.launch([blocks_per_adapter, layers, rows.div_ceil(TILE_TOKENS)], WARPS * WARP_SIZE);
        launch.shared(WARPS * fragments * FRAGMENT_ITEMS * TILE_ROWS * size_of::<f32>()).args(ShrinkArgs {
            x: x.arg(),
            adapters: self.arg,
            down: self.down,
            mailboxes: self.mailboxes,
            rescales: row_factors.rescales,
            input_scales: row_factors.input_scales,
            epilogue: problem.operands.epilogue,
            down_pitch: problem.padded_cols() as i32,
            rows: rows as i32,
            splits: splits as i32,
        })
    }

    fn rank_tiles(&self) -> usize {
        self.factors.parts() * self.rank / TILE_ROWS
    }

    /// The splits of K, which settle the order of the sums. Many rows fill the GPU with fewer.
    fn splits(&self, problem: &Problem, rows: usize, choice: KernelChoice) -> usize {
        let nominal_rows = match choice {
            KernelChoice::BySize => rows,
            KernelChoice::Prefill => KernelChoice::PREFILL_ROWS,
            KernelChoice::Decode => TILE_TOKENS,
        };
        let blocks = nominal_rows.div_ceil(TILE_TOKENS) * self.rank_tiles();
        let wanted = BLOCKS_PER_SM * problem.hardware.processors / blocks;
        wanted.min(problem.padded_cols() / MIN_SPLIT_COLS).clamp(1, MAX_SPLITS)
    }
}
