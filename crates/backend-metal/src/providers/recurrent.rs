//! Ops that carry a state from token to token.

use anyhow::{Context, Result};
use celer_core::{Call, DType, RecurrentId, ops};

use super::provide;
use crate::blueprint::Blueprint;
use crate::kernel::Kernel;

provide!(ops::CAUSAL_CONV, causal_conv);
provide!(ops::DELTA_RULE, delta_rule);

/// A span is worked through in order, so small workgroups spread it over more of the GPU.
const THREADS: usize = 64;

fn with_state(blueprint: &Blueprint, file: &'static str, state: RecurrentId) -> Result<Kernel> {
    let slots = blueprint.recurrent.get(state.index).context("the state belongs to another graph")?;
    Ok(Kernel::new(file, THREADS).sliced("state", slots, (DType::F32, 1), true))
}

fn causal_conv(blueprint: &mut Blueprint, call: &Call) -> Result<()> {
    let (conv, x) = (call.node.expect(ops::CAUSAL_CONV)?, call.inputs[0]);
    let kernel = with_state(blueprint, "conv", conv.state)?
        .constant("TAPS", conv.taps.cols)
        .constant("PAST", conv.taps.cols - 1)
        .table("taps", blueprint.vector(conv.taps)?)
        .value("x", &x)
        .value("y", &call.outputs[0]);
    blueprint.dispatch(kernel, move |step| [step.rows, x.width.div_ceil(THREADS), 1])
}

fn delta_rule(blueprint: &mut Blueprint, call: &Call) -> Result<()> {
    let rule = *call.node.expect(ops::DELTA_RULE)?;
    let kernel = with_state(blueprint, "delta_rule", rule.state)?
        .constant("KEY_DIM", rule.key_dim)
        .constant("VALUE_DIM", rule.value_dim)
        .constant("EACH", rule.key_dim.div_ceil(4))
        .table("a_log", blueprint.vector(rule.a_log)?)
        .table("dt_bias", blueprint.vector(rule.dt_bias)?)
        .value("y", &call.outputs[0]);
    let inputs = ["q", "k", "v", "a", "b"].into_iter().zip(&call.inputs);
    let kernel = inputs.fold(kernel, |kernel, (name, view)| kernel.value(name, view));
    let heads = rule.a_log.rows;
    blueprint.dispatch(kernel, move |step| [step.rows, heads, (4 * rule.value_dim).div_ceil(THREADS)])
}
