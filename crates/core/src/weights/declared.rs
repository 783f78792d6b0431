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
    /// A projection that chooses experts. It is tiny and its errors are costly, so it keeps more precision.
    Router,
    /// A matrix of a vision tower. It is never quantized, since a tower is small, and reads many rows at once.
    Tower,
    /// A norm's gain.
    Gain,
    /// A bias, or any other small tensor that stays dense.
    Small,
    /// A small tensor that training sets without gradients, so that it is not counted as a parameter.
    Buffer,
    /// A buffer of whole numbers below `count`, which must never be rounded.
    Ids { count: usize },
}

/// Where a checkpoint keeps a weight.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// A stored tensor, whose elements are taken in order.
    Tensor { name: String, shape: Vec<usize> },
    /// For each of `picks` in turn, the rows there within every `period` rows. It is for tensors that hold several
    /// projections.
    Rows { of: Box<Origin>, picks: Vec<Range<usize>>, period: usize },
    /// The rows of `count` tensors, whose names have 0, 1, 2... in place of the `#` in this one's.
    Numbered { of: Box<Origin>, count: usize },
    /// Each run of `rows` rows is a matrix that is stored the other way round.
    Transposed { of: Box<Origin>, rows: usize },
    /// A convolution's filters, each of which is stored as one plane for each of its `channels`. In the weight, the
    /// channels of each pixel are neighbours.
    Planar { of: Box<Origin>, channels: usize },
    /// Values that are stored as their distance from one.
    PlusOne(Box<Origin>),
    /// The stored values, divided by the square root of `len`.
    OverRoot { of: Box<Origin>, len: usize },
    /// A spelling that holds only in checkpoints that also have the tensor `name`, with exactly this shape.
    Beside { of: Box<Origin>, name: String, shape: Vec<usize> },
    /// The first spelling that the checkpoint has. The first of all is MLX's, which `quantize` writes.
    FirstOf(Vec<Origin>),
}

impl Origin {
    pub fn rows(self, pick: Range<usize>, period: usize) -> Self {
        self.rows_in_turn(vec![pick], period)
    }

    pub fn rows_in_turn(self, picks: Vec<Range<usize>>, period: usize) -> Self {
        Self::Rows { of: self.into(), picks, period }
    }

    pub fn numbered(self, count: usize) -> Self {
        Self::Numbered { of: self.into(), count }
    }

    pub fn transposed(self, rows: usize) -> Self {
        Self::Transposed { of: self.into(), rows }
    }

    pub fn planar(self, channels: usize) -> Self {
        Self::Planar { of: self.into(), channels }
    }

    pub fn plus_one(self) -> Self {
        Self::PlusOne(self.into())
    }

    pub fn over_root(self, len: usize) -> Self {
        Self::OverRoot { of: self.into(), len }
    }

    pub fn beside(self, witness: &Weights, shape: &[usize]) -> Self {
        Self::Beside { of: self.into(), name: witness.0.clone(), shape: shape.to_vec() }
    }

    /// This spelling, or else another.
    pub fn or(self, other: Self) -> Self {
        match self {
            Self::FirstOf(mut spellings) => {
                spellings.push(other);
                Self::FirstOf(spellings)
            }
            first => Self::FirstOf(vec![first, other]),
        }
    }

    /// The name of the tensor behind the first spelling.
    pub fn name(&self) -> &str {
        self.names().first().unwrap_or(&"")
    }

    /// The names of the tensors behind all the spellings.
    pub fn names(&self) -> Vec<&str> {
        match self {
            Self::Tensor { name, .. } => vec![name],
            Self::Rows { of, .. }
            | Self::Numbered { of, .. }
            | Self::Transposed { of, .. }
            | Self::Planar { of, .. }
            | Self::PlusOne(of)
            | Self::OverRoot { of, .. }
            | Self::Beside { of, .. } => of.names(),
            Self::FirstOf(spellings) => spellings.iter().flat_map(Self::names).collect(),
        }
    }
}

impl Declared {
    /// A projection from `cols` values to `rows`, or a stack of them.
    pub fn matrix(rows: usize, cols: usize, origin: Origin) -> Self {
        Self { rows, cols, role: Role::Matrix, origin }
    }

    pub fn vector(len: usize, origin: Origin) -> Self {
        Self { rows: len, cols: 1, role: Role::Small, origin }
    }

    pub fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// The rows at `pick` within every `period` rows.
    pub fn part(&self, pick: Range<usize>, period: usize) -> Self {
        let rows = self.rows / period * pick.len();
        Self { rows, origin: self.origin.clone().rows(pick, period), ..*self }
    }
}

/// A prefix of tensor names, such as `model.layers.3.mlp`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Weights(String);

impl Weights {
    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        Self(if self.0.is_empty() { name.to_string() } else { format!("{}.{name}", self.0) })
    }

    /// Whether the tensor or module `name` is this prefix, or lies under it.
    pub fn contains(&self, name: &str) -> bool {
        name.strip_prefix(&self.0).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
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

    /// This module's `weight`.
    pub fn weight(&self, shape: &[usize]) -> Origin {
        self.at("weight").tensor(shape)
    }

    /// This module's `weight`, as a projection from `cols` values to `rows`.
    pub fn matrix(&self, rows: usize, cols: usize) -> Declared {
        Declared::matrix(rows, cols, self.weight(&[rows, cols]))
    }

    /// This module's `weight`, as a norm's gain.
    pub fn gain(&self, len: usize) -> Declared {
        self.at("weight").vector(len).with_role(Role::Gain)
    }

    /// The vector with exactly this name.
    pub fn vector(&self, len: usize) -> Declared {
        Declared::vector(len, self.tensor(&[len]))
    }
}
