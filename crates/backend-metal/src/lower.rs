//! Lowers a plan to buffers and dispatches, by running each call's provider. It needs no device.

use anyhow::{Context, Result};
use celer_core::{Abilities, Call, Plan, Rows, View};

use crate::adapter::Hardware;
use crate::buffer::PASS_COUNT;
use crate::builder::{BufferPlan, Builder};
use crate::dispatch::Dispatch;
use crate::provide::Build;
use crate::shader::Shader;
use crate::{kernels, providers};

pub(crate) struct LoweredPlan {
    pub(crate) buffers: BufferPlan,
    /// The plan's calls, in order.
    pub(crate) calls: Vec<Dispatch>,
    /// These follow the calls in a step that wants a token.
    pub(crate) sampler: Vec<Dispatch>,
    /// These end each compute pass.
    pub(crate) pass_counter: Vec<Dispatch>,
}

pub(crate) fn lower(plan: &Plan, hardware: Hardware, abilities: &Abilities) -> Result<LoweredPlan> {
    let mut builder = Builder::new(plan, hardware, abilities)?;
    for call in &plan.calls {
        add_call(&mut builder, call)
            .with_context(|| format!("op `{}` can't run on this GPU", call.node.op))?;
    }
    let calls = builder.take_dispatches();

    builder.start_op("sample".into(), Rows::Outputs);
    providers::add_greedy_sampler(&mut builder, &plan.logits)?;
    let sampler = builder.take_dispatches();

    builder.start_op("end of pass".into(), Rows::Tokens);
    let count_pass = Shader::new(kernels::COUNT_PASS, 1).buffer("pass_count", "u32", PASS_COUNT);
    builder.dispatch(count_pass, |_| [1, 1, 1])?;
    let pass_counter = builder.take_dispatches();

    Ok(LoweredPlan { buffers: builder.into_buffers(), calls, sampler, pass_counter })
}

fn add_call(builder: &mut Builder, call: &Call) -> Result<()> {
    for view in call.outputs.iter().chain(&call.inputs) {
        builder.check_view(view)?;
    }
    let label =
        format!("{} {}->{}", call.node.label(), first_width(&call.inputs), first_width(&call.outputs));
    // An op that only writes state has no output, and then its input says what it has rows for.
    let first_view = call.outputs.first().or(call.inputs.first());
    builder.start_op(label, first_view.map_or(Rows::Tokens, |view| view.rows));
    let build = call.provider.builder::<Build>()?;
    build(builder, call)
}

fn first_width(views: &[View]) -> usize {
    views.first().map_or(0, |view| view.width)
}
