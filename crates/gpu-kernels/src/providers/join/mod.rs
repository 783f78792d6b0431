//! The op that does the end of a residual branch and the start of the next in one launch of join.cu.

mod rule;

use anyhow::Result;
use celer_core::ops::RmsNorm;
use celer_core::{Call, Kind, Op, Param, Shape};
use celer_gpu_runtime::whole_gain;

use super::norm::RunKernel;
use crate::provider::NAME;
use crate::{Address, Builder, KernelSource, Launcher, RowsArg, kernel_file, kernel_struct, provide};

provide!(JOIN, NAME, build);

/// Adds a branch to the residual stream.
///
/// Its inputs are `[residual, branch]`, then the experts' shares if the branch is their results, and then any side
/// branch and its gate. It gives the sum, then each of the sum's norms, and then its copy if it makes one.
const JOIN: Op<Stages> = Op {
    name: "join",
    shapes: |stages, inputs| {
        let of_kind = |kind| Shape { kind, ..inputs[0] };
        Ok([vec![of_kind(Kind::Exact)], vec![of_kind(Kind::Activation); stages.readers()]].concat())
    },
};

const MAX_READERS: usize = 3;
/// Those of the readers, of the two branches and of their sum.
const MAX_NORMS: usize = MAX_READERS + 3;

/// The stages of join.cu, in the order that they run.
#[derive(Clone, Debug, Default)]
struct Stages {
    sums_experts: bool,
    /// The norms of the branch and of a side branch, after which the two are added.
    parallel_norms: Option<[RmsNorm; 2]>,
    /// Whether it instead adds a side branch times the sigmoid of one logit, as Qwen does with its shared expert.
    gates_side: bool,
    branch_norm: Option<RmsNorm>,
    /// What the branch is multiplied by before it is added.
    factor: f32,
    /// The weight that the sum is multiplied by.
    sum_scale: Option<Param>,
    sum_norms: Vec<RmsNorm>,
    /// Whether it also gives the sum in the type of activations, for matmuls that read it with no norm.
    copies: bool,
}

impl Stages {
    fn readers(&self) -> usize {
        self.sum_norms.len() + usize::from(self.copies)
    }

    fn norms(&self) -> impl Iterator<Item = RmsNorm> {
        let of_branches = self.parallel_norms.into_iter().flatten().chain(self.branch_norm);
        of_branches.chain(self.sum_norms.iter().copied())
    }
}

kernel_struct! {
    struct JoinArgs {
        /// The branch. With experts, it is their results side by side.
        x: RowsArg as "Rows<X>",
        shares: RowsArg as "Rows<float>",
        side: RowsArg as "Rows<S>",
        side_gate: RowsArg as "Rows<G>",
        residual: RowsArg as "Rows<R>",
        /// The gain of each norm that it has, in the order of the stages.
        gains: Address as "const float*",
        eps: [f32; MAX_NORMS],
        factor: f32,
        sum_scale: f32,
        sum: RowsArg as "Rows<float>",
        /// What each reader takes of the sum.
        inputs: [RowsArg; MAX_READERS] as "Rows<Y>",
    }
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let stages = call.node.expect(JOIN)?;
    let [residual, x] = builder.tensors(&call.inputs);
    let (shares, sides) = call.inputs[2..].split_at(stages.sums_experts.into());
    let ([shares], [side, side_gate]) = (builder.tensors(shares), builder.tensors(sides));
    let [sum, inputs @ ..] = builder.tensors::<{ 1 + MAX_READERS }>(&call.outputs);
    let RunKernel { source, threads, .. } =
        RunKernel::new(builder, call, KernelSource::new(kernel_file!("join.cu"), "join"), sum.width, 1);
    let kernel = source
        .define("X", x.dtype)
        .define("S", side.dtype)
        .define("G", side_gate.dtype)
        .define("R", residual.dtype)
        .define("EXPERTS", shares.width)
        .define("NORMED_SIDE", stages.parallel_norms.is_some())
        .define("GATED_SIDE", stages.gates_side)
        .define("NORM_BRANCH", stages.branch_norm.is_some())
        .define("READERS", stages.readers())
        .define("COPIES", usize::from(stages.copies));

    let module = &builder.plan.module;
    let (mut gains, mut eps) = (Vec::new(), [0.0; MAX_NORMS]);
    for (norm, eps) in stages.norms().zip(&mut eps) {
        gains.extend(whole_gain(module, norm)?);
        *eps = norm.eps;
    }
    let args = JoinArgs {
        x: x.arg(),
        shares: shares.arg(),
        side: side.arg(),
        side_gate: side_gate.arg(),
        residual: residual.arg(),
        sum_scale: stages.sum_scale.map_or(Ok(1.0), |scale| module.scalar(scale))?,
        gains: builder.floats(&gains)?,
        eps,
        factor: stages.factor,
        sum: sum.arg(),
        inputs: inputs.map(|input| input.arg()),
    };
    let forwarded = (stages.readers() > 0).then_some(inputs[0]);
    let results = call.outputs.len();
    Ok(Box::new(move |step, out| {
        let rows = step.count(sum.rows);
        let launch = kernel.launch([rows, 1, 1], threads).inlinable().args(args);
        out.push(if let Some(input) = forwarded {
            launch.forwards_one_of(results, input, rows)
        } else {
            launch
        });
    }))
}
