//! The one op that multiplies by a weight matrix.
//!
//! A model asks for a plain [`Matmul`], perhaps over a [`Stack`] of matrices. Fusion rules then move the ops
//! around it into its [`Prologue`] and [`Epilogue`], and a backend reads those or declines them.

use std::fmt;

use anyhow::{Context, Result, ensure};

use super::{Activation, AdapterFactors, RmsNorm, count_of, expect_alike, expect_width};
use crate::{Kind, Op, Param, Shape};

/// `[x, ..]`: `x · weightᵀ + bias`, between a prologue and an epilogue.
///
/// [`MatmulInputs`] lists the further inputs. It gives `[y]`, or `[y, gained, squares]` if the epilogue has a
/// [next norm](Epilogue::next_norm).
pub const MATMUL: Op<Matmul> = Op { name: "matmul", shapes: Matmul::shapes };

/// A gated weight alternates this many rows of the gate projection with as many of the up projection.
pub const GATE_RUN: usize = 8;

/// The first half of a split norm gives a sum of squares for each run of this many columns.
pub const SQUARES_RUN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matmul {
    pub weight: Param,
    /// A vector with an element for each row of the weight.
    pub bias: Option<Param>,
    /// The result's precision.
    pub kind: Kind,
    pub stack: Stack,
    pub prologue: Option<Prologue>,
    pub epilogue: Epilogue,
}

/// How many matrices the weight holds, one below the other, and which of them an input is multiplied by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stack {
    One,
    /// The input has this many heads, and each goes through a matrix of its own.
    PerHead(usize),
    /// There are this many experts, and a row goes through those that a router chose for it. The results stand
    /// side by side. A row holds either one input for all its experts or one for each.
    PerExpert(usize),
    /// The same, but the matrices are factors of [adapters](super::ADAPT), and a row's adapter decides its ids.
    PerAdapter(usize),
}

/// What is done to the input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Prologue {
    /// Normalises the whole row.
    RmsNorm(RmsNorm),
    /// The second half of a split norm. The input already has the norm's gain, so only the division by its root
    /// mean square is left. That is one factor for the row, which a kernel may apply to its sums.
    Rescale { eps: f32 },
}

/// What is done to the result after the bias, in the order of these fields.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Epilogue {
    /// Adds what the row's adapter makes of the input, as the prologue leaves that.
    pub adapters: Option<AdapterFactors>,
    /// Gates each result by itself, as a squared ReLU does.
    pub self_gate: Option<Activation>,
    /// Combines the two projections that the weight [interleaves](GATE_RUN), which halves the width.
    pub gate: Option<Activation>,
    /// Multiplies the result, which is then added to the residual input.
    pub residual: Option<f32>,
    /// The first half of a split norm. Beside the result, it gives the result times this norm's gain, and the
    /// result's [sums of squares](SQUARES_RUN). The next matmuls [finish the norm](Prologue::Rescale).
    pub next_norm: Option<RmsNorm>,
}

/// A matmul's inputs by name. A node lists those that it has in this order.
#[derive(Clone, Copy, Debug)]
pub struct MatmulInputs<T> {
    pub x: T,
    /// Each row's matrices, for a stack that [has ids](Stack::chosen_among).
    pub expert_ids: Option<T>,
    /// For [`Epilogue::residual`].
    pub residual: Option<T>,
    /// For [`Prologue::Rescale`].
    pub squares: Option<T>,
    /// For [`Epilogue::adapters`]. It is an input of the graph, so a kernel may read it at any time.
    pub adapter_ids: Option<T>,
}

impl<T> MatmulInputs<T> {
    /// The inputs as a node lists them.
    pub fn into_list(self) -> Vec<T> {
        [Some(self.x), self.expert_ids, self.residual, self.squares, self.adapter_ids]
            .into_iter()
            .flatten()
            .collect()
    }
}

impl Stack {
    pub fn matrices(self) -> usize {
        match self {
            Self::One => 1,
            Self::PerHead(count) | Self::PerExpert(count) | Self::PerAdapter(count) => count,
        }
    }

    /// The number of matrices, if each row has the ids of those that it goes through.
    pub fn chosen_among(self) -> Option<usize> {
        match self {
            Self::One | Self::PerHead(_) => None,
            Self::PerExpert(count) | Self::PerAdapter(count) => Some(count),
        }
    }
}

impl Matmul {
    /// One matrix, with no bias and nothing fused.
    pub fn new(weight: Param) -> Self {
        Self {
            weight,
            bias: None,
            kind: Kind::Activation,
            stack: Stack::One,
            prologue: None,
            epilogue: Epilogue::default(),
        }
    }

    /// Whether it has neither a prologue nor an epilogue.
    pub fn is_plain(&self) -> bool {
        self.prologue.is_none() && self.epilogue == Epilogue::default()
    }

    /// Whether it does either half of a split norm.
    pub fn has_split_norm(&self) -> bool {
        self.rescale_eps().is_some() || self.epilogue.next_norm.is_some()
    }

    /// The norm of a [`Prologue::RmsNorm`].
    pub fn input_norm(&self) -> Option<RmsNorm> {
        match self.prologue {
            Some(Prologue::RmsNorm(norm)) => Some(norm),
            _ => None,
        }
    }

    /// The epsilon of a [`Prologue::Rescale`].
    pub fn rescale_eps(&self) -> Option<f32> {
        match self.prologue {
            Some(Prologue::Rescale { eps }) => Some(eps),
            _ => None,
        }
    }

    /// The rows of one matrix of the stack.
    pub fn matrix_rows(&self) -> usize {
        self.weight.rows / self.stack.matrices()
    }

    /// Names a node's inputs, which may be its values, their shapes or their views.
    pub fn inputs<T: Copy>(&self, list: &[T]) -> Result<MatmulInputs<T>> {
        let mut rest = list.iter().copied();
        let x = rest.next().context("the input is missing")?;
        let mut next_if = |wanted: bool, what: &str| match wanted {
            true => rest.next().map(Some).with_context(|| format!("the input with {what} is missing")),
            false => Ok(None),
        };
        let expert_ids = next_if(self.stack.chosen_among().is_some(), "the experts' ids")?;
        let residual = next_if(self.epilogue.residual.is_some(), "the residual")?;
        let squares = next_if(self.rescale_eps().is_some(), "the sums of squares")?;
        let adapter_ids = next_if(self.epilogue.adapters.is_some(), "the adapters' ids")?;
        ensure!(rest.next().is_none(), "it does not take {} inputs", list.len());
        Ok(MatmulInputs { x, expert_ids, residual, squares, adapter_ids })
    }

    fn shapes(&self, shapes: &[Shape]) -> Result<Vec<Shape>> {
        expect_alike(shapes)?;
        let inputs = self.inputs(shapes)?;
        if let Some(norm) = self.input_norm() {
            expect_width("the gain", norm.gain.rows, inputs.x.width)?;
        }
        if let Some(bias) = self.bias {
            expect_width("the bias", bias.rows, self.weight.rows)?;
        }
        ensure!(self.epilogue.self_gate.and(self.epilogue.gate).is_none(), "it can't have two gates");
        if let Some(factors) = self.epilogue.adapters {
            ensure!(self.stack == Stack::One, "only a single matrix can have adapters in its epilogue");
            factors.check(self.weight)?;
        }
        let mut width = count_of("the number of stacked matrices", self.stack.matrices(), self.weight.rows)?;
        if self.epilogue.gate.is_some() {
            count_of("a pair of interleaved runs", 2 * GATE_RUN, width)?;
            width /= 2;
        }
        let mut y = inputs.x.with(width * self.results_in_row(&inputs)?, self.kind);
        if let Some(residual) = inputs.residual {
            expect_width("the residual", residual.width, y.width)?;
            y.kind = Kind::Exact;
        }
        let Some(norm) = self.epilogue.next_norm else { return Ok(vec![y]) };
        expect_width("the next norm's gain", norm.gain.rows, y.width)?;
        let runs = count_of("a run of squares", SQUARES_RUN, y.width)?;
        Ok(vec![y, y.with(y.width, Kind::Activation), y.with(runs, Kind::Exact)])
    }

    /// How many matrices each row goes through, provided that the input's width suits them.
    fn results_in_row(&self, inputs: &MatmulInputs<Shape>) -> Result<usize> {
        let (width, cols) = (inputs.x.width, self.weight.cols);
        let Some(ids) = inputs.expert_ids else {
            expect_width("the input", width, self.stack.matrices() * cols)?;
            return Ok(self.stack.matrices());
        };
        ensure!(ids.kind == Kind::Index, "the second input must come from a router");
        if width != cols {
            expect_width("the input", width, ids.width * cols)?;
        }
        Ok(ids.width)
    }
}

/// Its stages in order, such as `norm+matmul+gate`.
impl fmt::Display for Matmul {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.prologue {
            None => "",
            Some(Prologue::RmsNorm(_)) => "norm+",
            Some(Prologue::Rescale { .. }) => "rescale+",
        })?;
        f.write_str(match self.stack {
            Stack::One => "matmul",
            Stack::PerHead(_) => "head_matmul",
            Stack::PerExpert(_) => "expert_matmul",
            Stack::PerAdapter(_) => "adapter_matmul",
        })?;
        if self.epilogue.adapters.is_some() {
            f.write_str("+adapters")?;
        }
        if self.epilogue.self_gate.is_some() {
            f.write_str("+activation")?;
        }
        if self.epilogue.gate.is_some() {
            f.write_str("+gate")?;
        }
        if self.epilogue.residual.is_some() {
            f.write_str("+add")?;
        }
        if self.epilogue.next_norm.is_some() {
            f.write_str("+gain")?;
        }
        Ok(())
    }
}
