//! Ops that carry a state from token to token.

use celer_core::DType;
use celer_core::ops::{self, CausalConv, DeltaRule};

use super::Cases;
use crate::builder::Form;
use crate::compare::Tolerance::{Rounded, Sum};
use crate::script::Steps;

pub(super) fn add(cases: &mut Cases) {
    for (width, taps, form) in
        cases.pick(&[(96, 4, Form::Sliced), (37, 2, Form::Narrow)], &[(8192, 4, Form::Narrow)])
    {
        let case = cases.add(ops::CAUSAL_CONV, format!("{width}x{taps}"), Rounded, move |b| {
            let (x, values) = (b.input(width, form)?, b.random.values(width * taps, 0.5));
            let state = b.graph.states.add_recurrent(width * (taps - 1));
            let taps = b.dense(DType::Bf16, taps, &values);
            b.graph.op(ops::CAUSAL_CONV, [x], CausalConv { taps, state })
        });
        case.steps(Steps::Stale);
    }
    for (key_heads, heads, key_dim, value_dim) in
        cases.pick(&[(2, 4, 16, 32), (1, 3, 24, 24)], &[(2, 6, 128, 128)])
    {
        let detail = format!("{key_heads}x{key_dim}-on-{heads}x{value_dim}");
        let case = cases.add(ops::DELTA_RULE, detail, Sum, move |b| {
            let inputs = [
                b.input(key_heads * key_dim, Form::Sliced)?,
                b.input(key_heads * key_dim, Form::Sliced)?,
                b.input(heads * value_dim, Form::Sliced)?,
                b.input(heads, Form::Exact)?,
                b.input(heads, Form::Narrow)?,
            ];
            // The first head forgets slowly, so that old tokens still count.
            let a_log: Vec<_> = (0..heads).map(|head| head as f32 - 4.0).collect();
            let (a_log, dt_bias) = (b.dense(DType::F32, 1, &a_log), b.vector(heads, 1.0));
            let state = b.graph.states.add_recurrent(heads * value_dim * key_dim);
            b.graph.op(ops::DELTA_RULE, inputs, DeltaRule { key_dim, value_dim, a_log, dt_bias, state })
        });
        case.steps(Steps::Stale);
    }
}
