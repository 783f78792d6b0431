//! Matmuls whose inputs a device may round to FP8.
//!
//! Most cases have inputs that lose nothing by it, so the FP8 kernels are held to the same tolerances as any other.

use anyhow::Result;
use celer_core::ops::{self, Activation, Epilogue, Matmul, Route, Stack};
use celer_core::{DType, Format, Kind, Value, round_to_fp8};

use super::Cases;
use super::experts::{PLAIN, route};
use crate::builder::{CaseBuilder, Form, TOKENS};
use crate::compare::Tolerance::{Compound, Sum};
use crate::random::label;
use crate::script::Steps;

/// As `--quantize fp8` makes it.
pub(super) const FP8: Format = Format::fp8(128, DType::Bf16);
/// As a published checkpoint is loaded.
const PUBLISHED: Format = Format::fp8(128, DType::F32);

pub(super) fn add(cases: &mut Cases) {
    let quick = [
        (PUBLISHED, 75, 384),
        (Format::fp8(64, DType::Bf16), 80, 192),
        (Format::fp8(32, DType::F32), 48, 160),
    ];
    let full = [(FP8, 6144, 1024), (PUBLISHED, 208, 14336), (Format::fp8(64, DType::F32), 144, 2880)];
    for (index, (format, rows, cols)) in cases.pick(&quick, &full).into_iter().enumerate() {
        let form = Form::USUAL[index % 3];
        let detail = format!("{}/{rows}x{cols}/{}", label(format), form.label());
        cases.add_matmul("matmul", detail, Sum, move |b| {
            let (x, matmul) = (lossless_input(b, 1, cols, form)?, b.matmul(rows, cols, format, index == 0));
            b.graph.op(ops::MATMUL, [x], Matmul { kind: Kind::Exact, ..matmul })
        });
    }
    fused(cases);
    stacks(cases);
    outliers(cases);
}

fn fused(cases: &mut Cases) {
    const ROWS: usize = 416;
    const COLS: usize = 256;
    let detail = format!("{}/{ROWS}x{COLS}/silu+residual", label(FP8));
    let case = cases.add_matmul("fused_matmul", detail, Compound, |b| {
        let inputs = [lossless_input(b, 1, COLS, Form::Narrow)?, b.input(ROWS / 2, Form::Exact)?];
        let epilogue = Epilogue { gate: Some(Activation::Silu), residual: Some(0.4), ..Epilogue::default() };
        let matmul = b.matmul(ROWS, COLS, FP8, true);
        b.graph.op(ops::MATMUL, inputs, Matmul { epilogue, ..matmul })
    });
    case.optional(true).steps(Steps::Prompts);
}

fn stacks(cases: &mut Cases) {
    const ROWS: usize = 40;
    const COLS: usize = 256;
    const MATRICES: usize = 5;
    const TOP_K: usize = 3;
    for (name, inputs) in [("shared-input", 1), ("own-inputs", TOP_K)] {
        cases.add_matmul("expert_matmul", format!("{}/{name}", label(PUBLISHED)), Sum, move |b| {
            let x = lossless_input(b, inputs, COLS, Form::Narrow)?;
            let [ids, _] = route(b, MATRICES, Route { top_k: TOP_K, ..PLAIN }, false)?;
            let matmul = b.matmul(MATRICES * ROWS, COLS, PUBLISHED, false);
            b.graph.op(ops::MATMUL, [x, ids], Matmul { stack: Stack::PerExpert(MATRICES), ..matmul })
        });
    }
    cases.add_matmul("head_matmul", label(PUBLISHED), Sum, |b| {
        let x = lossless_input(b, MATRICES, COLS, Form::Sliced)?;
        let matmul = b.matmul(MATRICES * ROWS, COLS, PUBLISHED, false);
        b.graph.op(ops::MATMUL, [x], Matmul { stack: Stack::PerHead(MATRICES), ..matmul })
    });
}

/// An outlier sets its input's scale, and the rest of the input must survive that. The weights ignore the outlier,
/// so that it does not hide the rest.
fn outliers(cases: &mut Cases) {
    const COLS: usize = 512;
    const HUGE: usize = 301;
    let case = cases.add_matmul("matmul", format!("{}/outliers/ignored", label(FP8)), Sum, |b| {
        let mut values = b.random.values(TOKENS * COLS, 1.0);
        values.chunks_mut(COLS).for_each(|row| row[HUGE] *= 2048.0);
        let mut slab = b.random.matrix(96, COLS, FP8);
        slab.codes.chunks_mut(COLS).for_each(|row| row[HUGE] = 0);
        let (x, weight) = (b.input_of(values, Form::Narrow)?, b.weight(slab));
        b.graph.op(ops::MATMUL, [x], Matmul::new(weight))
    });
    case.inputs_may_round();
}

/// Rows of `count` inputs, which rounding to FP8 or to bf16 leaves as they are. Their scales differ.
pub(super) fn lossless_input(b: &mut CaseBuilder, count: usize, cols: usize, form: Form) -> Result<Value> {
    /// No random value is larger, and it is E4M3's largest value times a power of two.
    const LARGEST: f32 = 3.5;
    let mut values = b.random.values(TOKENS * count * cols, 1.0);
    for input in values.chunks_mut(cols) {
        input[b.random.below(cols)] = LARGEST;
        round_to_fp8(input);
        let scale = [0.5, 1.0, 2.0][b.random.below(3)];
        input.iter_mut().for_each(|value| *value *= scale);
    }
    b.input_of(values, form)
}
