//! Ops that move values without changing them.

use std::ops::Range;

use anyhow::{bail, ensure};

use super::{count_of, expect_alike, expect_width, inputs};
use crate::{Kind, Op, Param, Rows, Shape};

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

/// `[x]` or `[x, expert_ids]`: reorders an input for a matrix whose columns were reordered. Each row of the weight
/// lists, for one matrix of a stack, the element of the input that each column takes.
///
/// Without ids there is one such row, which serves every run of `x` that has its length. With them, the result has a
/// run for each chosen expert, and `x` holds either one input for all of them or one for each.
pub const PERMUTE: Op<Param> = Op {
    name: "permute",
    shapes: |orders, shapes| {
        expect_alike(shapes)?;
        let runs = match *shapes {
            [x] if orders.rows == 1 => count_of("the order's length", orders.cols, x.width)?,
            [x, ids @ Shape { kind: Kind::Index, .. }] => {
                if x.width != orders.cols {
                    expect_width("the input", x.width, ids.width * orders.cols)?;
                }
                ids.width
            }
            _ => bail!("it takes one input, and the experts' ids if it has several orders"),
        };
        Ok(vec![shapes[0].with(runs * orders.cols, Kind::Activation)])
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
