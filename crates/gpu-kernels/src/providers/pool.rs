//! The pooling of each text's rows into one.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, Reduction};

use crate::provider::NAME;
use crate::{
    Address, Builder, KernelSource, Launcher, RowsArg, WARP_SIZE, kernel_file, kernel_struct, provide,
};

provide!(ops::POOL, NAME, build);

const WARPS: usize = 8;

kernel_struct! {
    struct PoolArgs {
        rows: Address as "const Row*",
        /// The row of each output.
        selected: Address as "const u32*",
        x: RowsArg as "Rows<X>",
        shares: RowsArg as "Rows<float>",
        y: RowsArg as "Rows<float>",
    }
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let [x, shares] = builder.tensors(&call.inputs);
    let [y] = builder.tensors(&call.outputs);
    let kernel = KernelSource::new(kernel_file!("pool.cu"), "pool")
        .define("X", x.dtype)
        .define("IS_MAX", *call.node.expect(ops::POOL)? == Reduction::Max)
        .define("WARPS", WARPS);
    Ok(Box::new(move |step, out| {
        let args = PoolArgs {
            rows: step.rows,
            selected: step.selected,
            x: x.arg(),
            shares: shares.arg(),
            y: y.arg(),
        };
        let grid = [step.count(y.rows), y.width.div_ceil(WARP_SIZE), 1];
        out.push(kernel.launch(grid, WARPS * WARP_SIZE).args(args));
    }))
}
