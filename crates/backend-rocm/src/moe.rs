//! Fused expert decode: an expert block in two kernels, the second of which also weighs and sums the experts.

use anyhow::{Context, Result};
use celer_core::ops::{self, Matmul, Stack};
use celer_core::{Call, FusionRule, Op, Provider, Query, Rewrite, Site, Support, inventory, require};
use celer_env_config::rocm::RocmSettings;
use celer_gpu_kernels::{Build, Builder, Launcher, Operands, kernel_file, supports_matmul};

use crate::TUNED;
use crate::gemv::{self, Block};
use crate::product::Tuned;
use crate::route::FEW_ROWS;

/// `[x, ids, shares]`: gives `[results, sum]`, as `matmul` and then `expert_sum` do. The results are
/// only room to work in.
const WEIGHTED_EXPERTS: Op<Matmul> = Op {
    name: "fused_moe",
    shapes: |op, shapes| {
        let (&shares, inputs) = shapes.split_last().context("the inputs are missing")?;
        let results = (ops::MATMUL.shapes)(op, inputs)?[0];
        Ok(vec![results, (ops::EXPERT_SUM.shapes)(&(), &[results, shares])?[0]])
    },
};

const NAME: &str = "rocm-fused-moe";

// Before the rule that would join the sum to the residual.
inventory::submit!(FusionRule { name: WEIGHTED_EXPERTS.name, priority: 8, switch: None, propose });

inventory::submit!(Provider {
    set: TUNED,
    op: ops::MATMUL.name,
    name: NAME,
    priority: 20,
    supports: |query| {
        let op = query.node.expect(ops::MATMUL)?;
        let gates_experts = matches!(op.stack, Stack::PerExpert(_)) && op.epilogue.gate.is_some();
        require(gates_experts, "it is for the gate and up projections of experts")?;
        supports_matmul(query)?;
        supports(query, op, op.matrix_rows() / 2)
    },
    build: &(gate_and_up as Build),
});

inventory::submit!(Provider {
    set: TUNED,
    op: WEIGHTED_EXPERTS.name,
    name: NAME,
    priority: 20,
    supports: |query| {
        let op = query.node.expect(WEIGHTED_EXPERTS)?;
        supports(query, op, op.weight.cols)
    },
    build: &(down as Build),
});

fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let sum = site.node();
    if sum.op != ops::EXPERT_SUM.name {
        return Ok(None);
    }
    let Some((at, down)) = site.sole_producer(sum.inputs[0]) else { return Ok(None) };
    let Some(&op) = down.attrs(ops::MATMUL) else { return Ok(None) };
    if !op.is_plain() || !matches!(op.stack, Stack::PerExpert(_)) {
        return Ok(None);
    }
    let inputs = [&down.inputs[..], &sum.inputs[1..]].concat();
    let outputs = [sum.inputs[0], sum.outputs[0]];
    let fused = site.replacement(WEIGHTED_EXPERTS, &inputs, op, &outputs)?;
    Ok(site.rewrite(vec![fused], [at]))
}

/// `width` is that of an expert's hidden layer.
fn supports(query: &Query, op: &Matmul, width: usize) -> Support {
    let settings = query.abilities.settings.backend::<RocmSettings>();
    require(settings.fused_moe, "MLXCEL_FUSED_MOE is off")?;
    require(settings.gather_wide, "MLX_ROCM_GATHER_QMV_USE_WARP is off")?;
    require(width <= settings.fused_moe_width, "the experts are wider than MLXCEL_FUSED_MOE_MAX_DFF")?;
    celer_gpu_kernels::supports_format(query.module.weight(op.weight)?)
}

fn block(product: &Tuned) -> Block {
    Block::new(product, 32, product.abilities.settings.backend::<RocmSettings>().fused_moe_groups)
}

fn gate_and_up(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let operands = Operands::new(builder, call)?;
    let product = Tuned::new(builder, operands);
    Ok(Box::new(move |step, out| match product.rows(step) {
        ..=FEW_ROWS => {
            out.push(gemv::launch_as("fused_moe_up", block(&product), &product, &product.by_slot(step)))
        }
        _ => product.launch(step, out),
    }))
}

fn down(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let matmul = *call.node.expect(WEIGHTED_EXPERTS)?;
    let operands = Operands::with_matmul(builder, &call.inputs[..2], &call.outputs, matmul)?;
    let ([_, _, shares], [_, sum]) = (builder.tensors(&call.inputs), builder.tensors(&call.outputs));
    let product = Tuned::new(builder, operands);
    Ok(Box::new(move |step, out| {
        let rows = product.rows(step);
        let launch = if rows <= FEW_ROWS {
            let kernel = product.kernel(kernel_file!("moe.hip"), "fused_moe_down", false);
            block(&product).launch(&product, kernel, 1, [rows, 1])
        } else {
            product.launch(step, out);
            let kernel = product.kernel(kernel_file!("weigh.hip"), "weigh_experts", false);
            kernel.launch([sum.width.div_ceil(256), rows, 1], 256)
        };
        out.push(launch.arg(product.operands.epilogue).arg(shares).arg(sum));
    }))
}
