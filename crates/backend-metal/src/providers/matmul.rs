//! Matmul: a GEMV kernel for steps of few rows, and a tiled GEMM for the others.

use anyhow::{Context, Result};
use celer_core::ops::{self, Matmul, MatmulInputs, Stack};
use celer_core::{BATCH_INVARIANT_ROWS, Call, Format, Query, Support, View, require};
use celer_gpu_runtime::Gate;

use super::{COOPERATIVE, COOPERATIVE_PRIORITY, PORTABLE, THREADS, has_cooperative_matrices, workgroup_size};
use crate::buffer::{BufferId, VEC4_BYTES, WORD_BYTES};
use crate::dispatch::SKIP;
use crate::matrix::{OCTET_COLS, PANEL_ROWS, PanelMatrix};
use crate::{Builder, Shader, Source, kernels, provide};

provide!(ops::MATMUL, PORTABLE, portable, 0, supports_portable);
provide!(ops::MATMUL, COOPERATIVE, cooperative, COOPERATIVE_PRIORITY, supports_cooperative);

// The epilogue in matmul.wgsl pairs each row with the one half a panel further on.
const _: () = assert!(PANEL_ROWS == 2 * ops::GATE_RUN);

/// Steps of up to this many rows go through gemv.wgsl, unless they ask for prefill's kernels.
const MAX_GEMV_ROWS: usize = 16;
// Short steps must be bit-identical to each other, so they must all take the same kernel.
const _: () = assert!(MAX_GEMV_ROWS >= BATCH_INVARIANT_ROWS);
/// The rows that share one reading of the weights there.
const GEMV_SHARED_ROWS: usize = 4;
/// The threads that it takes to cover a panel there.
const GEMV_PANEL_THREADS: usize = 4;
/// About as many threads as the largest GPUs keep in flight in that kernel.
const GEMV_BUSY_THREADS: usize = 1 << 17;

/// The size of a tile in tiles.wgsl.
const TILE_ITEMS: usize = 64;
const TILE_PANELS: usize = 8;
/// A tile's entry in `expert_tiles` is its expert and then its items.
const TILE_WORDS: usize = 1 + TILE_ITEMS;
/// With fewer items than this for the average expert, tiles would be mostly padding.
const MIN_TILED_ITEMS_PER_EXPERT: usize = 4;

/// In coop_gemm.wgsl, each subgroup takes a square of the tile with this side.
const SUBTILE_SIZE: usize = 32;
const SUBTILES: usize = TILE_ITEMS * TILE_PANELS * PANEL_ROWS / (SUBTILE_SIZE * SUBTILE_SIZE);
/// The columns that it stages at once.
const STAGE_COLS: usize = 64;
/// The columns that a thread takes in inputs_to_f16.wgsl, unless the row is too short or too long for that.
const CONVERT_THREAD_COLS: usize = 16;

fn supports_portable(query: &Query) -> Support {
    let op = query.node.expect(ops::MATMUL)?;
    require(op.input_norm().is_none(), "every workgroup would have to normalise the input again")?;
    require(!op.has_split_norm(), "its kernels don't split a norm")?;
    require(op.epilogue.adapters.is_none(), "its kernels leave adapters to matmuls of their own")?;
    require(op.epilogue.self_gate.is_none(), "its kernels gate only by a second projection")?;
    celer_gpu_runtime::supports_format(query.module.weight(op.weight)?)
}

fn supports_cooperative(query: &Query) -> Support {
    has_cooperative_matrices(query)?;
    supports_portable(query)
}

fn portable(builder: &mut Builder, call: &Call) -> Result<()> {
    let matmul = MatmulCall::new(builder, call)?;
    matmul.add_gemv(builder)?;
    if matmul.max_tiles == 0 {
        return Ok(());
    }
    matmul.add_sort_by_expert(builder)?;
    matmul.add_gemm(builder)
}

fn cooperative(builder: &mut Builder, call: &Call) -> Result<()> {
    let matmul = MatmulCall::new(builder, call)?;
    matmul.add_gemv(builder)?;
    if matmul.max_tiles == 0 {
        return Ok(());
    }
    matmul.add_sort_by_expert(builder)?;
    matmul.add_cooperative_gemm(builder)
}

/// Decides which kernel a step takes. An item is one vector to multiply, as in matmul.wgsl.
#[derive(Clone, Copy)]
struct Tiling {
    stack: Stack,
    /// The items in each row: one, or one for each head or chosen expert.
    slots: usize,
}

impl Tiling {
    /// Whether gemv.wgsl is the kernel for this many rows.
    fn uses_gemv(self, rows: usize) -> bool {
        let has_sparse_tiles = self
            .stack
            .chosen_among()
            .is_some_and(|experts| rows * self.slots < MIN_TILED_ITEMS_PER_EXPERT * experts);
        rows <= MAX_GEMV_ROWS || has_sparse_tiles
    }

    /// The most tiles that this many rows can need. It is zero if `nominal_rows` leaves the work to gemv.wgsl.
    fn tiles(self, rows: usize, nominal_rows: usize) -> usize {
        if self.uses_gemv(nominal_rows) {
            return 0;
        }
        let items = rows * self.slots;
        match self.stack {
            Stack::One | Stack::PerHead(_) => rows.div_ceil(TILE_ITEMS) * self.slots,
            // Each expert that has an item may leave one tile partly filled.
            Stack::PerExpert(experts) | Stack::PerAdapter(experts) => items / TILE_ITEMS + experts.min(items),
        }
    }
}

struct MatmulCall {
    op: Matmul,
    inputs: MatmulInputs<View>,
    y: View,
    matrix: PanelMatrix,
    bias: Option<BufferId>,
    tiling: Tiling,
    /// The rows and the tiles of the largest step.
    max_rows: usize,
    max_tiles: usize,
}

impl MatmulCall {
    fn new(builder: &mut Builder, call: &Call) -> Result<Self> {
        let op = *call.node.expect(ops::MATMUL)?;
        let inputs = op.inputs(&call.inputs)?;
        let slots = match inputs.expert_ids {
            Some(expert_ids) => expert_ids.width,
            None => op.stack.matrices(),
        };
        let tiling = Tiling { stack: op.stack, slots };
        let max_rows = builder.max_rows(inputs.x.rows);
        Ok(Self {
            op,
            inputs,
            y: call.outputs[0],
            matrix: builder.matrix(op.weight, op.stack.matrices())?,
            bias: builder.weight_table(op.bias)?,
            tiling,
            max_rows,
            max_tiles: tiling.tiles(max_rows, builder.plan.max_nominal_rows(builder.graph, inputs.x.rows)),
        })
    }

    /// A shader with what matmul.wgsl needs.
    fn shader(&self, kernel: Source, threads: usize) -> Shader {
        let x = &self.inputs.x;
        let cols = self.matrix.weight.cols;
        // A row is either one input that all its slots share, or an input for each slot.
        let x_slot_stride = if x.width == cols { 0 } else { cols };
        let x_is_aligned = x.offset.is_multiple_of(VEC4_BYTES) && x_slot_stride.is_multiple_of(4);
        let stack = match self.op.stack {
            Stack::One => "ONE_MATRIX",
            Stack::PerHead(_) => "PER_HEAD",
            Stack::PerExpert(_) | Stack::PerAdapter(_) => "PER_EXPERT",
        };
        self.matrix
            .bind(Shader::new(kernel, threads))
            .define("STACK", stack)
            .define("PADDED_COLS", cols < self.matrix.padded_cols())
            .activation(Gate::new(self.op.epilogue.gate))
            .u32_arg("cols", cols)
            .u32_arg("features", self.matrix.rows_per_matrix())
            .u32_arg("slots", self.tiling.slots)
            .u32_arg("x_slot_stride", x_slot_stride)
            .f32_arg("residual_factor", self.op.epilogue.residual.unwrap_or(0.0))
            .table("bias", self.bias)
            .vec4_value("x", x, x_is_aligned)
            .indices("expert_ids", &self.inputs.expert_ids)
            .value("residual", &self.inputs.residual)
            .value("y", &self.y)
    }

    /// Adds one variant of gemv.wgsl that takes rows singly, and one that takes several at once where they can.
    fn add_gemv(&self, builder: &mut Builder) -> Result<()> {
        let shader = self.gemv_shader();
        let tiling = self.tiling;
        let panels = self.matrix.panels_per_matrix();
        // Rows that go to different experts have no reading of the weights to share.
        let can_share = self.inputs.expert_ids.is_none() && self.max_rows > 1;

        builder.dispatch(shader.clone().constant("ITEMS", 1), move |step| {
            let shares = can_share && step.rows > 1;
            if tiling.uses_gemv(step.nominal_rows) && !shares {
                [step.rows, panels, tiling.slots]
            } else {
                SKIP
            }
        })?;
        if !can_share {
            return Ok(());
        }
        builder.dispatch(shader.constant("ITEMS", GEMV_SHARED_ROWS), move |step| {
            if tiling.uses_gemv(step.nominal_rows) && step.rows > 1 {
                [step.rows.div_ceil(GEMV_SHARED_ROWS), panels, tiling.slots]
            } else {
                SKIP
            }
        })
    }

    fn gemv_shader(&self) -> Shader {
        // A chunk must lie within one quantization group. Narrow codes take longer chunks, to keep their loads wide.
        let chunk_cols = match self.matrix.weight.format {
            Format::Quantized(q) if q.group.is_multiple_of(32) && q.code.bits() <= 4 => 32,
            Format::Quantized(_) => 16,
            Format::Dense(_) => 8,
        };
        // More threads mean a longer reduction. So a panel gets no more than it takes to fill the GPU, and few enough
        // that each has two chunks, one to sum and one to prefetch.
        let to_fill_gpu = GEMV_BUSY_THREADS / (self.matrix.panels_per_matrix() * self.tiling.slots);
        let with_two_chunks = GEMV_PANEL_THREADS * self.matrix.weight.cols.div_ceil(2 * chunk_cols);
        let threads = workgroup_size(to_fill_gpu.min(with_two_chunks));
        self.shader(kernels::GEMV, threads).constant("CHUNK_OCTETS", chunk_cols / OCTET_COLS)
    }

    /// Gives a shader what tiles.wgsl needs.
    fn with_tiles(&self, builder: &mut Builder, shader: Shader) -> Result<Shader> {
        let expert_tiles = builder.workspace("expert_tiles", WORD_BYTES * TILE_WORDS * self.max_tiles)?;
        Ok(shader
            .constant("TILE_ITEMS", TILE_ITEMS)
            .constant("TILE_PANELS", TILE_PANELS)
            .constant("TILE_WORDS", TILE_WORDS)
            .buffer("expert_tiles", "u32", expert_tiles))
    }

    /// Adds a shader with the grid that tiles.wgsl describes.
    fn dispatch_tiles(&self, builder: &mut Builder, shader: Shader) -> Result<()> {
        let tiling = self.tiling;
        let panel_groups = self.matrix.panels_per_matrix().div_ceil(TILE_PANELS);
        builder.dispatch(shader, move |step| [tiling.tiles(step.rows, step.nominal_rows), panel_groups, 1])
    }

    fn add_sort_by_expert(&self, builder: &mut Builder) -> Result<()> {
        let Some(expert_ids) = &self.inputs.expert_ids else { return Ok(()) };
        let shader = self
            .with_tiles(builder, Shader::new(kernels::SORT_BY_EXPERT, THREADS))?
            .constant("EXPERTS", self.matrix.count)
            .indices("expert_ids", expert_ids);
        let tiling = self.tiling;
        builder
            .dispatch(shader, move |step| if tiling.uses_gemv(step.nominal_rows) { SKIP } else { [1, 1, 1] })
    }

    fn add_gemm(&self, builder: &mut Builder) -> Result<()> {
        let shader = self.with_tiles(builder, self.shader(kernels::GEMM, THREADS))?;
        self.dispatch_tiles(builder, shader)
    }

    /// Adds a dispatch that rounds the inputs to f16, and then the matmul.
    fn add_cooperative_gemm(&self, builder: &mut Builder) -> Result<()> {
        const F16_BYTES: usize = 2;
        let fragment_size = builder.hardware.fragment_size.context("the GPU has no cooperative matrices")?;
        let padded_cols = self.matrix.padded_cols();
        let max_items = self.max_tiles * TILE_ITEMS;
        let inputs_f16 = builder.workspace("inputs_f16", F16_BYTES * max_items * padded_cols)?;
        let item_scales = builder.workspace("item_scales", WORD_BYTES * max_items)?;

        let threads = workgroup_size(padded_cols / CONVERT_THREAD_COLS);
        let convert = self
            .with_tiles(builder, self.shader(kernels::INPUTS_TO_F16, threads))?
            .constant("FRAGMENT_SIZE", fragment_size)
            .u32_arg("padded_cols", padded_cols)
            .buffer("inputs_f16", "vec4h", inputs_f16)
            .buffer("item_scales", "f32", item_scales);
        let tiling = self.tiling;
        builder.dispatch(convert, move |step| [TILE_ITEMS, tiling.tiles(step.rows, step.nominal_rows), 1])?;

        let threads = SUBTILES * builder.hardware.expected_subgroup_size;
        let multiply = self
            .with_tiles(builder, self.shader(kernels::COOP_GEMM, threads))?
            .cooperative_matrices(fragment_size)
            .constant("SUBTILE_FRAGMENTS", SUBTILE_SIZE / fragment_size)
            .constant("PANEL_FRAGMENTS", PANEL_ROWS / fragment_size)
            .constant("STAGE_FRAGMENTS", STAGE_COLS / fragment_size)
            .u32_arg("padded_cols", padded_cols)
            .buffer("inputs_f16", "f16", inputs_f16)
            .buffer("item_scales", "f32", item_scales);
        self.dispatch_tiles(builder, multiply)
    }
}
