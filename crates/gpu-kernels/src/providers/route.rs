//! The choice of experts.

use anyhow::Result;
use celer_core::ops::{self, ExpertGroups, Scoring};
use celer_core::{Call, require};

use super::provide;
use crate::{Builder, KernelSource, Launcher, kernel_file};

provide!(ops::ROUTE, build, |query| {
    require(
        query.graph.shape(query.node.inputs[0]).width <= 2048,
        "more than 2,048 experts don't fit shared memory",
    )
});

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let route = *call.node.expect(ops::ROUTE)?;
    let ([logits], [ids, shares]) = (builder.tensors(&call.inputs), builder.tensors(&call.outputs));
    let kernel = KernelSource::new(kernel_file!("route.cu"), "route")
        .define("X", logits.dtype)
        .define("EXPERTS", logits.width)
        .define("SOFTMAX", route.scoring == Scoring::Softmax);
    let bias = builder.vector(route.bias)?;
    let groups = route.groups.unwrap_or(ExpertGroups { count: 1, keep: 1 });
    Ok(Box::new(move |step, out| {
        let launch =
            kernel.launch([step.count(logits.rows), 1, 1], logits.width.next_multiple_of(64).min(256));
        let launch = launch
            .inlinable()
            .shared(20 * logits.width)
            .arg(logits)
            .arg(bias)
            .int(groups.count)
            .int(groups.keep);
        out.push(launch.int(route.normalize.into()).arg(route.scale).arg(ids).arg(shares));
    }))
}
