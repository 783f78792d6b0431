//! The router of a mixture of experts.

use anyhow::Result;
use celer_core::ops::{self, ExpertGroups, RouteByToken};
use celer_core::{Call, Query, Support, require};
use celer_gpu_runtime::scoring_name;

use crate::launch::{MAX_THREADS, block_threads};
use crate::provider::NAME;
use crate::{
    Address, Builder, KernelSource, Launcher, RowsArg, WARP_SIZE, kernel_file, kernel_struct, provide,
};

provide!(ops::ROUTE, NAME, build, 0, supports);
provide!(ops::ROUTE_BY_TOKEN, NAME, by_token);

const MAX_EXPERTS: usize = 2048;

kernel_struct! {
    struct RouteArgs {
        logits: RowsArg as "Rows<X>",
        /// What is added to each expert's score for the choice, or null.
        bias: Address as "const float*",
        expert_scales: Address as "const float*",
        rows: i32,
        /// One if the chosen experts' shares are divided by their sum plus `epsilon`.
        normalize: i32,
        epsilon: f32,
        /// What the shares are then multiplied by.
        scale: f32,
        ids: RowsArg as "Rows<u32>",
        shares: RowsArg as "Rows<float>",
    }

    struct RouteByTokenArgs {
        rows: Address as "const Row*",
        /// The tokens that the step before chose.
        chosen: Address as "const u32*",
        logits: RowsArg as "Rows<X>",
        /// A row of expert ids for each token.
        table: Address as "const float*",
        epsilon: f32,
        scale: f32,
        ids: RowsArg as "Rows<u32>",
        shares: RowsArg as "Rows<float>",
    }
}

fn supports(query: &Query) -> Support {
    let experts = query.module.shape(query.node.inputs[0]).width;
    require(experts <= MAX_EXPERTS, "more than 2,048 experts don't fit a warp's registers")
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let route = call.node.expect(ops::ROUTE)?;
    let [logits] = builder.tensors(&call.inputs);
    let [ids, shares] = builder.tensors(&call.outputs);
    let groups = route.groups.unwrap_or(ExpertGroups { count: 1, keep: 1 });
    let kernel = KernelSource::new(kernel_file!("route.cu"), "route")
        .define("X", logits.dtype)
        .define("EXPERTS", logits.width)
        .define("TOP_K", route.top_k)
        .define("EXPERT_GROUPS", groups.count)
        .define("KEPT_GROUPS", groups.keep)
        .define("SCORING", scoring_name(route.scoring))
        .define("EXPERT_SCALES", route.expert_scales.is_some())
        .define("MAX_THREADS", MAX_THREADS);
    let args = RouteArgs {
        logits: logits.arg(),
        bias: builder.vector(route.bias)?,
        expert_scales: builder.vector(route.expert_scales)?,
        rows: 0,
        normalize: route.normalize.into(),
        epsilon: route.epsilon,
        scale: route.scale,
        ids: ids.arg(),
        shares: shares.arg(),
    };
    Ok(Box::new(move |step, out| {
        let rows = step.count(logits.rows);
        let threads = block_threads(rows * WARP_SIZE);
        let launch = kernel.launch([rows.div_ceil(threads / WARP_SIZE), 1, 1], threads);
        out.push(launch.inlinable().replicable().args(RouteArgs { rows: rows as i32, ..args }));
    }))
}

fn by_token(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let route = *call.node.expect(ops::ROUTE_BY_TOKEN)?;
    let [logits] = builder.tensors(&call.inputs);
    let [ids, shares] = builder.tensors(&call.outputs);
    let kernel =
        KernelSource::new(kernel_file!("route_by_token.cu"), "route_by_token").define("X", logits.dtype);
    let table = builder.floats(&route.checked_table(&builder.plan.module, logits.width)?)?;
    Ok(Box::new(move |step, out| {
        let args = RouteByTokenArgs {
            rows: step.rows,
            chosen: step.chosen,
            logits: logits.arg(),
            table,
            epsilon: RouteByToken::EPSILON,
            scale: route.scale,
            ids: ids.arg(),
            shares: shares.arg(),
        };
        out.push(kernel.launch([step.shape.rows, 1, 1], WARP_SIZE).inlinable().args(args));
    }))
}
