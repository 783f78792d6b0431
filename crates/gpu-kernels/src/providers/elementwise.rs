//! Ops that compute each element of the result apart.

use anyhow::Result;
use celer_core::{Call, DType, ops};
use celer_gpu_runtime::Gate;

use crate::provider::NAME;
use crate::{
    Address, Builder, DeviceStep, KernelSource, KernelStruct, Launcher, PositionScaleArg, RowsArg, Tensor,
    kernel_file, kernel_struct, provide,
};

provide!(ops::ADD, NAME, add);
provide!(ops::SCALE, NAME, scale);
provide!(ops::LEARNED_SCALE, NAME, learned_scale);
provide!(ops::CLAMP, NAME, clamp);
provide!(ops::STANDARDIZE, NAME, standardize);
provide!(ops::POSITION_SCALE, NAME, position_scale);
provide!(ops::GATED, NAME, gate);
provide!(ops::CONCAT, NAME, concat);
provide!(ops::PERMUTE, NAME, permute);
provide!(ops::SELECT_ROWS, NAME, select_rows);
provide!(ops::EXPERT_SUM, NAME, expert_sum);

pub(super) const THREADS: usize = 256;
/// With one element for each thread, the blocks of a prompt would take longer to start than to run.
const MAX_THREAD_ELEMENTS: usize = 4;

kernel_struct! {
    struct AddArgs {
        a: RowsArg as "Rows<A>",
        b: RowsArg as "Rows<B>",
        y: RowsArg as "Rows<Y>",
        /// What `b` is multiplied by.
        factor: f32,
    }

    struct ScaleArgs {
        x: RowsArg as "Rows<A>",
        y: RowsArg as "Rows<Y>",
        factor: f32,
        /// The soft cap on the result, or zero for none.
        cap: f32,
    }

    struct ClampArgs {
        x: RowsArg as "Rows<A>",
        y: RowsArg as "Rows<Y>",
        least: f32,
        most: f32,
    }

    struct StandardizeArgs {
        x: RowsArg as "Rows<A>",
        y: RowsArg as "Rows<Y>",
        bias: Address as "const float*",
        gain: Address as "const float*",
    }

    struct PositionScaleArgs {
        rows: Address as "const Row*",
        x: RowsArg as "Rows<A>",
        y: RowsArg as "Rows<Y>",
        scale: PositionScaleArg,
    }

    struct GateArgs {
        /// A gate for each element of `up`, or for each equal run of its elements.
        gates: RowsArg as "Rows<A>",
        up: RowsArg as "Rows<B>",
        y: RowsArg as "Rows<Y>",
        alpha: f32,
        limit: f32,
    }

    struct ConcatArgs {
        a: RowsArg as "Rows<A>",
        b: RowsArg as "Rows<B>",
        y: RowsArg as "Rows<Y>",
        heads: i32,
    }

    struct PermuteArgs {
        x: RowsArg as "Rows<A>",
        /// Absent if there is only one order.
        expert_ids: RowsArg as "Rows<u32>",
        y: RowsArg as "Rows<Y>",
        /// For each matrix, the `len` elements of the input that its columns take.
        orders: Address as "const float*",
        len: i32,
    }

    struct SelectRowsArgs {
        x: RowsArg as "Rows<A>",
        y: RowsArg as "Rows<Y>",
        /// The row of `x` for each row of `y`.
        selected: Address as "const u32*",
    }

    struct ExpertSumArgs {
        /// The chosen experts' results, side by side.
        results: RowsArg as "Rows<A>",
        shares: RowsArg as "Rows<B>",
        y: RowsArg as "Rows<Y>",
    }
}

fn add(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let factor = *call.node.expect(ops::ADD)?;
    let op = Elementwise::new(builder, call, "add");
    let args = AddArgs { a: op.a, b: op.b, y: op.y.arg(), factor };
    Ok(op.into_launcher(move |_| args))
}

fn scale(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let scale = call.node.expect(ops::SCALE)?;
    Ok(scale_by(builder, call, scale.factor, scale.cap))
}

fn learned_scale(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let factor = builder.plan.module.scalar(*call.node.expect(ops::LEARNED_SCALE)?)?;
    Ok(scale_by(builder, call, factor, None))
}

fn scale_by(builder: &Builder, call: &Call, factor: f32, cap: Option<f32>) -> Launcher {
    let op = Elementwise::new(builder, call, "scale");
    let args = ScaleArgs { x: op.a, y: op.y.arg(), factor, cap: cap.unwrap_or(0.0) };
    op.into_launcher(move |_| args)
}

fn clamp(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let [least, most] = call.node.expect(ops::CLAMP)?.map(|bound| builder.plan.module.scalar(bound));
    let op = Elementwise::new(builder, call, "clamp_between");
    let args = ClampArgs { x: op.a, y: op.y.arg(), least: least?, most: most? };
    Ok(op.into_launcher(move |_| args))
}

fn standardize(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let ops::Standardize { bias, gain } = *call.node.expect(ops::STANDARDIZE)?;
    let op = Elementwise::new(builder, call, "standardize");
    let args =
        StandardizeArgs { x: op.a, y: op.y.arg(), bias: builder.vector(bias)?, gain: builder.vector(gain)? };
    Ok(op.into_launcher(move |_| args))
}

fn position_scale(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let scale = PositionScaleArg::new(Some(*call.node.expect(ops::POSITION_SCALE)?));
    let op = Elementwise::new(builder, call, "position_scale");
    let (x, y) = (op.a, op.y.arg());
    Ok(op.into_launcher(move |step| PositionScaleArgs { rows: step.rows, x, y, scale }))
}

fn gate(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let gate = Gate::new(Some(*call.node.expect(ops::GATED)?));
    let mut op = Elementwise::new(builder, call, "gate");
    op.kernel = op.kernel.define("GATE", gate.name);
    let args = GateArgs { gates: op.a, up: op.b, y: op.y.arg(), alpha: gate.alpha, limit: gate.limit };
    Ok(op.into_launcher(move |_| args))
}

fn concat(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let heads = *call.node.expect(ops::CONCAT)?;
    let op = Elementwise::new(builder, call, "concat");
    let args = ConcatArgs { a: op.a, b: op.b, y: op.y.arg(), heads: heads as i32 };
    Ok(op.into_launcher(move |_| args))
}

fn permute(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let orders = *call.node.expect(ops::PERMUTE)?;
    let (len, orders) = (orders.cols as i32, builder.vector(orders)?);
    let op = Elementwise::new(builder, call, "permute");
    let args = PermuteArgs { x: op.a, expert_ids: op.b, y: op.y.arg(), orders, len };
    Ok(op.into_launcher(move |_| args))
}

fn select_rows(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = Elementwise::new(builder, call, "select_rows");
    let (x, y) = (op.a, op.y.arg());
    Ok(op.into_launcher(move |step| SelectRowsArgs { x, y, selected: step.selected }))
}

fn expert_sum(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = Elementwise::new(builder, call, "expert_sum");
    let args = ExpertSumArgs { results: op.a, shares: op.b, y: op.y.arg() };
    Ok(op.into_launcher(move |_| args))
}

/// A kernel of elementwise.cu, with a call's one or two inputs and its result.
struct Elementwise {
    kernel: KernelSource,
    a: RowsArg,
    b: RowsArg,
    y: Tensor,
}

impl Elementwise {
    fn new(builder: &Builder, call: &Call, entry: &'static str) -> Self {
        let [a, b] = builder.tensors(&call.inputs);
        let [y] = builder.tensors(&call.outputs);
        let kernel = KernelSource::new(kernel_file!("elementwise.cu"), entry)
            .define("A", a.dtype)
            // Ids are no second operand, and the other kernels must still compile.
            .define("B", if b.dtype == DType::U32 { a.dtype } else { b.dtype })
            .define("GATE", Gate::new(None).name)
            // The whole file is compiled, whichever of its kernels is wanted.
            .declare::<AddArgs>()
            .declare::<ScaleArgs>()
            .declare::<ClampArgs>()
            .declare::<StandardizeArgs>()
            .declare::<PositionScaleArgs>()
            .declare::<GateArgs>()
            .declare::<ConcatArgs>()
            .declare::<PermuteArgs>()
            .declare::<SelectRowsArgs>()
            .declare::<ExpertSumArgs>();
        Self { kernel, a: a.arg(), b: b.arg(), y }
    }

    fn into_launcher<T: KernelStruct>(
        self,
        args: impl Fn(&DeviceStep) -> T + Send + Sync + 'static,
    ) -> Launcher {
        fill_launcher(self.kernel, self.y, args)
    }
}

/// Gives a kernel the macros of fill.cuh, and launches it for every element of `y`.
pub(super) fn fill_launcher<T: KernelStruct>(
    kernel: KernelSource,
    y: Tensor,
    args: impl Fn(&DeviceStep) -> T + Send + Sync + 'static,
) -> Launcher {
    let each = y.width.div_ceil(THREADS).min(MAX_THREAD_ELEMENTS);
    let kernel = kernel.define("Y", y.dtype).define("THREADS", THREADS).define("EACH", each);
    Box::new(move |step, out| {
        let rows = step.count(y.rows);
        let launch = kernel.launch([rows, y.width.div_ceil(each * THREADS), 1], THREADS).inlinable();
        out.push(launch.args(args(step)).forwards(y, rows));
    })
}
