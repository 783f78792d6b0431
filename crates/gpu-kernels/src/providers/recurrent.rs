//! Ops that carry a state from token to token.

use anyhow::Result;
use celer_core::{Call, ops};

use super::provide;
use crate::{Builder, KernelSource, Launcher, kernel_file};

provide!(ops::CAUSAL_CONV, causal_conv);
provide!(ops::DELTA_RULE, delta_rule);

const THREADS: usize = 128;

fn causal_conv(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let conv = call.node.expect(ops::CAUSAL_CONV)?;
    let ([x], [y]) = (builder.tensors(&call.inputs), builder.tensors(&call.outputs));
    let kernel = KernelSource::new(kernel_file!("conv.cu"), "causal_conv")
        .define("X", x.dtype)
        .define("Y", y.dtype)
        .define("TAPS", conv.taps.cols);
    let (taps, states) = (builder.vector(conv.taps)?, builder.recurrent(conv.state)?);
    Ok(Box::new(move |step, out| {
        let launch = kernel.launch([step.shape.rows, x.width.div_ceil(THREADS), 1], THREADS);
        out.push(launch.inlinable().arg(step.rows).arg(x).arg(taps).arg(states).arg(y));
    }))
}

fn delta_rule(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    /// Columns of a state that one block keeps.
    const COLUMNS: usize = 16;
    let rule = *call.node.expect(ops::DELTA_RULE)?;
    let ([q, k, v, a, b], [y]) = (builder.tensors(&call.inputs), builder.tensors(&call.outputs));
    let kernel = KernelSource::new(kernel_file!("delta_rule.cu"), "delta_rule")
        .define("KEY_DIM", rule.key_dim)
        .define("VALUE_DIM", rule.value_dim);
    let typed = [("Q", q), ("K", k), ("V", v), ("A", a), ("B", b), ("Y", y)];
    let kernel = typed.iter().fold(kernel, |kernel, (name, tensor)| kernel.define(name, tensor.dtype));
    let (a_log, dt_bias) = (builder.vector(rule.a_log)?, builder.vector(rule.dt_bias)?);
    let states = builder.recurrent(rule.state)?;
    Ok(Box::new(move |step, out| {
        let launch = kernel.launch([step.shape.rows, a.width, rule.value_dim.div_ceil(COLUMNS)], THREADS);
        let launch = launch.arg(step.rows).arg(q).arg(k).arg(v).arg(a).arg(b);
        out.push(launch.arg(a_log).arg(dt_bias).arg(states).arg(y));
    }))
}
