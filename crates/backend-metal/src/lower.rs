//! Lowers a plan to buffers and dispatches, by running each call's provider. It needs no device.

use anyhow::{Context, Result};
use celer_core::{Abilities, Call, GraphId, GraphPlan, Plan, Rows};

use crate::adapter::Hardware;
use crate::buffer::{BINDING_ALIGNMENT, PASS_COUNT};
use crate::builder::{BufferPlan, Builder, check_binding};
use crate::dispatch::Dispatch;
use crate::provide::Build;
use crate::shader::Shader;
use crate::{kernels, providers};

pub(crate) struct LoweredPlan {
    pub(crate) buffers: BufferPlan,
    /// One for each of the plan's graphs.
    pub(crate) graphs: Vec<LoweredGraph>,
    /// These end each compute pass.
    pub(crate) pass_counter: Vec<Dispatch>,
}

pub(crate) struct LoweredGraph {
    /// The graph's calls, in order.
    pub(crate) calls: Vec<Dispatch>,
    /// These follow the calls in a step that wants a token.
    pub(crate) sampler: Vec<Dispatch>,
}

pub(crate) fn lower(plan: &Plan, hardware: Hardware, abilities: &Abilities) -> Result<LoweredPlan> {
    let mut builder = Builder::new(plan, hardware, abilities)?;
    for level in &plan.features {
        check_binding(&hardware, level.offset % BINDING_ALIGNMENT + level.bytes(plan.feature_rows()))?;
    }
    let mut graphs = Vec::new();
    for (index, graph) in plan.graphs.iter().enumerate() {
        builder.graph = GraphId(index);
        graphs.push(lower_graph(&mut builder, graph)?);
    }

    builder.start_op("end of pass".into(), Rows::Tokens);
    let count_pass = Shader::new(kernels::COUNT_PASS, 1).buffer("pass_count", "u32", PASS_COUNT);
    builder.dispatch(count_pass, |_| [1, 1, 1])?;
    let pass_counter = builder.take_dispatches();

    Ok(LoweredPlan { buffers: builder.into_buffers(), graphs, pass_counter })
}

fn lower_graph(builder: &mut Builder, graph: &GraphPlan) -> Result<LoweredGraph> {
    for call in &graph.calls {
        add_call(builder, call).with_context(|| format!("op `{}` can't run on this GPU", call.node.op))?;
    }
    let calls = builder.take_dispatches();

    if let Some(logits) = &graph.logits {
        builder.start_op("sample".into(), Rows::Outputs);
        providers::add_sampler(builder, logits)?;
    }
    Ok(LoweredGraph { calls, sampler: builder.take_dispatches() })
}

fn add_call(builder: &mut Builder, call: &Call) -> Result<()> {
    for view in call.outputs.iter().chain(&call.inputs) {
        builder.check_view(view)?;
    }
    // An op that only writes state has no output, and then its input says what it has rows for.
    let first_view = call.outputs.first().or(call.inputs.first());
    builder.start_op(call.label(), first_view.map_or(Rows::Tokens, |view| view.rows));
    let build = call.provider.builder::<Build>()?;
    build(builder, call)
}
