//! Every op that reads a weight matrix, in one description that all product kernels take.

use anyhow::{Context, Result};
use celer_core::ops::{self, Activation, ExpertLinear, Linear, RmsNorm};
use celer_core::{Call, Graph, Kind, Node, Op, Query, Support, require};

use super::elementwise::Gate;
use super::provide;
use crate::{
    Builder, EpilogueArg, KernelSource, Launch, Launcher, SlotsArg, TILE_ROWS, Tensor, TiledMatrix,
    kernel_file,
};

provide!(ops::LINEAR, portable, Product::supported);
provide!(ops::FUSED_LINEAR, portable, Product::supported);
provide!(ops::HEAD_LINEAR, portable, Product::supported);
provide!(ops::EXPERT_LINEAR, portable, Product::supported);
provide!(ops::GATED_EXPERT_LINEAR, portable, Product::supported);
provide!(ops::EMBED, embed, |query| TiledMatrix::supports(
    query.graph.weight(query.node.expect(ops::EMBED)?.table)?
));

/// A product that does half of a norm's work, as `Finish` in matmul.cuh describes.
///
/// Its inputs are `x`, then whichever it needs of the experts' ids, the residual and the sums of squares.
/// It gives `[y]`, or `[y, gained, squares]` with a next gain.
pub const SPLIT_NORM_LINEAR: Op<Product> = Op {
    name: "split_norm_linear",
    shapes: |product, shapes| {
        let (slots, matrices) = match product.stack {
            Stack::One => (1, 1),
            Stack::PerHead(heads) => (heads, heads),
            Stack::PerExpert(experts) => {
                (shapes.get(1).context("the experts' ids are missing")?.width, experts)
            }
        };
        let width =
            slots * product.linear.rows_of_each(matrices)? / if product.gate.is_some() { 2 } else { 1 };
        let kind = if product.residual.is_some() { Kind::Exact } else { product.linear.kind };
        let y = shapes.first().context("the input is missing")?.with(width, kind);
        Ok(match product.next_gain {
            Some(_) => vec![y, y.with(width, Kind::Activation), y.with(width / TILE_ROWS, Kind::Exact)],
            None => vec![y],
        })
    },
};

/// A matrix product with the stages that follow its sums, in their order.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub stack: Stack,
    /// The epsilon of a norm whose gain is already in the input.
    pub rescale: Option<f32>,
    pub linear: Linear,
    pub gate: Option<Activation>,
    pub residual: Option<f32>,
    /// A norm of the result, which the next products will finish.
    pub next_gain: Option<RmsNorm>,
}

/// How many matrices a weight holds, and which one an input meets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stack {
    One,
    PerHead(usize),
    PerExpert(usize),
}

impl Product {
    /// With no stage after the sums but the bias.
    pub fn plain(stack: Stack, linear: Linear) -> Self {
        Self { stack, rescale: None, linear, gate: None, residual: None, next_gain: None }
    }

    /// What a node computes, if it is a product that these kernels can do.
    pub fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let plain = Self::plain;
        let experts = |op: &ExpertLinear| plain(Stack::PerExpert(op.experts), op.linear);
        if let Some(&linear) = node.attrs(ops::HEAD_LINEAR) {
            return Some(plain(
                Stack::PerHead(graph.shape(node.inputs[0]).width / linear.weight.cols),
                linear,
            ));
        }
        if let Some(op) = node.attrs(ops::FUSED_LINEAR) {
            let product = Self { gate: op.gate, residual: op.residual, ..plain(Stack::One, op.linear) };
            return op.norm.is_none().then_some(product);
        }
        if let Some(op) = node.attrs(ops::GATED_EXPERT_LINEAR) {
            return Some(Self { gate: Some(op.gate), ..experts(&op.experts) });
        }
        (node.attrs(ops::LINEAR).map(|&linear| plain(Stack::One, linear)))
            .or_else(|| node.attrs(ops::EXPERT_LINEAR).map(experts))
            .or_else(|| node.attrs(SPLIT_NORM_LINEAR).copied())
    }

    pub fn supported(query: &Query) -> Support {
        let product = Self::of(query.graph, query.node);
        require(product.is_some(), "every block would have to normalise the input again")?;
        // Where the fused norm is the default, turning it off must change no byte.
        require(
            !query.abilities.switched_fusions || product.is_some_and(|product| product.residual.is_none()),
            "adding the residual here would round differently from `fused_add_rms_norm`",
        )?;
        product.map_or(Ok(()), |product| TiledMatrix::supports(query.graph.weight(product.linear.weight)?))
    }
}

/// A product's arguments in device memory.
pub struct Operands {
    pub product: Product,
    /// The portable kernel. Its macros suit any that includes matmul.cuh.
    pub kernel: KernelSource,
    pub matrix: TiledMatrix,
    pub x: Tensor,
    pub slots: SlotsArg,
    pub epilogue: EpilogueArg,
}

impl Operands {
    pub fn new(builder: &mut Builder, call: &Call) -> Result<Self> {
        let product = Product::of(&builder.plan.graph, &call.node).context("the op is no matrix product")?;
        Self::with_product(builder, call, product)
    }

    /// For a backend's own op, whose first inputs and output are those of `product`.
    pub fn with_product(builder: &mut Builder, call: &Call, product: Product) -> Result<Self> {
        let mut inputs = call.inputs.iter().map(|view| builder.tensor(view));
        let present = [true, matches!(product.stack, Stack::PerExpert(_)), product.residual.is_some(), true];
        let [x, ids, residual, squares] =
            present.map(|present| present.then(|| inputs.next()).flatten().unwrap_or(Tensor::NONE));
        let [y, gained, next_squares] = builder.tensors(&call.outputs);

        let (stack, slots, matrices) = match product.stack {
            Stack::One => ("ONE_MATRIX", 1, 1),
            Stack::PerHead(heads) => ("PER_HEAD", heads, heads),
            Stack::PerExpert(experts) => ("PER_EXPERT", ids.width, experts),
        };
        let matrix = builder.matrix(product.linear.weight, matrices)?;
        let gate = Gate::new(product.gate);
        let kernel = (matrix.kernel(kernel_file!("matmul.cu"), "matmul"))
            .define("STACK", stack)
            .define("X", x.dtype)
            .define("Y", y.dtype)
            .define("R", residual.dtype)
            .define("RESCALE", product.rescale.is_some())
            .define("BIAS", product.linear.bias.is_some())
            .define("GATE", gate.name)
            .define("RESIDUAL", product.residual.is_some())
            .define("NEXT_GAIN", product.next_gain.is_some())
            .define("ALIGNED", matrix.rows.is_multiple_of(TILE_ROWS) && residual.is_aligned());
        let x_step = if x.width == matrix.cols { 0 } else { matrix.cols };
        let epilogue = EpilogueArg {
            squares: squares.arg(),
            bias: builder.vector(product.linear.bias)?,
            residual: residual.arg(),
            y: y.arg(),
            next_gain: builder.gain(product.next_gain)?,
            gained: gained.arg(),
            next_squares: next_squares.arg(),
            eps: product.rescale.unwrap_or(0.0),
            alpha: gate.alpha,
            limit: gate.limit,
            factor: product.residual.unwrap_or(0.0),
            features: matrix.rows as i32,
        };
        let slots = SlotsArg { ids: ids.arg(), count: slots as i32, x_step: x_step as i32 };
        Ok(Self { product, kernel, matrix, x, slots, epilogue })
    }

    /// The portable kernel's launch for a step of this many rows.
    pub fn portable_launch(&self, rows: usize) -> Launch {
        let &Self { product, matrix, x, slots, epilogue, .. } = self;
        // Rows that share a matrix share its decoding.
        let together = if product.stack == Stack::One { 8 } else { 1 };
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
