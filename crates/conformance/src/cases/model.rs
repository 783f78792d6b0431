//! A small decoder, in which the fusion rules fire and each kernel reads what the one before it wrote.

use anyhow::Result;
use celer_core::ops::{self, Activation, Attention, Linear};
use celer_core::{Format, Kind, Paged, Value, Values};

use super::attention::rope;
use super::linear::{BF16, Q4};
use super::{Cases, Subject};
use crate::compare::Tolerance::Chain;
use crate::graph::{Builder, Form};
use crate::random::label;

pub(super) fn add(cases: &mut Cases) {
    for (format, hidden, dim) in
        cases.pick(&[(Q4, 128, 32), (BF16, 64, 32)], &[(Q4, 576, 64), (BF16, 512, 128)])
    {
        let build = Box::new(move |b: &mut Builder| decoder(b, format, hidden, dim));
        cases.push(format!("model/{}/{hidden}", label(format)), Subject::Model, Chain, build);
    }
}

/// Two layers, the second with a window and so a pool of its own.
fn decoder(b: &mut Builder, format: Format, hidden: usize, dim: usize) -> Result<Value> {
    let project = |b: &mut Builder, x: Value, rows: usize| {
        let linear = b.linear(rows, b.graph.shape(x).width, format, false);
        b.graph.op(ops::LINEAR, [x], linear)
    };
    let norm = |b: &mut Builder, x: Value| {
        let norm = b.norm(hidden, 0.0);
        b.graph.op(ops::RMS_NORM, [x], norm)
    };
    let mut x = b.input(hidden, Form::Exact)?;
    for window in [None, Some(40)] {
        let cache =
            b.graph.states.add_paged(Paged { heads: 2, key_dim: dim, values: Values::Own(dim), window });
        let h = norm(b, x)?;
        let [q, k, v] = [project(b, h, 4 * dim)?, project(b, h, 2 * dim)?, project(b, h, 2 * dim)?];
        let q = b.graph.op(ops::ROPE, [q], rope(dim, 0, dim / 2, false))?;
        let k = b.graph.op(ops::ROPE, [k], rope(dim, 0, dim / 2, false))?;
        let [] = b.graph.op_n(ops::KV_APPEND, [k, v], cache)?;
        let attention = Attention { cache, scale: (dim as f32).sqrt().recip(), cap: None, sinks: None };
        let h = b.graph.op(ops::ATTENTION, [q], attention)?;
        let h = project(b, h, hidden)?;
        x = b.graph.op(ops::ADD, [x, h], 0.5)?;

        let h = norm(b, x)?;
        let parts = [project(b, h, 2 * hidden)?, project(b, h, 2 * hidden)?];
        let h = b.graph.op(ops::GATED, parts, Activation::Silu)?;
        let h = project(b, h, hidden)?;
        x = b.graph.op(ops::ADD, [x, h], 1.0)?;
    }
    let x = b.graph.op(ops::SELECT_ROWS, [x], ())?;
    let (x, head) = (norm(b, x)?, b.linear(203, hidden, format, false));
    b.graph.op(ops::LINEAR, [x], Linear { kind: Kind::Exact, ..head })
}
