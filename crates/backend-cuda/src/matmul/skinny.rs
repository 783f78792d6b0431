//! The launch of skinny_gemm.cu, the matmul for a few rows and for stacks.

use anyhow::Result;
use celer_gpu_kernels::{
    Address, Builder, EpilogueArg, Launch, RowsArg, SlotsArg, TILE_ROWS, Tensor, TiledMatrixArg, kernel_file,
    kernel_struct,
};

use super::adapters::AdaptersArg;
use super::problem::{CHUNK_BYTES, Problem};
use super::skinny_shape::{FRAGMENT_ITEMS, MAX_EXPERT_ROWS, SkinnyShape};
use super::streaming;
use crate::hardware::{MAILBOX_BYTES, ROW_PADDING_BYTES};
use crate::megakernel::{CONSUMER_THREADS, CONSUMER_WARPS, Phase, Routing};

/// The size of the kernel's `SharedMemory`, which checks it.
const SHARED_BYTES: usize =
    (CONSUMER_WARPS * FRAGMENT_ITEMS * (TILE_ROWS + 4) + MAX_EXPERT_ROWS) * size_of::<f32>();

kernel_struct! {
    struct SkinnyGemmArgs {
        w: TiledMatrixArg,
        x: RowsArg as "Rows<bf16>",
        slots: SlotsArg,
        rows: u16,
        /// The height of a job, in tiles.
        band_tiles: u16,
        stages_in_flight: u16,
        /// Where the slices of K exchange their sums. It is all zeros between phases.
        mailboxes: Address as "Mailbox*",
        epilogue: EpilogueArg,
        adapters: AdaptersArg,
    }
}

pub(super) struct Skinny {
    /// The shape for each row count that this kernel takes, starting from one.
    shapes: Vec<SkinnyShape>,
    mailboxes: Address,
}

impl Skinny {
    pub(super) fn new(builder: &mut Builder, problem: &Problem) -> Result<Self> {
        let max_rows = builder.max_rows(problem.operands.x.rows);
        let shapes = Vec::from_iter((1..=max_rows).map_while(|rows| SkinnyShape::choose(problem, rows)));
        let mailboxes = shapes.iter().map(|shape| shape.mailboxes(problem)).max().unwrap_or(0);
        // Matmuls share the memory if their needs round to the same size.
        let bytes = (mailboxes * MAILBOX_BYTES).next_power_of_two();
        Ok(Self { shapes, mailboxes: builder.shared_zeroed("mailboxes for the slices of K", bytes)? })
    }

    pub(super) fn takes(&self, rows: usize) -> bool {
        rows <= self.shapes.len()
    }

    /// A launch that only the [megakernel](crate::megakernel) can run. `x` must be aligned bf16, in whole tiles.
    pub(super) fn launch(&self, problem: &Problem, rows: usize, x: Tensor, slots: SlotsArg) -> Launch {
        let shape = self.shapes[rows - 1];
        let matrix = problem.matrix();
        let run_bytes = shape.stage_chunks * matrix.tile_bytes();
        let weight_bytes = shape.band_tiles.next_multiple_of(shape.warp_tiles) * run_bytes;
        let input_bytes =
            rows.min(shape.group_items()) * (shape.stage_chunks * CHUNK_BYTES + ROW_PADDING_BYTES);
        let args = SkinnyGemmArgs {
            w: matrix.arg(),
            x: x.arg(),
            slots,
            rows: rows as u16,
            band_tiles: shape.band_tiles as u16,
            stages_in_flight: streaming::stages_in_flight(problem, shape.band_tiles * run_bytes),
            mailboxes: self.mailboxes,
            epilogue: problem.operands.epilogue,
            adapters: problem.adapters_arg(),
        };
        problem
            .kernel(kernel_file!("skinny_gemm.cu"), "skinny_gemm")
            .define("MATRICES", matrix.count)
            .define("MATRIX_TILE_ROWS", matrix.tile_rows())
            .define("BLOCKS", problem.hardware.processors)
            .define("ONE_ROW", rows == 1)
            .define("MAX_ROWS", MAX_EXPERT_ROWS)
            .define("ITEM_FRAGMENTS", shape.item_fragments)
            .define("WARP_TILES", shape.warp_tiles)
            .define("STAGE_CHUNKS", shape.stage_chunks)
            .define("K_SLICES", shape.k_slices)
            .define("LOCAL_SLICES", shape.local_slices)
            .define("STRANDS", shape.strands)
            .define("SHARED_BYTES", SHARED_BYTES)
            .launch([problem.hardware.processors, 1, 1], CONSUMER_THREADS)
            .shared(SHARED_BYTES)
            .args(args)
            .attach(Phase::Streaming {
                stage_bytes: weight_bytes + input_bytes,
                routing: routing(problem, rows, shape),
                ports: problem.ports(rows, x),
            })
    }
}

/// For experts, the table that expert_groups.cuh fills.
fn routing(problem: &Problem, rows: usize, shape: SkinnyShape) -> Option<Routing> {
    const GROUP_BYTES: usize = 8;
    let experts = problem.operands.matmul.stack.chosen_among()?;
    let items = problem.items(rows);
    // Each expert may end with a group that is not full.
    let groups = (items / FRAGMENT_ITEMS + experts).min(items);
    let table_bytes = (1 + groups) * GROUP_BYTES
        + experts * rows.div_ceil(u32::BITS as usize) * size_of::<u32>()
        + (experts + items) * size_of::<u16>();
    let ids = problem.operands.slots.ids.data;
    Some(Routing { ids, experts, items, group_items: shape.group_items(), table_bytes })
}
