//! The values that flow between ops, and their shapes.

/// A matrix that a step computes or is given. Its width is fixed, and its row count depends on the step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub(crate) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub rows: Rows,
    pub width: usize,
    pub kind: Kind,
}

/// What a value has one row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    /// Each token of the step.
    Tokens,
    /// Each token that the step selects, usually because its logits are wanted.
    Outputs,
    /// Each sequence of the step.
    Sequences,
    /// Each [group](Self::groups) of this many neighbouring tokens, such as the patches that a vision tower merges.
    Groups(usize),
}

impl Rows {
    /// Each group of `tokens` neighbouring tokens.
    pub fn groups(tokens: usize) -> Self {
        if tokens == 1 { Self::Tokens } else { Self::Groups(tokens) }
    }

    /// The neighbouring tokens that each row stands for, if it stands for such.
    pub fn group(self) -> Option<usize> {
        match self {
            Self::Tokens => Some(1),
            Self::Groups(tokens) => Some(tokens),
            Self::Outputs | Self::Sequences => None,
        }
    }
}

/// What a value's elements are, and how much precision they need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The backend may round it to its activation type.
    Activation,
    /// Always f32: the residual stream, routing scores and logits.
    Exact,
    /// Whole numbers that an op computed, such as the ids of experts.
    Index,
    /// The step's [token ids](crate::Graph::token_ids).
    TokenId,
    /// The step's [positions](crate::Graph::positions).
    Position,
}

impl Kind {
    /// Whether the value is a column of the step's own table of rows. Kernels read it there, so it has no place
    /// in scratch memory, and an op lists it after its other inputs.
    pub fn is_in_step_table(self) -> bool {
        matches!(self, Self::TokenId | Self::Position)
    }
}

impl Shape {
    /// A shape with the same rows.
    pub fn with(self, width: usize, kind: Kind) -> Self {
        Self { width, kind, ..self }
    }
}
