//! Ops with a thread for each element of the result.

use anyhow::Result;
use celer_core::{Call, Param, ops};
use celer_gpu_runtime::Gate;

use super::{PORTABLE, THREADS};
use crate::{Builder, Shader, kernels, provide};

provide!(ops::ADD, PORTABLE, add);
provide!(ops::SCALE, PORTABLE, scale);
provide!(ops::LEARNED_SCALE, PORTABLE, learned_scale);
provide!(ops::CLAMP, PORTABLE, clamp);
provide!(ops::STANDARDIZE, PORTABLE, standardize);
provide!(ops::POSITION_SCALE, PORTABLE, position_scale);
provide!(ops::GATED, PORTABLE, gated);
provide!(ops::CONCAT, PORTABLE, concat);
provide!(ops::PERMUTE, PORTABLE, permute);
provide!(ops::SELECT_ROWS, PORTABLE, |builder, call| Elementwise::new("SELECT_ROWS").dispatch(builder, call));
provide!(ops::EXPERT_SUM, PORTABLE, |builder, call| Elementwise::new("EXPERT_SUM").dispatch(builder, call));

fn add(builder: &mut Builder, call: &Call) -> Result<()> {
    let factor = *call.node.expect(ops::ADD)?;
    Elementwise { factor, ..Elementwise::new("ADD") }.dispatch(builder, call)
}

fn scale(builder: &mut Builder, call: &Call) -> Result<()> {
    let scale = call.node.expect(ops::SCALE)?;
    Elementwise { factor: scale.factor, cap: scale.cap, ..Elementwise::new("SCALE") }.dispatch(builder, call)
}

fn learned_scale(builder: &mut Builder, call: &Call) -> Result<()> {
    let factor = builder.plan.module.scalar(*call.node.expect(ops::LEARNED_SCALE)?)?;
    Elementwise { factor, ..Elementwise::new("SCALE") }.dispatch(builder, call)
}

fn clamp(builder: &mut Builder, call: &Call) -> Result<()> {
    Elementwise { constants: call.node.expect(ops::CLAMP)?.to_vec(), ..Elementwise::new("CLAMP") }
        .dispatch(builder, call)
}

fn standardize(builder: &mut Builder, call: &Call) -> Result<()> {
    let ops::Standardize { bias, gain } = *call.node.expect(ops::STANDARDIZE)?;
    Elementwise { constants: vec![bias, gain], ..Elementwise::new("STANDARDIZE") }.dispatch(builder, call)
}

fn position_scale(builder: &mut Builder, call: &Call) -> Result<()> {
    let ops::PositionScale { beta, period } = *call.node.expect(ops::POSITION_SCALE)?;
    Elementwise { factor: beta, period, ..Elementwise::new("POSITION_SCALE") }.dispatch(builder, call)
}

fn gated(builder: &mut Builder, call: &Call) -> Result<()> {
    let activation = Some(*call.node.expect(ops::GATED)?);
    Elementwise { activation, ..Elementwise::new("GATED") }.dispatch(builder, call)
}

fn concat(builder: &mut Builder, call: &Call) -> Result<()> {
    let heads = *call.node.expect(ops::CONCAT)?;
    Elementwise { heads, ..Elementwise::new("CONCAT") }.dispatch(builder, call)
}

fn permute(builder: &mut Builder, call: &Call) -> Result<()> {
    let orders = *call.node.expect(ops::PERMUTE)?;
    let y = call.outputs[0];
    let shader = Shader::new(kernels::PERMUTE, THREADS)
        .u32_arg("len", orders.cols)
        .table("orders", builder.weight_table(orders)?)
        .value("x", &call.inputs[0])
        .indices("expert_ids", call.inputs.get(1))
        .value("y", &y);
    builder.dispatch(shader, move |step| [step.rows, y.width.div_ceil(THREADS), 1])
}

/// The settings of elementwise.wgsl. Each op reads only some of them.
struct Elementwise {
    /// The op's constant in that file.
    op: &'static str,
    activation: Option<ops::Activation>,
    factor: f32,
    cap: Option<f32>,
    heads: usize,
    period: usize,
    /// Weights whose values the kernel finds one after another.
    constants: Vec<Param>,
}

impl Elementwise {
    fn new(op: &'static str) -> Self {
        Self { op, activation: None, factor: 1.0, cap: None, heads: 1, period: 1, constants: Vec::new() }
    }

    fn dispatch(self, builder: &mut Builder, call: &Call) -> Result<()> {
        let y = call.outputs[0];
        let mut constants = Vec::new();
        for &param in &self.constants {
            constants.extend(builder.plan.module.weight(param)?.to_f32()?);
        }
        let shader = Shader::new(kernels::ELEMENTWISE, THREADS)
            .step_table()
            .define("OP", self.op)
            .activation(Gate::new(self.activation))
            .f32_arg("factor", self.factor)
            .f32_arg("cap", self.cap.unwrap_or(0.0))
            .u32_arg("heads", self.heads)
            .u32_arg("period", self.period)
            .table("constants", (!constants.is_empty()).then(|| builder.table(&constants)))
            .value("a", call.inputs.first())
            .value("b", call.inputs.get(1))
            .value("y", &y);
        builder.dispatch(shader, move |step| [step.rows, y.width.div_ceil(THREADS), 1])
    }
}
