//! Ops with a thread for each element of the result.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, Activation};
use celer_gpu_runtime::Gate;

use super::provide;
use crate::{Builder, DeviceStep, KernelSource, Launch, Launcher, kernel_file};

provide!(ops::ADD, |builder, call| {
    let factor = *call.node.expect(ops::ADD)?;
    elementwise(builder, call, "add", None, move |launch, _| launch.arg(factor))
});

provide!(ops::SCALE, |builder, call| {
    let scale = *call.node.expect(ops::SCALE)?;
    elementwise(builder, call, "scale", None, move |launch, _| {
        launch.arg(scale.factor).arg(scale.cap.unwrap_or(0.0))
    })
});

provide!(ops::GATED, |builder, call| {
    let activation = Some(*call.node.expect(ops::GATED)?);
    let Gate { alpha, limit, .. } = Gate::new(activation);
    elementwise(builder, call, "gate", activation, move |launch, _| launch.arg(alpha).arg(limit))
});

provide!(ops::CONCAT, |builder, call| {
    let heads = *call.node.expect(ops::CONCAT)?;
    elementwise(builder, call, "concat", None, move |launch, _| launch.int(heads))
});

provide!(ops::SELECT_ROWS, |builder, call| {
    elementwise(builder, call, "select_rows", None, |launch, step| launch.arg(step.selected))
});

provide!(ops::EXPERT_SUM, |builder, call| elementwise(builder, call, "expert_sum", None, |launch, _| launch));

/// The kernel takes the call's inputs, its output and then whatever `more` adds.
fn elementwise(
    builder: &Builder,
    call: &Call,
    entry: &'static str,
    activation: Option<Activation>,
    more: impl Fn(Launch, &DeviceStep) -> Launch + Send + 'static,
) -> Result<Launcher> {
    const THREADS: usize = 256;
    let ([a, b], [y]) = (builder.tensors(&call.inputs), builder.tensors(&call.outputs));
    let kernel = KernelSource::new(kernel_file!("elementwise.cu"), entry)
        .define("A", a.dtype)
        .define("B", b.dtype)
        .define("Y", y.dtype)
        .define("GATE", Gate::new(activation).name);
    let binary = call.inputs.len() == 2;
    Ok(Box::new(move |step, out| {
        let launch =
            kernel.launch([step.count(y.rows), y.width.div_ceil(THREADS), 1], THREADS).inlinable().arg(a);
        out.push(more(if binary { launch.arg(b) } else { launch }.arg(y), step));
    }))
}
