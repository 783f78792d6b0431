//! Ops that move values without changing them.

use std::ops::Range;

use anyhow::ensure;

use super::{count_of, inputs};
use crate::{Kind, Op, Rows, Shape};

/// `[x]`: the columns in a range. The planner makes this a view, so it needs no kernel.
pub const SLICE: Op<Range<usize>> = Op {
    name: "slice",
    shapes: |cols, shapes| {
        let [x] = inputs(shapes)?;
        ensure!(cols.end <= x.width, "columns {cols:?} are outside a width of {}", x.width);
        Ok(vec![x.with(cols.len(), x.kind)])
    },
};

/// `[a, b]`: cuts both into this many heads, and joins each head of `a` with the same head of `b`.
pub const CONCAT: Op<usize> = Op {
    name: "concat",
    shapes: |&heads, shapes| {
        let [a, b] = inputs(shapes)?;
        count_of("the head count", heads, a.width)?;
        count_of("the head count", heads, b.width)?;
        Ok(vec![a.with(a.width + b.width, Kind::Activation)])
    },
};

/// `[x]`: the rows that the batch selects, which are usually those whose logits it wants.
pub const SELECT_ROWS: Op<()> = Op {
    name: "select_rows",
    shapes: |(), shapes| {
        let [x] = inputs(shapes)?;
        ensure!(x.rows == Rows::Tokens, "the rows are already selected");
        Ok(vec![Shape { rows: Rows::Outputs, width: x.width, kind: Kind::Exact }])
    },
};
