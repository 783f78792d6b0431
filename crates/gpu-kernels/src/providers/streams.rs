//! Hyper-connections between several residual streams.

use anyhow::Result;
use celer_core::{Call, ops};

use crate::provider::NAME;
use crate::{Address, Builder, KernelSource, Launcher, RowsArg, Tensor, kernel_file, kernel_struct, provide};

provide!(ops::STREAM_WEIGHTS, NAME, stream_weights);
provide!(ops::MIX_STREAMS, NAME, mix_streams);

const THREADS: usize = 128;

kernel_struct! {
    struct StreamWeightsArgs {
        logits: RowsArg as "Rows<X>",
        scales: Address as "const float*",
        bias: Address as "const float*",
        rows: i32,
        iterations: i32,
        eps: f32,
        weights: RowsArg as "Rows<float>",
    }

    struct MixStreamsArgs {
        streams: RowsArg as "Rows<X>",
        result: RowsArg as "Rows<R>",
        weights: RowsArg as "Rows<float>",
        y: RowsArg as "Rows<float>",
    }
}

fn kernel(entry: &'static str, streams: usize, x: Tensor, result: Tensor) -> KernelSource {
    KernelSource::new(kernel_file!("streams.cu"), entry)
        .define("X", x.dtype)
        .define("R", result.dtype)
        .define("STREAMS", streams)
        .define("THREADS", THREADS)
        // The whole file is compiled, whichever of its kernels is wanted.
        .declare::<StreamWeightsArgs>()
        .declare::<MixStreamsArgs>()
}

fn stream_weights(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = call.node.expect(ops::STREAM_WEIGHTS)?;
    let [logits] = builder.tensors(&call.inputs);
    let [weights] = builder.tensors(&call.outputs);
    let kernel = kernel("stream_weights", op.streams, logits, Tensor::NONE);
    let args = StreamWeightsArgs {
        logits: logits.arg(),
        scales: builder.vector(op.scales)?,
        bias: builder.vector(op.bias)?,
        rows: 0,
        iterations: op.iterations as i32,
        eps: op.eps,
        weights: weights.arg(),
    };
    Ok(Box::new(move |step, out| {
        let rows = step.count(logits.rows);
        let launch = kernel.launch([rows.div_ceil(THREADS), 1, 1], THREADS);
        out.push(launch.inlinable().args(StreamWeightsArgs { rows: rows as i32, ..args }));
    }))
}

fn mix_streams(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let [streams, result, weights] = builder.tensors(&call.inputs);
    let [y] = builder.tensors(&call.outputs);
    let kernel = kernel("mix_streams", streams.width / result.width, streams, result);
    let args =
        MixStreamsArgs { streams: streams.arg(), result: result.arg(), weights: weights.arg(), y: y.arg() };
    Ok(Box::new(move |step, out| {
        let grid = [step.count(y.rows), result.width.div_ceil(THREADS), 1];
        out.push(kernel.launch(grid, THREADS).inlinable().args(args));
    }))
}
