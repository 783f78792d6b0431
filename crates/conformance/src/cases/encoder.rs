//! Bidirectional attention, pooling, and the inputs that are derived from a batch.

use celer_core::ops::{self, Activation};
use celer_core::{DType, Derived, Format, Pooling};

use super::Cases;
use crate::builder::Form::{self, Narrow, Sliced, Unaligned};
use crate::compare::Tolerance::{Exact, Sum};
use crate::script::Steps;

/// More than any text of the scripts has tokens.
const POSITIONS: usize = 320;

#[derive(Clone, Copy)]
struct Heads {
    queries: usize,
    keys: usize,
    dim: usize,
}

pub(super) fn add(cases: &mut Cases) {
    attention(cases);
    let poolings = [Pooling::Mean, Pooling::Max, Pooling::First, Pooling::WeightedMean];
    let shapes = [(37, Unaligned), (96, Narrow), (64, Form::Exact), (384, Sliced)];
    for (pooling, (width, form)) in poolings.into_iter().zip(shapes) {
        let case = cases.add(ops::POOL, format!("{width}/{pooling:?}").to_lowercase(), Exact, move |b| {
            let x = b.input(width, form)?;
            b.graph.pool(x, pooling)
        });
        case.steps(Steps::Texts);
    }
    let positions = Derived::PositionIds { count: POSITIONS, padding: Some(3) };
    for (name, derived) in [("token-types", Derived::TokenTypes { count: 2 }), ("positions", positions)] {
        let case = cases.add(ops::EMBED, name, Exact, move |b| {
            let (ids, table) = (b.graph.derived(derived), b.matrix(POSITIONS, 48, Format::Dense(DType::F32)));
            let inputs =
                [b.input(48, Form::Exact)?, b.graph.op(ops::EMBED, [ids], ops::Embed { table, scale: 7.0 })?];
            b.graph.op(ops::ADD, inputs, 1.0)
        });
        case.steps(Steps::Texts);
    }
    cases.add_fusion("matmul+gelu", Sum, |b| {
        let (x, matmul) = (b.input(128, Narrow)?, b.matmul(80, 128, Format::Dense(DType::Bf16), true));
        let h = b.graph.op(ops::MATMUL, [x], matmul)?;
        b.graph.op(ops::GATED, [h, h], Activation::NormalCdf)
    });
}

fn attention(cases: &mut Cases) {
    let heads = |queries, keys, dim| Heads { queries, keys, dim };
    let variants = cases.pick(
        &[
            (heads(2, 2, 32), Sliced, None, None),
            (heads(3, 1, 24), Unaligned, Some(6), None),
            (heads(2, 2, 64), Narrow, None, Some(20)),
            (heads(2, 1, 16), Narrow, Some(70), None),
        ],
        &[
            (heads(2, 1, 256), Sliced, Some(256), None),
            (heads(2, 2, 128), Narrow, Some(0), Some(3)),
            (heads(2, 2, 80), Narrow, None, None),
            (heads(3, 3, 72), Sliced, None, None),
            (heads(1, 1, 26), Form::Exact, Some(64), Some(128)),
        ],
    );
    for (Heads { queries, keys, dim }, form, radius, bias_reach) in variants {
        let window = radius.map_or("full".into(), |radius| format!("radius-{radius}"));
        let detail =
            format!("{queries}-on-{keys}x{dim}/{window}{}", if bias_reach.is_some() { "/bias" } else { "" });
        let case = cases.add(ops::BIDIRECTIONAL_ATTENTION, detail, Sum, move |b| {
            let inputs =
                [b.input(queries * dim, form)?, b.input(keys * dim, form)?, b.input(keys * dim, form)?];
            let attention = b.bidirectional(queries, dim, radius, bias_reach);
            b.graph.op(ops::BIDIRECTIONAL_ATTENTION, inputs, attention)
        });
        case.steps(Steps::Texts);
    }
}
