//! Layer normalization.

use anyhow::Result;
use celer_core::{Call, ops};

use crate::provider::NAME;
use crate::{Address, Builder, KernelSource, Launcher, RowsArg, kernel_file, kernel_struct, provide};

provide!(ops::LAYER_NORM, NAME, build);

const THREADS: usize = 128;

kernel_struct! {
    struct LayerNormArgs {
        x: RowsArg as "Rows<X>",
        gain: Address as "const float*",
        bias: Address as "const float*",
        eps: f32,
        y: RowsArg as "Rows<Y>",
    }
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let norm = call.node.expect(ops::LAYER_NORM)?;
    let [x] = builder.tensors(&call.inputs);
    let [y] = builder.tensors(&call.outputs);
    let kernel = KernelSource::new(kernel_file!("layer_norm.cu"), "layer_norm")
        .define("X", x.dtype)
        .define("Y", y.dtype)
        .define("THREADS", THREADS);
    let (gain, bias) = (builder.vector(norm.gain)?, builder.vector(norm.bias)?);
    let args = LayerNormArgs { x: x.arg(), gain, bias, eps: norm.eps, y: y.arg() };
    Ok(Box::new(move |step, out| {
        out.push(kernel.launch([step.count(x.rows), 1, 1], THREADS).inlinable().args(args));
    }))
}
