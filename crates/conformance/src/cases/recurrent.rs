//! Ops that carry a state from token to token.

use celer_core::ops::{self, Activation, DeltaRule, Embed, SelectiveScan};
use celer_core::{DType, Format};

use super::Cases;
use crate::builder::{Form, TOKENS};
use crate::compare::Tolerance::{Compound, Exact, Rounded, Sum};
use crate::script::Steps;

const Q4_BY_32: Format = Format::affine(4, 32, DType::Bf16);

pub(super) fn add(cases: &mut Cases) {
    convolutions(cases);
    ngrams(cases);
    delta_rules(cases);
    scans(cases);
}

fn convolutions(cases: &mut Cases) {
    // The width, the taps, and whether there is a bias and a SiLU.
    let quick = [(96, 4, false, true, Form::Sliced), (37, 2, true, false, Form::Narrow)];
    let full = [(8192, 4, true, true, Form::Narrow), (300, 3, false, false, Form::Exact)];
    for (width, taps, bias, silu, form) in cases.pick(&quick, &full) {
        let case = cases.add(ops::CAUSAL_CONV, format!("{width}x{taps}"), Rounded, move |b| {
            let (x, conv) = (b.input(width, form)?, b.conv(width, taps, bias, silu, 1));
            b.graph.op(ops::CAUSAL_CONV, [x], conv)
        });
        case.steps(Steps::Stale);
    }
    let dilated = cases.add(ops::CAUSAL_CONV, "dilated", Rounded, |b| {
        let (x, conv) = (b.input(80, Form::Narrow)?, b.conv(80, 4, false, true, 3));
        b.graph.op(ops::CAUSAL_CONV, [x], conv)
    });
    dilated.steps(Steps::Stale);
    let gated = cases.add_fusion("gated-conv", Sum, |b| {
        let inputs = [b.input(72, Form::Sliced)?, b.input(72, Form::Narrow)?];
        let x = b.graph.op(ops::GATED, inputs, Activation::Identity)?;
        let conv = b.conv(72, 3, true, false, 1);
        let inputs = [b.input(72, Form::Sliced)?, b.graph.op(ops::CAUSAL_CONV, [x], conv)?];
        b.graph.op(ops::GATED, inputs, Activation::Identity)
    });
    gated.steps(Steps::Stale);
}

fn ngrams(cases: &mut Cases) {
    for (longest, heads) in cases.pick(&[(3, 4)], &[(3, 16), (5, 8)]) {
        // Each id has a row of its own, which shows it.
        let case = cases.add(ops::NGRAM_IDS, format!("{heads}-heads-of-{longest}"), Exact, move |b| {
            let (ids, table) = (b.ngram_ids(longest, heads)?, b.matrix(TOKENS, 32, Q4_BY_32));
            b.graph.op(ops::EMBED, [ids], Embed { table, scale: 1.0 })
        });
        case.steps(Steps::Stale);
    }
}

fn delta_rules(cases: &mut Cases) {
    let quick = [(2, 4, 16, 32, Steps::Stale), (1, 3, 24, 24, Steps::Stale)];
    let full =
        [(2, 6, 128, 128, Steps::Stale), (1, 2, 128, 80, Steps::LongPrompt), (2, 2, 64, 128, Steps::Varied)];
    for (key_heads, heads, key_dim, value_dim, steps) in cases.pick(&quick, &full) {
        let detail = format!("{key_heads}x{key_dim}-on-{heads}x{value_dim}");
        let case = cases.add(ops::DELTA_RULE, detail, Sum, move |b| {
            let inputs = [
                b.input(key_heads * key_dim, Form::Sliced)?,
                b.input(key_heads * key_dim, Form::Sliced)?,
                b.input(heads * value_dim, Form::Sliced)?,
                b.input(heads, Form::Exact)?,
                b.input(heads, Form::Narrow)?,
            ];
            let (a_log, dt_bias) = (b.decay_rates(heads), b.vector(heads, 1.0));
            let state = b.graph.states.add_recurrent(heads * value_dim * key_dim);
            b.graph.op(ops::DELTA_RULE, inputs, DeltaRule { key_dim, value_dim, a_log, dt_bias, state })
        });
        case.steps(steps);
    }
}

fn scans(cases: &mut Cases) {
    let quick = [(2, 4, 32, 16, f32::MAX, Form::Sliced), (1, 3, 10, 24, 0.8, Form::Unaligned)];
    let full = [(2, 6, 64, 128, f32::MAX, Form::Sliced), (1, 2, 80, 128, 0.8, Form::Narrow)];
    for (groups, heads, head_dim, state_dim, max_step, form) in cases.pick(&quick, &full) {
        for (name, steps) in [("stale", Steps::Stale), ("varied", Steps::Varied)] {
            let detail = format!("{groups}x{state_dim}-on-{heads}x{head_dim}/{name}");
            // A chunked kernel rounds its partial results to the type of activations.
            let case = cases.add(ops::SELECTIVE_SCAN, detail, Compound, move |b| {
                let inputs = [
                    b.input(heads * head_dim, form)?,
                    b.input(groups * state_dim, form)?,
                    b.input(groups * state_dim, form)?,
                    b.input(heads, Form::Narrow)?,
                    b.input(heads * head_dim, form)?,
                ];
                let scan = SelectiveScan {
                    head_dim,
                    state_dim,
                    a_log: b.decay_rates(heads),
                    dt_bias: b.vector(heads, 1.0),
                    skip: b.vector(heads, 4.0),
                    min_step: if max_step < f32::MAX { max_step / 4.0 } else { 0.0 },
                    max_step,
                    state: b.graph.states.add_recurrent(heads * head_dim * state_dim),
                };
                b.graph.op(ops::SELECTIVE_SCAN, inputs, scan)
            });
            case.steps(steps);
        }
    }
}
