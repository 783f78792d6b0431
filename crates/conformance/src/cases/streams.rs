//! The connections between several residual streams.

use celer_core::ops::{self, StreamWeights};

use super::Cases;
use crate::builder::Form;
use crate::compare::Tolerance::Exact;

pub(super) fn add(cases: &mut Cases) {
    for (streams, width, form) in
        cases.pick(&[(4, 37, Form::Exact), (2, 64, Form::Narrow)], &[(8, 4096, Form::Exact)])
    {
        for (name, parts, len) in [("block", 3, streams * (2 + streams)), ("head", 1, streams)] {
            cases.add(ops::STREAM_WEIGHTS, format!("{streams}/{name}"), Exact, move |b| {
                let (logits, scales, bias) =
                    (b.input(len, Form::Exact)?, b.vector(parts, 1.5), b.vector(len, 1.0));
                let op = StreamWeights { streams, scales, bias, iterations: 3, eps: 0.01 };
                b.graph.op(ops::STREAM_WEIGHTS, [logits], op)
            });
        }
        cases.add(ops::MIX_STREAMS, format!("{streams}x{width}"), Exact, move |b| {
            let weights = b.input(streams * (1 + streams), Form::Exact)?;
            let inputs = [b.input(streams * width, form)?, b.input(width, Form::Sliced)?, weights];
            b.graph.op(ops::MIX_STREAMS, inputs, ())
        });
    }
}
