//! The router of a mixture of experts.

use anyhow::Result;
use celer_core::ops::{self, ExpertGroups, RouteByToken};
use celer_core::{Call, Query, Support, require};
use celer_gpu_runtime::scoring_name;

use super::embed::with_tokens;
use super::{MIN_THREADS, PORTABLE, workgroup_size};
use crate::{Builder, Shader, kernels, provide};

provide!(ops::ROUTE, PORTABLE, route, 0, supports);
provide!(ops::ROUTE_BY_TOKEN, PORTABLE, route_by_token);

fn supports(query: &Query) -> Support {
    let experts = query.module.shape(query.node.inputs[0]).width;
    require(experts <= 1536, "more than 1,536 experts don't fit workgroup memory")
}

fn route(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = call.node.expect(ops::ROUTE)?;
    let logits = call.inputs[0];
    let groups = op.groups.unwrap_or(ExpertGroups { count: 1, keep: 1 });
    let shader = Shader::new(kernels::ROUTE, workgroup_size(logits.width))
        .constant("EXPERTS", logits.width)
        .define("SCORING", scoring_name(op.scoring))
        .define("NORMALIZE", op.normalize)
        .u32_arg("groups", groups.count)
        .u32_arg("kept_groups", groups.keep)
        .f32_arg("epsilon", op.epsilon)
        .f32_arg("scale", op.scale)
        .table("bias", builder.weight_table(op.bias)?)
        .table("expert_scales", builder.weight_table(op.expert_scales)?)
        .value("logits", &logits)
        .indices("expert_ids", &call.outputs[0])
        .value("expert_weights", &call.outputs[1]);
    builder.dispatch(shader, |step| [step.rows, 1, 1])
}

fn route_by_token(builder: &mut Builder, call: &Call) -> Result<()> {
    let op = call.node.expect(ops::ROUTE_BY_TOKEN)?;
    let table = op.checked_table(&builder.plan.module, call.inputs[0].width)?;
    let shader = with_tokens(Shader::new(kernels::ROUTE_BY_TOKEN, MIN_THREADS).step_table())
        .f32_arg("epsilon", RouteByToken::EPSILON)
        .f32_arg("scale", op.scale)
        .table("experts", builder.table(&table))
        .value("logits", &call.inputs[0])
        .indices("expert_ids", &call.outputs[0])
        .value("expert_weights", &call.outputs[1]);
    builder.dispatch(shader, |step| [step.rows, 1, 1])
}
