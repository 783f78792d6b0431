//! The provider of every matmul, which launches each step's [`Strategy`].

use anyhow::Result;
use celer_core::ops;
use celer_core::{Call, Provider, inventory};
use celer_gpu_kernels::{Build, Builder, DeviceStep, Launch, Launcher, Operands, supports_matmul};

use super::call::MatmulCall;
use super::strategy::Strategy;
use super::work::Work;
use super::{dequantize, gemm, gemv};
use crate::TUNED;

inventory::submit!(Provider {
    set: TUNED,
    op: ops::MATMUL.name,
    name: "rocm-matmul",
    priority: 10,
    supports: supports_matmul,
    build: &(build as Build),
});

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let operands = Operands::new(builder, call)?;
    let call = prepare(builder, operands);
    Ok(Box::new(move |step, out| launch(&call, step, out)))
}

/// Reserves the workspace that [`launch`] needs for the longest step.
pub(super) fn prepare(builder: &mut Builder, operands: Operands) -> MatmulCall {
    let max_rows = builder.max_rows(operands.x.rows);
    let call = MatmulCall { operands, abilities: builder.abilities().clone() };
    if let Some(experts) = call.operands.matmul.stack.chosen_among() {
        builder.need_workspace(Work::list_bytes(experts, max_rows));
    } else if Strategy::choose(&call, builder.max_nominal_rows(call.operands.x.rows))
        == Strategy::DequantizeThenGemm
    {
        // A matmul that dequantizes first in some step also does in every longer one.
        builder.need_workspace(dequantize::workspace_bytes(&call.operands.matrix));
    }
    call
}

pub(super) fn launch(call: &MatmulCall, step: &DeviceStep, out: &mut Vec<Launch>) {
    let rows = call.rows(step);
    match Strategy::choose(call, call.nominal_rows(step)) {
        Strategy::Portable => out.push(call.operands.portable_launch(rows)),
        Strategy::Gemv => out.push(gemv::launch(call, &Work::by_slot(call, step))),
        Strategy::ExpertBatchedGemv => {
            let work = Work::by_expert(call, step, out);
            out.push(gemv::launch(call, &work));
        }
        Strategy::Gemm => out.push(gemm::launch(call, &Work::by_slot(call, step))),
        Strategy::GroupedGemm => {
            let work = Work::by_expert(call, step, out);
            out.push(gemm::launch(call, &work));
        }
        Strategy::DequantizeThenGemm => dequantize::launch_with_gemm(call, step, out),
    }
}
