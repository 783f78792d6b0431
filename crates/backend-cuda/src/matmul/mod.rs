//! The provider of matmuls on the tensor cores, which picks a kernel by the step's row count.

mod adapters;
mod block;
mod estimate;
mod gemm;
mod gemv;
mod inputs;
mod pair;
mod problem;
mod skinny;
mod skinny_shape;
mod streaming;
mod tensor_map;
mod tiling;
mod wgmma;

use anyhow::Result;
use celer_core::{Call, KernelChoice, Provider, inventory, ops};
use celer_gpu_kernels::{
    Address, Build, Builder, DeviceStep, Launch, Launcher, RowsArg, Tensor, supports_matmul_with_split_norm,
};

use self::adapters::RowFactors;
use self::gemm::Overlap;
use self::inputs::{TokenTiles, Workspace};
use self::problem::Problem;
use self::skinny::Skinny;
use self::tiling::Tiling;
use crate::KERNEL_SET;

inventory::submit!(Provider {
    set: KERNEL_SET,
    op: ops::MATMUL.name,
    name: "cuda-tensor-core",
    priority: 10,
    supports: supports_matmul_with_split_norm,
    build: &(build as Build),
});

pub(crate) fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let problem = Problem::new(builder, &call.inputs, &call.outputs, *call.node.expect(ops::MATMUL)?)?;
    let prepared = Prepared::new(builder, problem)?;
    Ok(Box::new(move |step, out| prepared.launch(step, out)))
}

/// A matmul with the memory that its kernels need.
struct Prepared {
    problem: Problem,
    workspace: Workspace,
    skinny: Skinny,
}

impl Prepared {
    fn new(builder: &mut Builder, problem: Problem) -> Result<Self> {
        let workspace = Workspace::reserve(builder, &problem);
        Ok(Self { workspace, skinny: Skinny::new(builder, &problem)?, problem })
    }

    /// Whether it is a phase of the megakernel in this step, rather than a GEMM.
    fn runs_as_phase(&self, step: &DeviceStep) -> bool {
        let rows = step.count(self.problem.operands.x.rows);
        self.skinny.takes(rows) && step.shape.kernel_choice == KernelChoice::BySize
    }

    fn launch(&self, step: &DeviceStep, out: &mut Vec<Launch>) {
        let Self { problem, workspace, skinny } = self;
        let rows = step.count(problem.operands.x.rows);
        if self.runs_as_phase(step) {
            launch_phase(problem, workspace, skinny, step, rows, out);
        } else {
            launch_gemm(problem, workspace, step, rows, out);
        }
    }
}

fn launch_phase(
    problem: &Problem,
    workspace: &Workspace,
    skinny: &Skinny,
    step: &DeviceStep,
    rows: usize,
    out: &mut Vec<Launch>,
) {
    let mut x = problem.operands.x;
    let mut slots = problem.operands.slots;
    if !problem.input_is_ready() {
        x = workspace.gathered(step, problem);
        out.push(inputs::gather(problem, rows, Address::NULL, x));
        // Each item now has a row of its own, so the items of one input row lie side by side.
        slots.x_step = x.width as i32;
        x.stride *= problem.operands.slot_count;
    }
    if let Some(adapters) = &problem.adapters {
        out.push(adapters.shrink(problem, step, RowFactors::default(), Overlap::None).inlinable());
    }
    if rows <= gemv::MAX_ROWS && !problem.is_stack() {
        out.push(gemv::launch(problem, rows, x));
    } else {
        out.push(skinny.launch(problem, rows, x, slots));
    }
}

fn launch_gemm(
    problem: &Problem,
    workspace: &Workspace,
    step: &DeviceStep,
    rows: usize,
    out: &mut Vec<Launch>,
) {
    let tiling = Tiling::choose(problem, rows, step.shape.kernel_choice.for_rows(problem.operands.x.rows));
    let tiles = TokenTiles::new(workspace, step, problem.items(rows));
    let rescales = workspace.rescales(step);
    let mut order = Address::NULL;
    if problem.is_stack() {
        out.push(inputs::sort_items(problem, &tiling, tiles));
        order = tiles.order;
    }
    let mut row_factors = RowFactors::default();
    let x = if problem.fp8_inputs {
        let codes = workspace.codes(step, problem);
        row_factors.input_scales = workspace.input_scales(step);
        out.push(inputs::quantize(problem, rows, order, codes, rescales, row_factors.input_scales));
        codes
    } else {
        if problem.is_rescaled() && problem.adapters.is_some() {
            row_factors.rescales = rescales;
        } else if problem.is_rescaled() {
            out.push(inputs::find_rescales(problem, rows, rescales));
        }
        let mut x = problem.operands.x;
        if problem.is_stack() || !problem.input_is_ready() {
            x = workspace.gathered(step, problem);
            out.push(inputs::gather(problem, rows, order, x));
        }
        as_bytes(x)
    };
    let overlap = overlap(problem, step, &tiling);
    out.extend(
        problem.adapters.as_ref().map(|adapters| adapters.shrink(problem, step, row_factors, overlap)),
    );
    out.push(gemm::launch(problem, &tiling, overlap, x, tiles, rescales));
}

/// A short GEMM need not wait for its adapters' shrunk inputs, if it adds their change last. But that is another order
/// of sums than a larger one has, so only a step that chooses its kernels by size may do so.
fn overlap(problem: &Problem, step: &DeviceStep, tiling: &Tiling) -> Overlap {
    /// A larger tile leaves no registers for a second set of sums.
    const MAX_TILE_TOKENS: usize = 64;
    let is_short = tiling.block.tokens <= MAX_TILE_TOKENS && step.shape.kernel_choice == KernelChoice::BySize;
    if problem.hopper && problem.adapters.is_some() && is_short { Overlap::WithShrink } else { Overlap::None }
}

fn as_bytes(x: Tensor) -> RowsArg {
    let bytes = |elements: usize| (elements * x.dtype.bytes()) as i32;
    RowsArg { data: x.data, stride: bytes(x.stride), width: bytes(x.width) }
}
