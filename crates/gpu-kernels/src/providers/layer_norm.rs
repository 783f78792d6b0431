//! Layer normalization.

use anyhow::Result;
use celer_core::{Call, ops};

use crate::provider::NAME;
use crate::{
    Address, Builder, KernelSource, Launcher, RowsArg, WARP_SIZE, kernel_file, kernel_struct, provide,
};

provide!(ops::LAYER_NORM, NAME, build);

const WARPS: usize = 4;
/// The elements that a lane loads at once, if its row is aligned for that.
const PACK: usize = 4;

kernel_struct! {
    struct LayerNormArgs {
        x: RowsArg as "Rows<X>",
        gain: Address as "const float*",
        bias: Address as "const float*",
        eps: f32,
        y: RowsArg as "Rows<Y>",
        /// Absent unless the result is the residual stream.
        exact_y: RowsArg as "Rows<float>",
        rows: i32,
    }
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let norm = call.node.expect(ops::LAYER_NORM)?;
    let [x] = builder.tensors(&call.inputs);
    let [y, exact_y] = builder.tensors(&call.outputs);
    let kernel = KernelSource::new(kernel_file!("layer_norm.cu"), "layer_norm")
        .define("X", x.dtype)
        .define("Y", y.dtype)
        .define("WIDTH", x.width)
        .define("PACK", if x.is_aligned() && x.width.is_multiple_of(PACK) { PACK } else { 1 })
        .define("WARPS", WARPS);
    let (gain, bias) = (builder.vector(norm.gain)?, builder.vector(norm.bias)?);
    let eps = norm.eps;
    Ok(Box::new(move |step, out| {
        let rows = step.count(x.rows);
        let args = LayerNormArgs {
            x: x.arg(),
            gain,
            bias,
            eps,
            y: y.arg(),
            exact_y: exact_y.arg(),
            rows: rows as i32,
        };
        out.push(kernel.launch([rows.div_ceil(WARPS), 1, 1], WARPS * WARP_SIZE).inlinable().args(args));
    }))
}
