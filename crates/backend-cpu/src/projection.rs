//! The five ops that multiply by a weight, described as one: a list of inputs, each for one matrix of a stack.

use std::sync::Arc;

use anyhow::{Result, bail};
use celer_core::ops::{self, Activation, FusedLinear};
use celer_core::{Call, Graph, Node};

use crate::matrix::Matrix;
use crate::reference::elementwise::Norm;
use crate::{Input, Loader};

/// Which matrices a row meets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stack {
    /// All of this many, each with its own part of the row.
    Heads(usize),
    /// Those of this many that the second input names.
    Experts(usize),
}

/// Any of the projecting ops, as the most general of them.
pub(crate) fn describe(node: &Node, graph: &Graph) -> Result<(FusedLinear, Stack)> {
    Ok(if let Some(&linear) = node.attrs(ops::LINEAR).or(node.attrs(ops::HEAD_LINEAR)) {
        (linear.into(), Stack::Heads(graph.shape(node.inputs[0]).width / linear.weight.cols))
    } else if let Some(&fused) = node.attrs(ops::FUSED_LINEAR) {
        (fused, Stack::Heads(1))
    } else if let Some(op) = node.attrs(ops::EXPERT_LINEAR) {
        (op.linear.into(), Stack::Experts(op.experts))
    } else if let Some(op) = node.attrs(ops::GATED_EXPERT_LINEAR) {
        (FusedLinear { gate: Some(op.gate), ..op.experts.linear.into() }, Stack::Experts(op.experts.experts))
    } else {
        bail!("two different ops are named `{}`", node.op)
    })
}

/// One input times one matrix.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Product {
    pub(crate) matrix: usize,
    pub(crate) row: usize,
    /// Its place among the results of its row.
    pub(crate) slot: usize,
}

/// A projecting op with its weights loaded.
pub(crate) struct Projection {
    pub(crate) norm: Option<Norm>,
    pub(crate) matrix: Arc<Matrix>,
    bias: Option<Vec<f32>>,
    pub(crate) gate: Option<Activation>,
    pub(crate) residual: Option<f32>,
    stack: Stack,
}

impl Projection {
    pub(crate) fn load(loader: &mut Loader, call: &Call) -> Result<Self> {
        let (FusedLinear { norm, linear, gate, residual }, stack) = describe(&call.node, loader.graph)?;
        let (Stack::Heads(count) | Stack::Experts(count)) = stack;
        Ok(Self {
            norm: norm.map(|norm| Norm::load(loader, &norm)).transpose()?,
            matrix: loader.matrix(linear.weight, count)?,
            bias: loader.optional(linear.bias)?,
            gate,
            residual,
            stack,
        })
    }

    /// The width of one product's result.
    pub(crate) fn width(&self) -> usize {
        if self.gate.is_some() { self.matrix.rows / 2 } else { self.matrix.rows }
    }

    pub(crate) fn bias(&self, matrix: usize) -> Option<&[f32]> {
        self.bias.as_ref().map(|bias| &bias[matrix * self.matrix.rows..][..self.matrix.rows])
    }

    /// Lists a step's products, with those of one matrix together.
    pub(crate) fn list_products(&self, inputs: &[Input], products: &mut Vec<Product>) {
        products.clear();
        let rows = 0..inputs[0].rows();
        match self.stack {
            Stack::Heads(heads) => {
                for head in 0..heads {
                    products.extend(rows.clone().map(|row| Product { matrix: head, row, slot: head }));
                }
            }
            Stack::Experts(_) => {
                for row in rows {
                    let chosen = inputs[1].indices(row).iter().enumerate();
                    products.extend(chosen.map(|(slot, &id)| Product { matrix: id as usize, row, slot }));
                }
                products.sort_unstable();
            }
        }
    }

    /// A product's input, before any norm.
    #[inline]
    pub(crate) fn input<'a>(&self, inputs: &[Input<'a>], product: &Product) -> &'a [f32] {
        let (row, cols) = (inputs[0].row(product.row), self.matrix.layout.cols);
        if row.len() == cols { row } else { &row[product.slot * cols..][..cols] }
    }
}
