//! Every op that reads a weight matrix, in one description that all product kernels take.

use anyhow::Result;
use celer_core::ops::{self, Matmul, Stack};
use celer_core::{Call, Query, Support, View, require};
use celer_gpu_runtime::Gate;

use super::provide;
use crate::{
    Builder, EpilogueArg, KernelSource, Launch, Launcher, SlotsArg, TILE_ROWS, Tensor, TiledMatrix,
    kernel_file,
};

provide!(ops::MATMUL, portable, supports_matmul);
provide!(ops::EMBED, embed, |query| TiledMatrix::supports(
    query.graph.weight(query.node.expect(ops::EMBED)?.table)?
));

/// Accepts the matmuls that every GPU kernel of this family can do, which leaves out a split norm.
pub fn supports_matmul(query: &Query) -> Support {
    require(!query.node.expect(ops::MATMUL)?.has_split_norm(), "its kernels don't split a norm")?;
    supports_matmul_with_split_norm(query)
}

/// The same, for kernels that can also do both halves of a split norm.
pub fn supports_matmul_with_split_norm(query: &Query) -> Support {
    let matmul = query.node.expect(ops::MATMUL)?;
    require(matmul.input_norm().is_none(), "every block would have to normalise the input again")?;
    require(
        !query.abilities.bit_identical_switches || matmul.epilogue.residual.is_none(),
        "adding the residual here would round differently from `fused_add_rms_norm`",
    )?;
    TiledMatrix::supports(query.graph.weight(matmul.weight)?)
}

// An epilogue sums the squares of one tile's rows.
const _: () = assert!(ops::SQUARES_RUN == TILE_ROWS);

/// A product's arguments in device memory.
pub struct Operands {
    pub matmul: Matmul,
    /// The portable kernel. Its macros suit any that includes matmul.cuh.
    pub kernel: KernelSource,
    pub matrix: TiledMatrix,
    pub x: Tensor,
    pub slots: SlotsArg,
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

        let (stack, slots, matrices) = match matmul.stack {
            Stack::One => ("ONE_MATRIX", 1, 1),
            Stack::PerHead(heads) => ("PER_HEAD", heads, heads),
            Stack::PerExpert(experts) => ("PER_EXPERT", ids.width, experts),
        };
        let matrix = builder.matrix(matmul.weight, matrices)?;
        let gate = Gate::new(matmul.epilogue.gate);
        let kernel = (matrix.kernel(kernel_file!("matmul.cu"), "matmul"))
            .define("STACK", stack)
            .define("X", x.dtype)
            .define("Y", y.dtype)
            .define("R", residual.dtype)
            .define("RESCALE", matmul.rescale_eps().is_some())
            .define("BIAS", matmul.bias.is_some())
            .define("GATE", gate.name)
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
        let slots = SlotsArg { ids: ids.arg(), count: slots as i32, x_step: x_step as i32 };
        Ok(Self { matmul, kernel, matrix, x, slots, epilogue })
    }

    /// The portable kernel's launch for a step of this many rows.
    pub fn portable_launch(&self, rows: usize) -> Launch {
        let &Self { matmul, matrix, x, slots, epilogue, .. } = self;
        // Rows that share a matrix share its decoding.
        let together = if matmul.stack == Stack::One { 8 } else { 1 };
        let (kernel, items) = (self.kernel.clone().define("ITEMS", together), rows * slots.count as usize);
        let launch = kernel.launch([matrix.tile_rows() * items.div_ceil(together), 1, 1], 256);
        launch.arg(matrix).arg(x).int(matrix.cols).arg(slots).int(items).arg(epilogue)
    }
}

fn portable(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let operands = Operands::new(builder, call)?;
    Ok(Box::new(move |step, out| out.push(operands.portable_launch(step.count(operands.x.rows)))))
}

fn embed(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let embed = *call.node.expect(ops::EMBED)?;
    let (table, [y]) = (builder.matrix(embed.table, 1)?, builder.tensors(&call.outputs));
    let kernel = table.kernel(kernel_file!("embed.cu"), "embed");
    Ok(Box::new(move |step, out| {
        let launch =
            kernel.launch([step.shape.rows, 1, 1], (4 * table.chunks()).next_multiple_of(64).min(256));
        out.push(launch.arg(step.rows).arg(step.chosen).arg(table).arg(embed.scale).arg(y));
    }))
}
