//! Matmuls as large as a real model's prefill. Only these get a GPU's largest tiles, and several waves of them.

use celer_core::Format;
use celer_core::ops::{self, Activation, Epilogue, Matmul};

use super::Cases;
use super::fp8::{FP8, lossless_input};
use super::matmul::{BF16, Q4};
use crate::builder::Form;
use crate::compare::Tolerance::{Compound, Sum};
use crate::random::label;
use crate::script::Steps;

pub(super) fn add(cases: &mut Cases) {
    for (format, rows, cols) in cases.pick(&[], &[(FP8, 28672, 384), (Q4, 28672, 256)]) {
        add_case(cases, format, rows, cols, Some(Activation::Silu));
    }
    for (format, rows, cols) in cases.pick(&[], &[(FP8, 6144, 640), (Q4, 6144, 576), (BF16, 4096, 1088)]) {
        add_case(cases, format, rows, cols, None);
    }
}

/// Without a gate, it has a residual.
fn add_case(cases: &mut Cases, format: Format, rows: usize, cols: usize, gate: Option<Activation>) {
    let detail = format!("{}/{rows}x{cols}/long-prompt", label(format));
    let tolerance = if gate.is_some() { Compound } else { Sum };
    let case = cases.add_matmul("fused_matmul", detail, tolerance, move |b| {
        let mut inputs = vec![lossless_input(b, 1, cols, Form::Narrow)?];
        let mut epilogue = Epilogue { gate, ..Epilogue::default() };
        if gate.is_none() {
            epilogue.residual = Some(1.0);
            inputs.push(b.input(rows, Form::Exact)?);
        }
        let matmul = b.matmul(rows, cols, format, false);
        b.graph.op(ops::MATMUL, inputs, Matmul { epilogue, ..matmul })
    });
    case.optional(true).steps(Steps::LongPrompt);
}
