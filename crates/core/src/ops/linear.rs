//! Ops that read a weight matrix.

use anyhow::Result;

use super::{count_of, expect_width, inputs};
use crate::{Kind, Op, Param, Rows, Shape};

/// `[]`: each token's row of the table, times `scale`.
pub const EMBED: Op<Embed> = Op {
    name: "embed",
    shapes: |embed, shapes| {
        let [] = inputs(shapes)?;
        Ok(vec![Shape { rows: Rows::Tokens, width: embed.table.cols, kind: Kind::Exact }])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Embed {
    pub table: Param,
    pub scale: f32,
}

/// `[x]`: `x · weightᵀ + bias`.
pub const LINEAR: Op<Linear> = Op {
    name: "linear",
    shapes: |linear, shapes| {
        let [x] = inputs(shapes)?;
        expect_width("the input", x.width, linear.weight.cols)?;
        Ok(vec![x.with(linear.rows_of_each(1)?, linear.kind)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Linear {
    pub weight: Param,
    /// A vector with an element for each row of the weight.
    pub bias: Option<Param>,
    /// The result's precision.
    pub kind: Kind,
}

impl Linear {
    pub fn new(weight: Param) -> Self {
        Self { weight, bias: None, kind: Kind::Activation }
    }

    /// The rows of one matrix, when the weight is a stack of `count`.
    pub fn rows_of_each(&self, count: usize) -> Result<usize> {
        self.bias.map_or(Ok(()), |bias| expect_width("the bias", bias.rows, self.weight.rows))?;
        count_of("the number of stacked matrices", count, self.weight.rows)
    }
}

/// `[x]`: the weight is a stack with a matrix for each head of `x`, and each head goes through its own.
pub const HEAD_LINEAR: Op<Linear> = Op {
    name: "head_linear",
    shapes: |linear, shapes| {
        let [x] = inputs(shapes)?;
        linear.rows_of_each(count_of("the head's width", linear.weight.cols, x.width)?)?;
        Ok(vec![x.with(linear.weight.rows, linear.kind)])
    },
};
