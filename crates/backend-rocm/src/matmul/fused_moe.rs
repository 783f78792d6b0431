//! Fused expert decode: an expert block in two kernels, the second of which also weighs and sums the experts.

use anyhow::{Context, Result};
use celer_core::ops::{self, Matmul, Stack};
use celer_core::{
    BATCH_INVARIANT_ROWS, Call, FusionRule, Op, Provider, Query, Rewrite, Shape, Site, Support, inventory,
    require,
};
use celer_env_config::rocm::RocmSettings;
use celer_gpu_kernels::{
    Address, Build, Builder, KernelSource, Launch, Launcher, Operands, RowsArg, SlotsArg, Tensor,
    TiledMatrixArg, WARP_SIZE, kernel_file, kernel_struct, supports_format, supports_matmul,
};

use super::call::MatmulCall;
use super::gemv::{self, GemvBlock};
use super::provider;
use super::work::Work;
use crate::TUNED;

const PROVIDER_NAME: &str = "rocm-fused-moe";
const SUM_THREADS: usize = 256;

/// `[x, expert_ids, routing_weights]`: gives `[expert_results, y]`, as the experts' down projection and then
/// `expert_sum` do. The experts' results are only room to work in.
const FUSED_MOE: Op<Matmul> = Op { name: "fused_moe", shapes: fused_shapes };

// It runs before the rule that would join the sum to the residual.
inventory::submit!(FusionRule { name: FUSED_MOE.name, priority: 8, switch: None, propose });

inventory::submit!(Provider {
    set: TUNED,
    op: ops::MATMUL.name,
    name: PROVIDER_NAME,
    priority: 20,
    supports: supports_gate_and_up,
    build: &(build_gate_and_up as Build),
});

inventory::submit!(Provider {
    set: TUNED,
    op: FUSED_MOE.name,
    name: PROVIDER_NAME,
    priority: 20,
    supports: supports_down,
    build: &(build_down as Build),
});

kernel_struct! {
    struct FusedMoeDownArgs {
        w: TiledMatrixArg,
        x: RowsArg as "Rows<X>",
        /// The columns of the weight.
        cols: i32,
        slots: SlotsArg,
        /// Every expert's bias, or null.
        bias: Address as "const float*",
        routing_weights: RowsArg as "Rows<float>",
        y: RowsArg as "Rows<float>",
    }

    struct MoeSumArgs {
        /// The results of a row's experts, side by side.
        expert_results: RowsArg as "Rows<Y>",
        routing_weights: RowsArg as "Rows<float>",
        y: RowsArg as "Rows<float>",
    }
}

fn fused_shapes(down: &Matmul, shapes: &[Shape]) -> Result<Vec<Shape>> {
    let (&routing_weights, down_inputs) = shapes.split_last().context("the inputs are missing")?;
    let expert_results = (ops::MATMUL.shapes)(down, down_inputs)?[0];
    let y = (ops::EXPERT_SUM.shapes)(&(), &[expert_results, routing_weights])?[0];
    Ok(vec![expert_results, y])
}

fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let sum = site.node();
    if sum.op != ops::EXPERT_SUM.name {
        return Ok(None);
    }
    let expert_results = sum.inputs[0];
    let routing_weights = sum.inputs[1];
    let Some((down_index, down)) = site.sole_producer(expert_results) else { return Ok(None) };
    let Some(&matmul) = down.attrs(ops::MATMUL) else { return Ok(None) };
    if !matmul.is_plain() || !matches!(matmul.stack, Stack::PerExpert(_)) {
        return Ok(None);
    }
    let mut inputs = down.inputs.to_vec();
    inputs.push(routing_weights);
    let outputs = [expert_results, sum.outputs[0]];
    let fused = site.replacement(FUSED_MOE, &inputs, matmul, &outputs)?;
    Ok(site.rewrite(vec![fused], [down_index]))
}

fn supports_gate_and_up(query: &Query) -> Support {
    let matmul = query.node.expect(ops::MATMUL)?;
    let gates_experts = matches!(matmul.stack, Stack::PerExpert(_)) && matmul.epilogue.gate.is_some();
    require(gates_experts, "it is for the gate and up projections of experts")?;
    supports_matmul(query)?;
    settings_allow(query, matmul.matrix_rows() / 2)
}

fn supports_down(query: &Query) -> Support {
    let matmul = query.node.expect(FUSED_MOE)?;
    settings_allow(query, matmul.weight.cols)?;
    supports_format(query.module.weight(matmul.weight)?)
}

/// `width` is that of an expert's hidden layer.
fn settings_allow(query: &Query, width: usize) -> Support {
    let settings = query.abilities.settings.backend::<RocmSettings>();
    require(settings.fused_moe, "MLXCEL_FUSED_MOE is off")?;
    require(settings.gather_wide, "MLX_ROCM_GATHER_QMV_USE_WARP is off")?;
    require(width <= settings.fused_moe_width, "the experts are wider than MLXCEL_FUSED_MOE_MAX_DFF")
}

/// Both kernels give each row pair a warp.
fn block(call: &MatmulCall) -> GemvBlock {
    GemvBlock::new(call, call.settings().fused_moe_groups, WARP_SIZE)
}

fn build_gate_and_up(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let operands = Operands::new(builder, call)?;
    let call = provider::prepare(builder, operands);
    Ok(Box::new(move |step, out| {
        if call.nominal_rows(step) <= BATCH_INVARIANT_ROWS {
            out.push(gemv::launch_as("fused_moe_up", block(&call), &call, &Work::by_slot(&call, step)));
        } else {
            provider::launch(&call, step, out);
        }
    }))
}

fn build_down(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let matmul = *call.node.expect(FUSED_MOE)?;
    let (routing_weights, down_inputs) = call.inputs.split_last().context("the inputs are missing")?;
    let routing_weights = builder.tensor(routing_weights);
    let [expert_results, y] = builder.tensors(&call.outputs);
    let operands = Operands::with_matmul(builder, down_inputs, &call.outputs[..1], matmul)?;
    let down = Down { call: provider::prepare(builder, operands), expert_results, routing_weights, y };
    Ok(Box::new(move |step, out| {
        let rows = down.call.rows(step);
        if down.call.nominal_rows(step) <= BATCH_INVARIANT_ROWS {
            out.push(down.fused_launch(rows));
        } else {
            provider::launch(&down.call, step, out);
            out.push(down.sum_launch(rows));
        }
    }))
}

/// The operands of a [`FUSED_MOE`].
struct Down {
    call: MatmulCall,
    expert_results: Tensor,
    routing_weights: Tensor,
    y: Tensor,
}

impl Down {
    /// The down projection and the sum in one kernel.
    fn fused_launch(&self, rows: usize) -> Launch {
        let operands = &self.call.operands;
        let block = block(&self.call);
        let kernel = block.define(self.call.kernel(kernel_file!("fused_moe_down.hip"), "fused_moe_down"), 1);
        kernel.launch([block.count(&self.call), rows, 1], block.threads()).args(FusedMoeDownArgs {
            w: operands.matrix.arg(),
            x: operands.x.arg(),
            cols: operands.matrix.cols as i32,
            slots: operands.slots,
            bias: operands.epilogue.bias,
            routing_weights: self.routing_weights.arg(),
            y: self.y.arg(),
        })
    }

    /// The sum alone, of results that another kernel has stored.
    fn sum_launch(&self, rows: usize) -> Launch {
        let kernel = KernelSource::new(kernel_file!("moe_sum.hip"), "moe_sum")
            .define("Y", self.expert_results.dtype)
            .define("THREADS", SUM_THREADS);
        kernel.launch([self.y.width.div_ceil(SUM_THREADS), rows, 1], SUM_THREADS).args(MoeSumArgs {
            expert_results: self.expert_results.arg(),
            routing_weights: self.routing_weights.arg(),
            y: self.y.arg(),
        })
    }
}
