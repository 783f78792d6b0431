//! The causal convolution and the gated delta rule.

use anyhow::Result;
use celer_core::{Call, ops};

use crate::provider::NAME;
use crate::{
    Address, Builder, KernelSource, Launcher, RowsArg, WARP_SIZE, kernel_file, kernel_struct, provide,
};

provide!(ops::CAUSAL_CONV, NAME, causal_conv);
provide!(ops::DELTA_RULE, NAME, delta_rule);

kernel_struct! {
    struct CausalConvArgs {
        rows: Address as "const Row*",
        x: RowsArg as "Rows<X>",
        /// The weights of each channel, the oldest input's first.
        taps: Address as "const float*",
        /// Null if there is none.
        bias: Address as "const float*",
        /// A state for each slot.
        states: Address as "float*",
        y: RowsArg as "Rows<Y>",
    }

    struct DeltaRuleArgs {
        rows: Address as "const Row*",
        q: RowsArg as "Rows<Q>",
        k: RowsArg as "Rows<K>",
        v: RowsArg as "Rows<V>",
        /// What each head's decay is made from, with `a_log` and `dt_bias`.
        a: RowsArg as "Rows<A>",
        /// The logit of each head's beta.
        b: RowsArg as "Rows<B>",
        a_log: Address as "const float*",
        dt_bias: Address as "const float*",
        /// A state for each slot.
        states: Address as "float*",
        y: RowsArg as "Rows<Y>",
    }
}

fn causal_conv(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    const THREADS: usize = 256;

    let conv = call.node.expect(ops::CAUSAL_CONV)?;
    let [x] = builder.tensors(&call.inputs);
    let [y] = builder.tensors(&call.outputs);
    let kernel = KernelSource::new(kernel_file!("conv.cu"), "causal_conv")
        .define("X", x.dtype)
        .define("Y", y.dtype)
        .define("TAPS", conv.reach())
        .define("SILU", conv.silu)
        .define("THREADS", THREADS);
    let taps = builder.floats(&conv.undilated_taps(&builder.plan.module)?)?;
    let bias = builder.vector(conv.bias)?;
    let states = builder.recurrent(conv.state)?;
    Ok(Box::new(move |step, out| {
        let grid = [step.shape.rows, x.width.div_ceil(THREADS), 1];
        let args = CausalConvArgs { rows: step.rows, x: x.arg(), taps, bias, states, y: y.arg() };
        out.push(kernel.launch(grid, THREADS).inlinable().args(args));
    }))
}

fn delta_rule(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    const WARPS: usize = 4;
    /// The columns of a state that one warp keeps.
    const COLUMNS: usize = 4;

    let rule = *call.node.expect(ops::DELTA_RULE)?;
    let [q, k, v, a, b] = builder.tensors(&call.inputs);
    let [y] = builder.tensors(&call.outputs);
    let kernel = KernelSource::new(kernel_file!("delta_rule.cu"), "delta_rule")
        .define("Q", q.dtype)
        .define("K", k.dtype)
        .define("V", v.dtype)
        .define("A", a.dtype)
        .define("B", b.dtype)
        .define("Y", y.dtype)
        .define("KEY_DIM", rule.key_dim)
        .define("VALUE_DIM", rule.value_dim)
        .define("WARPS", WARPS)
        .define("COLUMNS", COLUMNS);
    let a_log = builder.vector(rule.a_log)?;
    let dt_bias = builder.vector(rule.dt_bias)?;
    let states = builder.recurrent(rule.state)?;
    let value_heads = a.width;
    Ok(Box::new(move |step, out| {
        let grid = [step.shape.rows, value_heads, rule.value_dim.div_ceil(WARPS * COLUMNS)];
        let args = DeltaRuleArgs {
            rows: step.rows,
            q: q.arg(),
            k: k.arg(),
            v: v.arg(),
            a: a.arg(),
            b: b.arg(),
            a_log,
            dt_bias,
            states,
            y: y.arg(),
        };
        out.push(kernel.launch(grid, WARPS * WARP_SIZE).args(args));
    }))
}
