//! The two switched fusions are bit-identical to the ops that they replace, even in a zero's sign and at the last
//! position of a long context.

use anyhow::Result;
use celer_core::ops::{self, Attention, RmsNorm, Rope};
use celer_core::{DType, Device, Graph, Paged, Plan, PlanOptions, Precision, StepResult, Value, Values};

use super::{CONTEXT, batch, dense, input, limits};
use crate::fixture::{cpu, stand_in};

const WIDTH: usize = 128;
const HEAD: usize = 64;

/// Zeros of both signs, among ordinary values of both.
fn value(seed: usize) -> impl Fn(usize) -> f32 {
    move |at| match (at * 7 + at / 11 + seed) % 23 {
        0..4 => 0.0,
        4..8 => -0.0,
        n => (n as f32 - 15.3) * 0.37,
    }
}

/// Gives the sum, its norm, the rotated queries and the attention side by side, so that nothing hides a sign.
fn block(dtype: DType, offset: f32) -> Result<(Graph, Value)> {
    let mut graph = Graph::default();
    let a = input(&mut graph, dtype, WIDTH, value(0));
    let b = input(&mut graph, dtype, WIDTH, value(2));
    let gain = dense(&mut graph, dtype, 1, &Vec::from_iter((0..WIDTH).map(value(9))));
    let sum = graph.op(ops::ADD, [a, b], 1.0)?;
    let normed = graph.op(ops::RMS_NORM, [sum], RmsNorm { gain, eps: 1e-5, offset })?;
    let k = graph.op(ops::SLICE, [normed], 0..HEAD)?;
    let v = graph.op(ops::SLICE, [normed], HEAD..WIDTH)?;
    let frequencies = (0..HEAD / 2).map(|pair| 5e5f32.powf(-2.0 * pair as f32 / HEAD as f32)).collect();
    let rope = Rope {
        head_dim: HEAD,
        start: 0,
        frequencies,
        long_frequencies: None,
        interleaved: false,
        magnitude: 1.0,
        shift: 0,
        axes: None,
    };
    let positions = graph.positions();
    let q = graph.op(ops::ROPE, [normed, positions], rope.clone())?;
    let k = graph.op(ops::ROPE, [k, positions], rope)?;
    let cache =
        graph.states.add_paged(Paged { heads: 1, key_dim: HEAD, values: Values::Own(HEAD), window: Some(9) });
    let [] = graph.op_n(ops::KV_APPEND, [k, v], cache)?;
    let mut all = graph.op(
        ops::ATTENTION,
        [q],
        Attention { cache, scale: 0.1, cap: None, sinks: None, looks_ahead: false },
    )?;
    for part in [q, normed, sum] {
        all = graph.op(ops::CONCAT, [all, part], 1)?;
    }
    // Adding -0 makes it exact, and changes nothing.
    let zeros = input(&mut graph, DType::F32, 4 * WIDTH, |_| -0.0);
    let all = graph.op(ops::ADD, [zeros, all], 1.0)?;
    let logits = graph.op(ops::SELECT_ROWS, [all], ())?;
    Ok((graph, logits))
}

fn bits(device: &dyn Device, dtype: DType, offset: f32, on: bool) -> Result<Vec<u32>> {
    let (graph, logits) = block(dtype, offset)?;
    let mut options = PlanOptions::default();
    options.settings.fused_add_rms_norm = Some(on);
    options.settings.fused_rope_append = Some(on);
    let limits = limits(&graph);
    let plan = Plan::new(graph.finish(logits)?, device.abilities(), limits, &options)?;
    for op in [ops::FUSED_ADD_RMS_NORM.name, ops::FUSED_ROPE_QK_APPEND.name] {
        assert_eq!(plan.calls().any(|call| call.node.op == op), on, "{op}");
    }
    let mut program = device.load(plan)?;
    let mut bits = Vec::new();
    for (position, rows) in [
        (0, 8),
        (8, 1),
        (CONTEXT - 32, 8),
        (CONTEXT - 24, 8),
        (CONTEXT - 16, 8),
        (CONTEXT - 8, 7),
        (CONTEXT - 1, 1),
    ] {
        program.submit(&batch(1, position, rows))?;
        for result in program.collect()? {
            let StepResult::Logits(logits) = result else { panic!("{result:?}") };
            bits.extend(logits.into_iter().map(f32::to_bits));
        }
    }
    Ok(bits)
}

fn fusing_is_bit_identical(device: &dyn Device) {
    for (dtype, offset) in [(DType::F16, 0.0), (DType::Bf16, 0.0), (DType::Bf16, 1.0)] {
        let off = bits(device, dtype, offset, false).unwrap();
        let on = bits(device, dtype, offset, true).unwrap();
        assert!(off == on, "{dtype} with an offset of {offset}");
        assert!(on.contains(&0f32.to_bits()) && on.contains(&(-0f32).to_bits()));
        assert!(on.iter().all(|&bits| f32::from_bits(bits).is_finite()));
    }
}

#[test]
fn on_the_cpu() {
    fusing_is_bit_identical(&*cpu(Precision::Fast));
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn on_both_wave_widths() {
    for target in ["gfx1151", "gfx942"] {
        fusing_is_bit_identical(&*stand_in(target, &[]));
    }
}
