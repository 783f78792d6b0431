//! The router of a mixture of experts.

use anyhow::Result;
use celer_core::ops::{self, ExpertGroups, Scoring};
use celer_core::{Call, Query, Support, require};

use crate::launch::{MAX_THREADS, block_threads};
use crate::provider::NAME;
use crate::{Address, Builder, KernelSource, Launcher, RowsArg, kernel_file, kernel_struct, provide};

provide!(ops::ROUTE, NAME, build, 0, supports);

const MAX_EXPERTS: usize = 2048;
/// `RouterMemory` in route.cu has five words for each expert, and checks its size.
const SHARED_BYTES_PER_EXPERT: usize = 5 * size_of::<u32>();

kernel_struct! {
    struct RouteArgs {
        logits: RowsArg as "Rows<X>",
        /// What is added to each expert's score for the choice, or null.
        bias: Address as "const float*",
        /// Experts that have no groups count as one group, which is kept.
        groups: i32,
        kept_groups: i32,
        /// One if the chosen experts' shares are divided by their sum.
        normalize: i32,
        /// What the shares are then multiplied by.
        scale: f32,
        ids: RowsArg as "Rows<u32>",
        shares: RowsArg as "Rows<float>",
    }
}

fn supports(query: &Query) -> Support {
    let experts = query.module.shape(query.node.inputs[0]).width;
    require(experts <= MAX_EXPERTS, "more than 2,048 experts don't fit shared memory")
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let route = call.node.expect(ops::ROUTE)?;
    let [logits] = builder.tensors(&call.inputs);
    let [ids, shares] = builder.tensors(&call.outputs);
    let experts = logits.width;
    let shared_bytes = experts * SHARED_BYTES_PER_EXPERT;
    let kernel = KernelSource::new(kernel_file!("route.cu"), "route")
        .define("X", logits.dtype)
        .define("EXPERTS", experts)
        .define("SOFTMAX", route.scoring == Scoring::Softmax)
        .define("MAX_THREADS", MAX_THREADS)
        .define("SHARED_BYTES", shared_bytes);
    let groups = route.groups.unwrap_or(ExpertGroups { count: 1, keep: 1 });
    let args = RouteArgs {
        logits: logits.arg(),
        bias: builder.vector(route.bias)?,
        groups: groups.count as i32,
        kept_groups: groups.keep as i32,
        normalize: route.normalize.into(),
        scale: route.scale,
        ids: ids.arg(),
        shares: shares.arg(),
    };
    Ok(Box::new(move |step, out| {
        let launch = kernel.launch([step.count(logits.rows), 1, 1], block_threads(experts));
        out.push(launch.shared(shared_bytes).inlinable().args(args));
    }))
}
