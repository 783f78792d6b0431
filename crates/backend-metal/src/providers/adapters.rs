//! The ops that choose by a row's LoRA adapter.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, Adapt, NO_ADAPTER};

use super::{MIN_THREADS, PORTABLE, THREADS};
use crate::{Builder, Shader, kernels, provide};

provide!(ops::ADAPT, PORTABLE, adapt);
provide!(ops::ADAPTER_MATRICES, PORTABLE, adapter_matrices);

fn adapt(builder: &mut Builder, call: &Call) -> Result<()> {
    let replacing_adapter = match *call.node.expect(ops::ADAPT)? {
        Adapt::Add => None,
        Adapt::ReplaceFor(adapter) => Some(adapter as usize),
    };
    let y = call.outputs[0];
    let shader = Shader::new(kernels::ADAPT, THREADS)
        .define("REPLACES", replacing_adapter.is_some())
        .constant("NO_ADAPTER", NO_ADAPTER as usize)
        .u32_arg("replacing_adapter", replacing_adapter.unwrap_or_default())
        .value("base", &call.inputs[0])
        .value("other", &call.inputs[1])
        .indices("adapter_ids", &call.inputs[2])
        .value("y", &y);
    builder.dispatch(shader, move |step| [step.rows, y.width.div_ceil(THREADS), 1])
}

fn adapter_matrices(builder: &mut Builder, call: &Call) -> Result<()> {
    let ids = call.outputs[0];
    let shader = Shader::new(kernels::ADAPTER_MATRICES, MIN_THREADS)
        .u32_arg("each", *call.node.expect(ops::ADAPTER_MATRICES)?)
        .indices("adapter_ids", &call.inputs[0])
        .indices("expert_ids", call.inputs.get(1))
        .indices("ids", &ids);
    builder.dispatch(shader, move |step| [step.rows, ids.width.div_ceil(MIN_THREADS), 1])
}
