//! What a model says about a weight before any file is opened.

use std::ops::Range;

/// A handle to one of a graph's weights. Every weight is a matrix; a vector has one column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Param {
    pub(crate) index: usize,
    pub rows: usize,
    pub cols: usize,
}

/// A weight's shape and its place in a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Declared {
    pub rows: usize,
    pub cols: usize,
    pub role: Role,
    pub origin: Origin,
}

/// What a weight is for. This decides whether it may be quantized, and what synthetic values suit it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// A projection or an embedding table.
    Matrix,
    /// A norm's gain.
    Gain,
    /// A bias, or any other small tensor that stays dense.
    Small,
}

/// Where a checkpoint keeps a weight.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// A stored tensor, whose elements are taken in order.
    Tensor { name: String, shape: Vec<usize> },
    /// The rows at `pick` within every `period` rows, for tensors that hold several projections.
    Rows { of: Box<Origin>, pick: Range<usize>, period: usize },
    /// One part's rows after another's, as for experts that are stored one by one.
    Concat(Vec<Origin>),
    /// Each run of `rows` rows is a matrix that is stored the other way round.
    Transposed { of: Box<Origin>, rows: usize },
    /// The first spelling that the checkpoint has. The first of all is the published one.
    FirstOf(Vec<Origin>),
}

/// A prefix of tensor names, such as `model.layers.3.mlp`.
#[derive(Clone, Debug, Default)]
pub struct Weights(String);

impl Weights {
    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        Self(if self.0.is_empty() { name.to_string() } else { format!("{}.{name}", self.0) })
    }

    /// The numbered children of this prefix, without end.
    pub fn each(&self) -> impl Iterator<Item = Self> + use<> {
        let parent = self.clone();
        (0usize..).map(move |index| parent.at(index))
    }

    /// The tensor with exactly this name.
    pub fn tensor(&self, shape: &[usize]) -> Origin {
        Origin::Tensor { name: self.0.clone(), shape: shape.to_vec() }
    }

    /// This module's `weight`, as a projection from `cols` values to `rows`.
    pub fn matrix(&self, rows: usize, cols: usize) -> Declared {
        Declared { rows, cols, role: Role::Matrix, origin: self.at("weight").tensor(&[rows, cols]) }
    }

    /// This module's `weight`, as a norm's gain.
    pub fn gain(&self, len: usize) -> Declared {
        Declared { role: Role::Gain, ..self.at("weight").vector(len) }
    }

    /// The vector with exactly this name.
    pub fn vector(&self, len: usize) -> Declared {
        Declared { rows: len, cols: 1, role: Role::Small, origin: self.tensor(&[len]) }
    }
}
