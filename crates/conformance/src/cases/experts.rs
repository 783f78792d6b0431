//! Routing, the experts' projections and the sum of their results.

use anyhow::Result;
use celer_core::ops::{self, ExpertGroups, Matmul, Route, Scoring, Stack};
use celer_core::{DType, Format, Value};

use super::Cases;
use super::elementwise::ACTIVATIONS;
use super::matmul::{BF16, Q4, Q8, every_format, ggml_formats};
use crate::builder::{CaseBuilder, Form, TOKENS};
use crate::compare::Tolerance::{Compound, Exact, Rounded, Sum};
use crate::random::label;

pub(super) const PLAIN: Route = Route::softmax(2);

pub(super) fn add(cases: &mut Cases) {
    routes(cases);
    permutes(cases);
    for (top_k, width) in cases.pick(&[(2, 96), (3, 37)], &[(8, 2048)]) {
        cases.add(ops::EXPERT_SUM, format!("{top_k}x{width}"), Exact, move |b| {
            let inputs = [b.input(top_k * width, Form::Narrow)?, b.input(top_k, Form::Exact)?];
            b.graph.op(ops::EXPERT_SUM, inputs, ())
        });
    }
    // A format, the experts, how many a row takes, and each one's rows and columns.
    let quick =
        [(BF16, 4, 2, 48, 72), (Q4, 8, 3, 80, 128), (Format::MXFP4, 5, 1, 32, 96), (Q8, 4, 2, 16, 64)];
    let mut full = vec![(Q4, 128, 8, 96, 768), (Format::MXFP4, 32, 4, 192, 2880), (BF16, 32, 8, 128, 1024)];
    full.extend(every_format(cases).into_iter().step_by(2).map(|format| (format, 6, 2, 64, 256)));
    full.extend(ggml_formats(cases).into_iter().step_by(3).map(|format| (format, 6, 2, 64, 768)));
    for (index, (format, experts, top_k, rows, cols)) in cases.pick(&quick, &full).into_iter().enumerate() {
        let detail = format!("{}/{top_k}-of-{experts}x{rows}x{cols}", label(format));
        let parts = move |b: &mut CaseBuilder, inputs: usize, rows: usize| -> Result<_> {
            let (x, [ids, _]) =
                (b.input(inputs * cols, Form::Narrow)?, route(b, experts, Route { top_k, ..PLAIN }, false)?);
            Ok((
                [x, ids],
                Matmul {
                    stack: Stack::PerExpert(experts),
                    ..b.matmul(experts * rows, cols, format, index % 2 == 0)
                },
            ))
        };
        // Some cases share one input among a row's experts, and half of the cases leave a partly filled tile.
        let (inputs, plain_rows) = (if index % 3 == 1 { 1 } else { top_k }, rows + index % 2 * 8);
        cases.add_matmul("expert_matmul", &detail, Sum, move |b| {
            let (inputs, op) = parts(b, inputs, plain_rows)?;
            b.graph.op(ops::MATMUL, inputs, op)
        });
        let (name, gate) = ACTIVATIONS[[0, 0, 4, 2][index % 4]];
        let case = cases.add_matmul("gated_expert_matmul", format!("{detail}/{name}"), Compound, move |b| {
            let (inputs, mut op) = parts(b, 1, 2 * rows)?;
            op.epilogue.gate = Some(gate);
            b.graph.op(ops::MATMUL, inputs, op)
        });
        case.optional(true);
    }
}

fn permutes(cases: &mut Cases) {
    const EXPERTS: usize = 5;
    for (inputs, len) in cases.pick(&[(1, 96), (2, 37)], &[(2, 2880)]) {
        cases.add(ops::PERMUTE, format!("one-order/{inputs}x{len}"), Rounded, move |b| {
            let (x, orders) = (b.input(inputs * len, Form::Sliced)?, b.orders(1, len));
            b.graph.op(ops::PERMUTE, [x], orders)
        });
        cases.add(ops::PERMUTE, format!("experts/{inputs}x{len}"), Rounded, move |b| {
            let (x, [ids, _]) = (b.input(inputs * len, Form::Exact)?, route(b, EXPERTS, PLAIN, false)?);
            let orders = b.orders(EXPERTS, len);
            b.graph.op(ops::PERMUTE, [x, ids], orders)
        });
    }
}

fn routes(cases: &mut Cases) {
    let grouped = |top_k, count, keep| Route {
        top_k,
        scoring: Scoring::Sigmoid,
        groups: Some(ExpertGroups { count, keep }),
        scale: 2.5,
        ..PLAIN
    };
    let quick = [
        ("softmax", 8, PLAIN),
        ("raw", 37, Route { top_k: 5, normalize: false, ..PLAIN }),
        ("grouped", 12, grouped(3, 4, 2)),
    ];
    let full = [
        ("softmax", 128, Route { top_k: 8, ..PLAIN }),
        ("softmax", 512, Route { top_k: 10, ..PLAIN }),
        ("grouped", 256, grouped(8, 8, 4)),
        ("sigmoid", 160, Route { groups: None, ..grouped(8, 1, 1) }),
    ];
    cases.add(ops::ROUTE, "expert-scales", Exact, |b| {
        let op = Route { epsilon: 0.1, expert_scales: Some(b.vector(37, 1.0)), ..Route::softmax(3) };
        Ok(route(b, 37, op, false)?[1])
    });
    cases.add(ops::ROUTE, "sqrt-softplus", Exact, |b| {
        Ok(route(b, 37, Route { scoring: Scoring::SqrtSoftplus, scale: 1.5, ..Route::softmax(3) }, false)?[1])
    });
    for (experts, top_k) in cases.pick(&[(5, 2)], &[(256, 6)]) {
        cases.add(ops::ROUTE_BY_TOKEN, format!("{top_k}-of-{experts}"), Sum, move |b| {
            let logits = b.scaled_input(experts, 3.0, Form::Exact)?;
            let [ids, shares] = b.route_by_token(logits, top_k, 1.5)?;
            let (x, matmul) = (b.input(32, Form::Narrow)?, b.matmul(experts * 16, 32, BF16, false));
            let results =
                b.graph.op(ops::MATMUL, [x, ids], Matmul { stack: Stack::PerExpert(experts), ..matmul })?;
            b.graph.op(ops::EXPERT_SUM, [results, shares], ())
        });
    }
    // A dropped group must lose even to scores that their biases make negative.
    cases.add(ops::ROUTE, "negative-scores", Exact, move |b| {
        let (logits, op) = steady_logits(b, 12, grouped(5, 2, 1), false)?;
        let biases: Vec<_> = (0..12).map(|expert| if expert < 6 { -8.0 } else { -4.0 }).collect();
        let op = Route { bias: Some(b.dense(DType::F32, 1, &biases)), ..op };
        Ok(b.graph.op_n::<_, 2>(ops::ROUTE, [logits], op)?[1])
    });
    for (name, experts, op) in cases.pick(&quick, &full) {
        let (detail, biased) = (format!("{name}/{}-of-{experts}", op.top_k), op.scoring == Scoring::Sigmoid);
        cases.add(ops::ROUTE, format!("{detail}/shares"), Exact, move |b| {
            Ok(route(b, experts, op, biased)?[1])
        });
        // Each expert answers in its own way, which shows the ids and their order.
        cases.add(ops::ROUTE, format!("{detail}/ids"), Sum, move |b| {
            let (x, [ids, _]) = (b.input(64, Form::Narrow)?, route(b, experts, op, biased)?);
            let matmul = Matmul::new(b.matrix(experts * 16, 64, BF16));
            b.graph.op(ops::MATMUL, [x, ids], Matmul { stack: Stack::PerExpert(experts), ..matmul })
        });
    }
}

pub(super) fn route(b: &mut CaseBuilder, experts: usize, op: Route, biased: bool) -> Result<[Value; 2]> {
    let (logits, op) = steady_logits(b, experts, op, biased)?;
    b.graph.op_n(ops::ROUTE, [logits], op)
}

/// Random logits on which no rounding can change a decision: two scores tie exactly or lie well apart. If `biased`,
/// the op comes back with the bias for which that holds.
pub(crate) fn steady_logits(
    b: &mut CaseBuilder,
    experts: usize,
    mut op: Route,
    biased: bool,
) -> Result<(Value, Route)> {
    let mut logits = Vec::new();
    if biased {
        let bias = b.random.values(experts, 0.1);
        op.bias = Some(b.dense(DType::F32, 1, &bias));
        while logits.len() < TOKENS * experts {
            let row = b.random.values(experts, 1.0);
            let scores: Vec<_> =
                row.iter().zip(&bias).map(|(logit, bias)| 1.0 / (1.0 + (-logit).exp()) + bias).collect();
            let groups = scores.chunks(experts / op.groups.map_or(1, |groups| groups.count));
            let worths: Vec<_> = groups.map(|group| descending(group)[..2].iter().sum()).collect();
            if [&scores, &worths]
                .into_iter()
                .all(|list| descending(list).windows(2).all(|pair| pair[0] - pair[1] > 2e-6))
            {
                logits.extend(row);
            }
        }
    } else {
        logits.extend((0..TOKENS * experts).map(|_| (b.random.normal() * 8.0).round() / 4.0 + 0.125));
    }
    Ok((b.input_of(logits, Form::Exact)?, op))
}

fn descending(values: &[f32]) -> Vec<f32> {
    let mut sorted = values.to_vec();
    sorted.sort_by(|a, b| b.total_cmp(a));
    sorted
}
