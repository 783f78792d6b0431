//! The matmul op: its operands as every matmul kernel takes them, and the portable kernel.

use anyhow::Result;
use celer_core::ops::{self, Matmul, Stack};
use celer_core::{Call, Query, Support, View, require};
use celer_gpu_runtime::Gate;

use crate::provider::NAME;
use crate::{
    Builder, EpilogueArg, KernelSource, Launch, Launcher, RowsArg, SlotsArg, TILE_ROWS, Tensor, TiledMatrix,
    TiledMatrixArg, WARP_SIZE, kernel_file, kernel_struct, provide,
};

provide!(ops::MATMUL, NAME, portable, 0, supports_matmul);

/// The warps in a block of the portable kernel.
const WARPS: usize = 8;
/// The most rows that such a block takes. They share the work of dequantizing a tile.
const BLOCK_ROWS: usize = 8;

kernel_struct! {
    struct MatmulArgs {
        w: TiledMatrixArg,
        x: RowsArg as "Rows<X>",
        /// The columns of a matrix.
        cols: i32,
        slots: SlotsArg,
        /// The step's rows times the slots in each.
        items: i32,
        epilogue: EpilogueArg,
    }
}

/// Accepts the matmuls that every GPU kernel of this family can do, which leaves out a split norm and adapters.
pub fn supports_matmul(query: &Query) -> Support {
    let matmul = query.node.expect(ops::MATMUL)?;
    require(!matmul.has_split_norm(), "its kernels don't split a norm")?;
    require(matmul.epilogue.adapters.is_none(), "its kernels leave adapters to matmuls of their own")?;
    supports_matmul_with_split_norm(query)
}

/// The same, for kernels that can also do both halves of a split norm, and adapters.
pub fn supports_matmul_with_split_norm(query: &Query) -> Support {
    let matmul = query.node.expect(ops::MATMUL)?;
    require(matmul.input_norm().is_none(), "every block would have to normalise the input again")?;
    require(
        !query.abilities.bit_identical_switches || matmul.epilogue.residual.is_none(),
        "adding the residual here would round differently from `fused_add_rms_norm`",
    )?;
    celer_gpu_runtime::supports_format(query.module.weight(matmul.weight)?)
}

// An epilogue sums the squares of one tile's rows.
const _: () = assert!(ops::SQUARES_RUN == TILE_ROWS);

/// A matmul's arguments in device memory.
pub struct Operands {
    pub matmul: Matmul,
    /// The portable kernel. Its macros suit any that includes matmul.cuh.
    pub kernel: KernelSource,
    pub matrix: TiledMatrix,
    pub x: Tensor,
    pub slots: SlotsArg,
    /// The slots in a row, which kernels know as `SLOTS`.
    pub slot_count: usize,
    pub epilogue: EpilogueArg,
}

impl Operands {
    pub fn new(builder: &mut Builder, call: &Call) -> Result<Self> {
        Self::with_matmul(builder, &call.inputs, &call.outputs, *call.node.expect(ops::MATMUL)?)
    }

    /// For a backend's own op, which holds a matmul with these inputs and outputs.
    pub fn with_matmul(
        builder: &mut Builder,
        inputs: &[View],
        outputs: &[View],
        matmul: Matmul,
    ) -> Result<Self> {
        let inputs = matmul.inputs(inputs)?;
        let optional = |view: Option<View>| view.map_or(Tensor::NONE, |view| builder.tensor(&view));
        let x = builder.tensor(&inputs.x);
        let ids = optional(inputs.expert_ids);
        let residual = optional(inputs.residual);
        let squares = optional(inputs.squares);
        let [y, gained, next_squares] = builder.tensors(outputs);

        let (slot_count, matrices) = match matmul.stack {
            Stack::One => (1, 1),
            Stack::PerHead(heads) => (heads, heads),
            Stack::PerExpert(count) | Stack::PerAdapter(count) => (ids.width, count),
        };
        let matrix = builder.matrix(matmul.weight, matrices)?;
        let gate = Gate::new(matmul.epilogue.gate.or(matmul.epilogue.self_gate));
        let kernel = matrix
            .kernel(kernel_file!("matmul.cu"), "matmul")
            .define("STACK", stack_name(matmul.stack))
            .define("SLOTS", slot_count)
            .define("X", x.dtype)
            .define("Y", y.dtype)
            .define("R", residual.dtype)
            .define("RESCALE", matmul.rescale_eps().is_some())
            .define("BIAS", matmul.bias.is_some())
            .define("SELF_GATE", Gate::new(matmul.epilogue.self_gate).name)
            .define("GATE", Gate::new(matmul.epilogue.gate).name)
            .define("RESIDUAL", matmul.epilogue.residual.is_some())
            .define("NEXT_GAIN", matmul.epilogue.next_norm.is_some())
            .define("ALIGNED", matrix.rows.is_multiple_of(TILE_ROWS) && residual.is_aligned());
        let x_step = if x.width == matrix.cols { 0 } else { matrix.cols };
        let epilogue = EpilogueArg {
            squares: squares.arg(),
            bias: builder.vector(matmul.bias)?,
            residual: residual.arg(),
            y: y.arg(),
            next_gain: builder.gain(matmul.epilogue.next_norm)?,
            gained: gained.arg(),
            next_squares: next_squares.arg(),
            eps: matmul.rescale_eps().unwrap_or(0.0),
            alpha: gate.alpha,
            limit: gate.limit,
            factor: matmul.epilogue.residual.unwrap_or(0.0),
            features: matrix.rows as i32,
        };
        let slots = SlotsArg { ids: ids.arg(), x_step: x_step as i32 };
        Ok(Self { matmul, kernel, matrix, x, slots, slot_count, epilogue })
    }

    /// The portable kernel's launch for a step of this many rows.
    pub fn portable_launch(&self, rows: usize) -> Launch {
        let &Self { matmul, matrix, x, slots, epilogue, .. } = self;
        // In a stack, neighbouring items have different matrices.
        let block_items = if matmul.stack == Stack::One { BLOCK_ROWS } else { 1 };
        let items = rows * self.slot_count;
        let blocks = matrix.tile_rows() * items.div_ceil(block_items);
        let kernel = self.kernel.clone().define("ITEMS", block_items).define("WARPS", WARPS);
        let args = MatmulArgs {
            w: matrix.arg(),
            x: x.arg(),
            cols: matrix.cols as i32,
            slots,
            items: items as i32,
            epilogue,
        };
        kernel.launch([blocks, 1, 1], WARPS * WARP_SIZE).args(args)
    }
}

/// As matmul.cuh names it.
fn stack_name(stack: Stack) -> &'static str {
    match stack {
        Stack::One => "ONE_MATRIX",
        Stack::PerHead(_) => "PER_HEAD",
        Stack::PerExpert(_) | Stack::PerAdapter(_) => "PER_EXPERT",
    }
}

fn portable(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let operands = Operands::new(builder, call)?;
    Ok(Box::new(move |step, out| out.push(operands.portable_launch(step.count(operands.x.rows)))))
}
