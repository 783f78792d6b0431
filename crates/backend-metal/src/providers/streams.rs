//! Hyper-connections between several residual streams.

use anyhow::Result;
use celer_core::{Call, ops};

use super::{MIN_THREADS, PORTABLE, THREADS};
use crate::{Builder, Shader, kernels, provide};

provide!(ops::STREAM_WEIGHTS, PORTABLE, stream_weights);
provide!(ops::MIX_STREAMS, PORTABLE, mix_streams);

fn stream_weights(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = call.node.expect(ops::STREAM_WEIGHTS)?;
    let shader = Shader::new(kernels::STREAM_WEIGHTS, MIN_THREADS)
        .constant("STREAMS", op.streams)
        .define("MIXES", op.mixes())
        .u32_arg("iterations", op.iterations)
        .f32_arg("eps", op.eps)
        .table("scales", builder.weight_table(op.scales)?)
        .table("bias", builder.weight_table(op.bias)?)
        .value("logits", &call.inputs[0])
        .value("weights", &call.outputs[0]);
    builder.dispatch(shader, |step| [step.rows, 1, 1])
}

fn mix_streams(builder: &mut Builder, call: &Call) -> Result<()> {
    let y = call.outputs[0];
    let shader = Shader::new(kernels::MIX_STREAMS, THREADS)
        .value("streams", &call.inputs[0])
        .value("result", &call.inputs[1])
        .value("weights", &call.inputs[2])
        .value("y", &y);
    builder.dispatch(shader, move |step| [step.rows, y.width.div_ceil(THREADS), 1])
}
