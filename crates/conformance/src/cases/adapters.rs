//! Steps whose rows go through different adapters.

use anyhow::Result;
use celer_core::ops::{self, Adapt, Matmul, Route, Stack};
use celer_core::{DType, Derived, Format, Kind, Value};

use super::Cases;
use super::experts::{PLAIN, route};
use super::fp8::FP8;
use super::matmul::{BF16, Q4};
use crate::builder::{CaseBuilder, Form};
use crate::compare::Tolerance::{Compound, Exact, Rounded, Sum};
use crate::script::Steps;

const F32: Format = Format::Dense(DType::F32);

pub(super) fn add(cases: &mut Cases) {
    for (name, how, form, tolerance) in [
        ("add/narrow", Adapt::Add, Form::Sliced, Rounded),
        ("replace/exact", Adapt::ReplaceFor(2), Form::Exact, Exact),
    ] {
        cases.add(ops::ADAPT, name, tolerance, move |b| {
            b.adapters = 2;
            let (base, other) = (b.whole_input(300, form)?, b.whole_input(300, form)?);
            let ids = adapter_ids(b, base);
            b.graph.op(ops::ADAPT, [base, other, ids], how)
        });
    }
    stacks(cases);
    layers(cases);
}

/// The adapters of heads and of experts, whose ids show in the results of the matrices that they choose.
fn stacks(cases: &mut Cases) {
    const COLS: usize = 64;
    for (adapters, each, top_k) in cases.pick(&[(2, 3, None), (2, 5, Some(2))], &[(31, 128, Some(8))]) {
        let detail = format!("{adapters}x{each}-{}", if top_k.is_some() { "experts" } else { "heads" });
        cases.add(ops::ADAPTER_MATRICES, detail, Sum, move |b| {
            b.adapters = adapters;
            let x = b.input(top_k.unwrap_or(each) * COLS, Form::Narrow)?;
            let mut choices = vec![adapter_ids(b, x)];
            if let Some(top_k) = top_k {
                choices.push(route(b, each, Route { top_k, ..PLAIN }, false)?[0]);
            }
            let ids = b.graph.op(ops::ADAPTER_MATRICES, choices, each)?;
            let count = (1 + adapters) * each;
            let factors =
                Matmul { stack: Stack::PerAdapter(count), ..b.matmul(count * 4, COLS, BF16, false) };
            b.graph.op(ops::MATMUL, [x, ids], factors)
        });
    }
}

/// A layer's projections, each with a rank for its adapters or with zero for none.
#[derive(Clone, Copy)]
struct Layer {
    adapters: usize,
    width: usize,
    format: Format,
    factors: Format,
    query_key_value: [usize; 3],
    gate_up: [usize; 2],
    output_down: [usize; 2],
}

fn layers(cases: &mut Cases) {
    let usual = Layer {
        adapters: 2,
        width: 128,
        format: Q4,
        factors: BF16,
        query_key_value: [16; 3],
        gate_up: [16; 2],
        output_down: [16; 2],
    };
    let uneven = Layer {
        width: 80,
        format: BF16,
        factors: F32,
        query_key_value: [5, 0, 40],
        gate_up: [0, 8],
        output_down: [0, 24],
        ..usual
    };
    cases
        .add_fusion("adapters/one-projection", Compound, move |b| {
            b.adapters = uneven.adapters;
            let x = b.input(uneven.width, Form::Narrow)?;
            uneven.project(b, x, 40, 5, Kind::Activation)
        })
        .steps(Steps::Prompts);

    let high_rank = Layer { width: 512, query_key_value: [128, 0, 64], gate_up: [64; 2], ..usual };
    let full = [
        ("all-projections", usual, Steps::Varied),
        ("uneven-ranks/few-rows", uneven, Steps::FewRows),
        ("uneven-ranks/prompts", uneven, Steps::Prompts),
        ("many", Layer { adapters: 12, width: 1024, ..usual }, Steps::Decoding),
        ("fp8", Layer { width: 256, format: FP8, ..usual }, Steps::Prompts),
        ("long-prompt", Layer { width: 2048, ..usual }, Steps::LongPrompt),
        ("high-rank", high_rank, Steps::Prompts),
        ("deterministic", Layer { width: 1024, ..usual }, Steps::Deterministic),
    ];
    for (name, layer, steps) in cases.pick(&[], &full) {
        cases
            .add_fusion(format!("adapters/{name}"), Compound, move |b| layer.describe(b))
            .steps(steps)
            .inputs_may_round();
    }
}

impl Layer {
    /// It has every pattern of matmuls that fusion rules look for, with sums in place of attention.
    fn describe(self, b: &mut CaseBuilder) -> Result<Value> {
        b.adapters = self.adapters;
        let (width, [output_rank, down_rank]) = (self.width, self.output_down);
        let mut stream = b.input(width, Form::Exact)?;

        let x = norm(b, stream)?;
        let [gate, up] = self.gate_up.map(|rank| self.project(b, x, 2 * width, rank, Kind::Activation));
        let hidden = b.graph.op(ops::GATED, [gate?, up?], ops::Activation::Silu)?;
        let branch = self.project(b, hidden, width, down_rank, Kind::Activation)?;
        stream = b.graph.op(ops::ADD, [stream, branch], 0.5)?;

        let x = norm(b, stream)?;
        let [query, key, value] = self.query_key_value;
        let query = self.project(b, x, width, query, Kind::Activation)?;
        let [key, value] = [key, value].map(|rank| self.project(b, x, 64, rank, Kind::Activation));
        let mixed = b.graph.op(ops::CONCAT, [key?, value?], 1)?;
        let branch = self.project(b, mixed, width, output_rank, Kind::Activation)?;
        stream = b.graph.op(ops::ADD, [stream, branch], 0.5)?;
        stream = b.graph.op(ops::ADD, [stream, query], 0.5)?;

        let selected = b.graph.op(ops::SELECT_ROWS, [stream], ())?;
        let x = norm(b, selected)?;
        self.project(b, x, 75, down_rank, Kind::Exact)
    }

    /// A matmul and the ops that adapt it, as a checkpoint's adapters add them.
    fn project(self, b: &mut CaseBuilder, x: Value, rows: usize, rank: usize, kind: Kind) -> Result<Value> {
        let cols = b.graph.shape(x).width;
        let matmul = Matmul { kind, ..b.matmul(rows, cols, self.format, true) };
        let base = b.graph.op(ops::MATMUL, [x], matmul)?;
        if rank == 0 {
            return Ok(base);
        }
        let (ids, count) = (adapter_ids(b, x), 1 + self.adapters);
        let stack = Stack::PerAdapter(count);
        let down = Matmul { stack, ..b.matmul(count * rank, cols, self.factors, false) };
        let shrunk = b.graph.op(ops::MATMUL, [x, ids], down)?;
        let up = Matmul { stack, kind, ..b.matmul(count * rows, rank, self.factors, false) };
        let change = b.graph.op(ops::MATMUL, [shrunk, ids], up)?;
        b.graph.op(ops::ADAPT, [base, change, ids], Adapt::Add)
    }
}

fn norm(b: &mut CaseBuilder, x: Value) -> Result<Value> {
    let norm = b.norm(b.graph.shape(x).width, 0.0);
    b.graph.op(ops::RMS_NORM, [x], norm)
}

/// The adapter of each row of a value.
fn adapter_ids(b: &mut CaseBuilder, value: Value) -> Value {
    b.graph.derived(Derived::AdapterIds(b.graph.shape(value).rows))
}
