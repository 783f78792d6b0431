//! Every op that reads a weight matrix.

use anyhow::Result;
use celer_core::ops::{Matmul, Stack};
use celer_core::{Call, Format, Query, Support, View, ops, require};
use celer_gpu_runtime::Gate;

use super::{THREADS, has_matrices, provide};
use crate::blueprint::{Blueprint, BufferId, CHOSEN};
use crate::kernel::Kernel;
use crate::matrix::{BAND, Matrix};

provide!(ops::MATMUL, |blueprint, call| build(blueprint, call, None), supported);
provide!(
    ops::MATMUL,
    |blueprint, call| build(blueprint, call, blueprint.hardware.matrix_side),
    |query| has_matrices(query).and_then(|()| supported(query)),
    "wgsl-matrices",
    10
);
provide!(ops::EMBED, embed, |query| Matrix::supports(
    query.graph.weight(query.node.expect(ops::EMBED)?.table)?
));

/// Steps of up to this many rows go through gemv.wgsl.
const FEW_ROWS: usize = 16;
/// Rows that share one reading of a matrix there.
const TOGETHER: usize = 4;
/// About as many threads as the largest GPUs keep in flight in that kernel.
const BUSY_THREADS: usize = 1 << 17;
/// Items in a tile of tiles.wgsl.
const TILE: usize = 64;
/// Bands that a workgroup takes a tile through.
const TILE_BANDS: usize = 8;

fn supported(query: &Query) -> Support {
    let matmul = query.node.expect(ops::MATMUL)?;
    require(matmul.input_norm().is_none(), "every workgroup would have to normalise the input again")?;
    require(!matmul.has_split_norm(), "its kernels don't split a norm")?;
    Matrix::supports(query.graph.weight(matmul.weight)?)
}

/// How a product's work depends on the step's rows.
#[derive(Clone, Copy)]
struct Items {
    stack: Stack,
    /// Items in a row.
    slots: usize,
}

impl Items {
    /// Zero where gemv.wgsl does the work. Tiles pay only once each expert has a few items.
    fn tiles(self, rows: usize) -> usize {
        let items = rows * self.slots;
        match self.stack {
            _ if rows <= FEW_ROWS => 0,
            Stack::PerExpert(experts) if items < 4 * experts => 0,
            Stack::PerExpert(experts) => items / TILE + experts,
            Stack::One | Stack::PerHead(_) => rows.div_ceil(TILE) * self.slots,
        }
    }
}

/// One use of a product.
struct Operands<'a> {
    call: &'a Call,
    matmul: Matmul,
    items: Items,
    matrix: Matrix,
    ids: Option<&'a View>,
    bias: Option<BufferId>,
}

impl<'a> Operands<'a> {
    fn new(blueprint: &mut Blueprint, call: &'a Call) -> Result<Self> {
        let matmul = *call.node.expect(ops::MATMUL)?;
        let (ids, slots, matrices) = match matmul.stack {
            Stack::One => (None, 1, 1),
            Stack::PerHead(heads) => (None, heads, heads),
            Stack::PerExpert(experts) => (call.inputs.get(1), call.inputs[1].width, experts),
        };
        let (matrix, bias) = (blueprint.matrix(matmul.weight, matrices)?, blueprint.vector(matmul.bias)?);
        Ok(Self { call, matmul, items: Items { stack: matmul.stack, slots }, matrix, ids, bias })
    }

    /// A kernel with what product.wgsl needs.
    fn kernel(&self, file: &'static str, threads: usize) -> Kernel {
        let (x, cols) = (&self.call.inputs[0], self.matrix.weight.cols);
        let x_step = if x.width == cols { 0 } else { cols };
        let stack = match self.matmul.stack {
            Stack::One => "ONE_MATRIX",
            Stack::PerHead(_) => "PER_HEAD",
            Stack::PerExpert(_) => "PER_EXPERT",
        };
        (self.matrix.bind(Kernel::new(file, threads)))
            .define("STACK", stack)
            .define("RAGGED", cols < self.matrix.padded_cols())
            .gate(Gate::new(self.matmul.epilogue.gate))
            .int("cols", cols)
            .int("features", self.matrix.rows())
            .int("slots", self.items.slots)
            .int("x_step", x_step)
            .float("factor", self.matmul.epilogue.residual.unwrap_or(0.0))
            .table("bias", self.bias)
            .wide_value("x", x, x.offset.is_multiple_of(16) && x_step.is_multiple_of(4))
            .indices("ids", self.ids)
            .value("residual", self.matmul.epilogue.residual.and(self.call.inputs.last()))
            .value("y", &self.call.outputs[0])
    }

    fn add_gemv(&self, blueprint: &mut Blueprint) -> Result<()> {
        let run = match self.matrix.weight.format {
            Format::Quantized(q) if q.group.is_multiple_of(32) && q.code.bits() <= 4 => 32,
            Format::Quantized(_) => 16,
            Format::Dense(_) => 8,
        };
        let (items, bands) = (self.items, self.matrix.bands());
        // Threads cost a longer reduction, so a band gets only as many as it takes to fill the GPU.
        let wanted =
            (BUSY_THREADS / (bands * items.slots)).min(4 * self.matrix.weight.cols.div_ceil(2 * run));
        let threads = wanted.next_power_of_two().clamp(64, THREADS);
        let kernel = self.kernel("gemv", threads).constant("OCTETS", run / 8);
        // Rows meet different experts, so they have no reading to share.
        let shares = self.ids.is_none() && blueprint.most(self.call.inputs[0].rows) > 1;
        for together in [1, TOGETHER].into_iter().take(1 + usize::from(shares)) {
            blueprint.dispatch(kernel.clone().constant("ITEMS", together), move |step| {
                let suits = items.tiles(step.rows) == 0 && (shares && step.rows > 1) == (together > 1);
                [if suits { step.rows.div_ceil(together) } else { 0 }, bands, items.slots]
            })?;
        }
        Ok(())
    }

    /// Adds the dispatches for many rows, on cooperative matrices if they have a `side`.
    fn add_gemm(&self, blueprint: &mut Blueprint, tiles: usize, side: Option<usize>) -> Result<()> {
        /// Subgroups that share a tile, each with a square of this many sums a side.
        const PARTS: usize = 8;
        const PART: usize = 32;
        /// Columns that coop_gemm.wgsl stages at once.
        const DEPTH: usize = 64;

        let (items, runs) = (self.items, self.matrix.bands().div_ceil(TILE_BANDS));
        let order = blueprint.workspace("order", 4 * tiles * (TILE + 1))?;
        let tiled = |kernel: Kernel| {
            kernel.constant("TILE", TILE).constant("TILE_BANDS", TILE_BANDS).buffer("order", "u32", order)
        };
        if self.ids.is_some() {
            let sort = tiled(Kernel::new("sort", THREADS))
                .constant("EXPERTS", self.matrix.count)
                .indices("ids", self.ids);
            blueprint.dispatch(sort, move |step| [items.tiles(step.rows).min(1), 1, 1])?;
        }
        let Some(side) = side else {
            return blueprint.dispatch(tiled(self.kernel("gemm", THREADS)), move |step| {
                [items.tiles(step.rows), runs, 1]
            });
        };

        let cols = self.matrix.padded_cols();
        let (narrowed, scales) = (
            blueprint.workspace("narrowed", 2 * tiles * TILE * cols)?,
            blueprint.workspace("scales", 4 * tiles * TILE)?,
        );
        let narrow = |kernel, element| {
            tiled(kernel).int("padded_cols", cols).buffer("narrowed", element, narrowed).buffer(
                "item_scales",
                "f32",
                scales,
            )
        };
        let kernel =
            narrow(self.kernel("narrow", (cols / 16).next_power_of_two().clamp(64, THREADS)), "vec4h");
        blueprint.dispatch(kernel.constant("SIDE", side), move |step| [TILE, items.tiles(step.rows), 1])?;
        let kernel = narrow(self.kernel("coop_gemm", PARTS * blueprint.hardware.likely_subgroup), "f16")
            .cooperative(side)
            .constant("ACROSS", PART / side)
            .constant("IN_BAND", BAND / side)
            .constant("STEPS", DEPTH / side);
        blueprint.dispatch(kernel, move |step| [items.tiles(step.rows), runs, 1])
    }
}

fn build(blueprint: &mut Blueprint, call: &Call, side: Option<usize>) -> Result<()> {
    let operands = Operands::new(blueprint, call)?;
    operands.add_gemv(blueprint)?;
    match operands.items.tiles(blueprint.most(call.inputs[0].rows)) {
        0 => Ok(()),
        tiles => operands.add_gemm(blueprint, tiles, side),
    }
}

fn embed(blueprint: &mut Blueprint, call: &Call) -> Result<()> {
    const THREADS: usize = 64;
    let (embed, y) = (call.node.expect(ops::EMBED)?, call.outputs[0]);
    let kernel = (blueprint.matrix(embed.table, 1)?.bind(Kernel::new("embed", THREADS)))
        .float("scale", embed.scale)
        .buffer("chosen", "u32", CHOSEN)
        .value("y", &y);
    blueprint.dispatch(kernel, move |step| [step.rows, y.width.div_ceil(8 * THREADS), 1])
}
