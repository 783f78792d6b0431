//! Launch sizes for gemm.cu, the product for many rows.

use std::ptr;

use celer_gpu_kernels::{
    Address, Arg, KernelSource, Launch, Operands, TILE_COLS, TILE_ROWS, Tensor, kernel_file,
};
use cudarc::driver::sys::{self, CUtensorMapDataType as DataType, CUtensorMapSwizzle as Swizzle};

use crate::chain::MOST_STAGES;
use crate::driver::output;
use crate::product::{JobsArg, TensorProduct};

/// Weight rows for each warpgroup.
const GROUP_ROWS: usize = 4 * TILE_ROWS;
/// The swizzled inputs start at a multiple of this.
const ALIGNMENT: usize = 1024;

/// How a product is cut into blocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiling {
    warpgroups: usize,
    pub(crate) tokens: usize,
    /// Blocks that share out the columns.
    split: usize,
    blocks_per_sm: usize,
    /// Runs of up to `tokens` inputs, at most.
    pub(crate) jobs: usize,
}

impl Tiling {
    pub(crate) fn choose(product: &TensorProduct, rows: usize) -> Self {
        let (matrix, items) = (product.operands.matrix, product.items(rows));
        // A router favours some experts, so a job should hold more than the average.
        let typical =
            if product.is_stack() { (3 * items).div_ceil(2 * matrix.count).min(rows) } else { rows };
        let new = |warpgroups, tokens: usize, split, blocks_per_sm| {
            let jobs =
                if product.is_stack() { items / tokens + matrix.count } else { items.div_ceil(tokens) };
            Self { warpgroups, tokens, split, blocks_per_sm, jobs: jobs.min(items) }
        };
        let tokens = typical.next_power_of_two().clamp(16, 128);
        let mut shapes = vec![(2, tokens, if tokens < 128 { 2 } else { 1 }), (2, tokens, 1)];
        if product.hopper {
            shapes.push((3, tokens, 1));
            shapes.extend((typical > 128).then_some((2, 256, 1)));
        }
        let can_split = product.hopper && !product.is_stack();
        let splits =
            [1, 2, 4, 8].into_iter().filter(|&split| split == 1 || can_split && 4 * split <= matrix.chunks());
        let options =
            splits.flat_map(|split| shapes.iter().map(move |shape| new(shape.0, shape.1, split, shape.2)));
        let best = options.filter(|tiling| tiling.fits(product)).min_by_key(|tiling| tiling.cost(product));
        best.unwrap_or(new(1, tokens, 1, 1))
    }

    /// An estimate of the time in nanoseconds, fitted to an H100.
    fn cost(&self, product: &TensorProduct) -> usize {
        let matrix = product.operands.matrix;
        let blocks = self.jobs * matrix.rows.div_ceil(self.warpgroups * GROUP_ROWS) * self.split;
        // Clusters must lie within one group of SMs, and the groups' sizes leave some over.
        let usable = product.hardware.processors * if self.split > 2 { 10 } else { 11 } / 11;
        let per_sm = blocks.div_ceil(usable);
        let together = per_sm.min(self.blocks_per_sm);
        // A warpgroup's four tiles take the longer of the tensor cores' time and the memory's.
        let chunk = together * self.warpgroups * (self.tokens * 8 / 7).max(matrix.tile_bytes() / 6) + 80;
        let ends = 2000 + self.warpgroups * self.tokens * 12 + if self.split > 1 { 500 } else { 0 };
        per_sm.div_ceil(together) * (matrix.chunks().div_ceil(self.split) * chunk + ends)
    }

    fn stage_bytes(&self, product: &TensorProduct) -> usize {
        self.tokens * TILE_COLS * 2 + 4 * self.warpgroups * product.operands.matrix.tile_bytes()
    }

    /// The block's sums, which take the ring's place at the end.
    fn sums_bytes(&self) -> usize {
        self.tokens * (self.warpgroups * GROUP_ROWS + 4) * 4
    }

    fn stages(&self, product: &TensorProduct) -> usize {
        ((product.shared_budget(self.blocks_per_sm) - ALIGNMENT) / self.stage_bytes(product)).min(MOST_STAGES)
    }

    fn fits(&self, product: &TensorProduct) -> bool {
        self.stages(product) >= 3
            && self.sums_bytes() + ALIGNMENT <= product.shared_budget(self.blocks_per_sm)
    }
}

pub(crate) fn launch(
    product: &TensorProduct,
    tiling: Tiling,
    x: Tensor,
    items: usize,
    jobs: JobsArg,
    rescales: Address,
) -> Launch {
    let Operands { matrix, slots, epilogue, .. } = product.operands;
    let Tiling { warpgroups, tokens, split, .. } = tiling;
    let mut kernel = (product.operands.kernel.sibling(kernel_file!("gemm.cu"), "gemm"))
        .define("WARPGROUPS", warpgroups)
        .define("TOKENS", tokens)
        .define("BLOCKS_PER_SM", tiling.blocks_per_sm);
    let (tile_rows, tile_bytes) = (matrix.count * matrix.tile_rows(), matrix.tile_bytes());
    let (weights, inputs) = if product.hopper {
        kernel = with_wgmma(kernel, tokens);
        // A box is at most 256 elements wide, so a tile's bytes count as 8-byte elements, in up to two runs.
        let runs = tile_bytes.div_ceil(2048);
        let run = tile_bytes / runs;
        let weights = Map {
            data: matrix.tiles,
            element: DataType::CU_TENSOR_MAP_DATA_TYPE_UINT64,
            size: [run / 8, runs * matrix.chunks(), tile_rows],
            strides: [run, matrix.chunks() * tile_bytes],
            tile: [run / 8, runs, 4 * warpgroups],
            swizzle: Swizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
        };
        let inputs = Map {
            data: x.data,
            element: DataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            size: [TILE_COLS, matrix.chunks(), items],
            strides: [2 * TILE_COLS, 2 * x.stride],
            tile: [TILE_COLS, 1, tokens],
            swizzle: Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        (weights.into_arg(), inputs.into_arg())
    } else {
        (Arg::from(tile_rows as i32), x.into())
    };

    let stages = tiling.stages(product);
    let shared = (stages * tiling.stage_bytes(product)).max(tiling.sums_bytes()) + ALIGNMENT;
    let grid = [tiling.jobs, matrix.rows.div_ceil(warpgroups * GROUP_ROWS), split];
    let mut launch =
        kernel.launch(grid, 128 * warpgroups + if tokens > 128 { 128 } else { 64 }).shared(shared);
    launch.clustered = split > 1;
    launch.arg(weights).arg(inputs).arg(matrix).arg(slots).arg(jobs).arg(rescales).int(stages).arg(epilogue)
}

/// Spells out the instruction and its operands, of which there is one for every two tokens.
fn with_wgmma(kernel: KernelSource, tokens: usize) -> KernelSource {
    let sums = tokens / 2;
    let list = |range: std::ops::Range<usize>, item: fn(usize) -> String| {
        range.map(item).collect::<Vec<_>>().join(",")
    };
    let operands = |range| list(range, |index| format!("%{index}"));
    let text = format!(
        "\"wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32.bf16.bf16 {{{}}}, {{{}}}, %{}, 1, 1, 1, 0;\"",
        operands(0..sums),
        operands(sums..sums + 4),
        sums + 4
    );
    kernel
        .define("WGMMA_TEXT", text)
        .define("WGMMA_SUMS(s)", list(0..sums, |index| format!("\"+f\"(s[{index}])")))
}

/// A three-dimensional array for the copy engine, innermost first. What lies outside it reads as zero.
struct Map {
    data: Address,
    element: DataType,
    size: [usize; 3],
    /// In bytes, of the outer two dimensions.
    strides: [usize; 2],
    /// What one copy takes.
    tile: [usize; 3],
    swizzle: Swizzle,
}

impl Map {
    fn into_arg(self) -> Arg {
        Arg::Deferred(Box::new(move || {
            let (size, strides) = (self.size.map(|n| n as u64), self.strides.map(|n| n as u64));
            let tile = self.tile.map(|n| n as u32);
            // SAFETY: each array has the length that a rank of three needs, the address is only stored, and
            // the call writes the map.
            let map = unsafe {
                output(|map| {
                    sys::cuTensorMapEncodeTiled(
                        map,
                        self.element,
                        3,
                        ptr::without_provenance_mut(self.data.0 as usize),
                        size.as_ptr(),
                        strides.as_ptr(),
                        tile.as_ptr(),
                        [1; 3].as_ptr(),
                        sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                        self.swizzle,
                        sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                        sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
                    )
                })?
            };
            Ok(bytemuck::bytes_of(&map.opaque).to_vec())
        }))
    }
}
