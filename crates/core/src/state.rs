//! What a model remembers between steps. The model declares it, the engine hands it out, a backend holds it.

use std::collections::BTreeSet;
use std::fmt;

use crate::DType;

/// Tokens in one block of paged state.
pub const BLOCK_TOKENS: usize = 32;

/// A key and a value for each token and head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Paged {
    pub heads: usize,
    pub key_dim: usize,
    pub values: Values,
    /// A query sees this many of the latest tokens, its own included.
    pub window: Option<usize>,
}

/// Where a paged state's values are, and how wide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Values {
    Own(usize),
    /// The first elements of the key serve as the value too, as in latent attention.
    KeyPrefix(usize),
}

impl Paged {
    pub fn value_dim(&self) -> usize {
        let (Values::Own(dim) | Values::KeyPrefix(dim)) = self.values;
        dim
    }

    /// The first elements of a key that are its value too.
    pub fn shared_dim(&self) -> usize {
        if let Values::KeyPrefix(dim) = self.values { dim } else { 0 }
    }

    /// Elements stored for one token and head.
    pub fn head_width(&self) -> usize {
        match self.values {
            Values::Own(dim) => self.key_dim + dim,
            Values::KeyPrefix(_) => self.key_dim,
        }
    }
}

/// How a paged state's elements are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    Float(DType),
    /// Integers up to ±127, with two f32 scales for each token and head. The second multiplies the elements that
    /// serve as values, and the first all the others.
    Int8,
}

impl Storage {
    /// Bytes for one token and head.
    pub fn head_bytes(self, layout: Paged) -> usize {
        match self {
            Self::Float(dtype) => layout.head_width() * dtype.bytes(),
            Self::Int8 => layout.head_width() + size_of::<[f32; 2]>(),
        }
    }
}

/// The type of an element.
impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(dtype) => dtype.fmt(f),
            Self::Int8 => f.write_str("i8"),
        }
    }
}

/// A handle to a paged state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PagedId {
    /// Its place in [`States::paged`].
    pub index: usize,
    /// The pool whose block table addresses it.
    pub pool: usize,
    pub layout: Paged,
}

/// A handle to a fixed number of f32 values for each sequence, which are zero before position 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RecurrentId {
    /// Its place in [`States::recurrent`].
    pub index: usize,
    pub len: usize,
}

/// Paged states with the same window share block numbers, so that their blocks come and go together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvPool {
    pub window: Option<usize>,
}

/// All the state of one model.
#[derive(Clone, Debug, Default)]
pub struct States {
    pub pools: Vec<KvPool>,
    pub paged: Vec<PagedId>,
    /// The places of the paged states that are [int8](Storage::Int8). Models leave this alone.
    pub int8: BTreeSet<usize>,
    pub recurrent: Vec<RecurrentId>,
    /// A sequence longer than this runs as [`Span::long`](crate::Span::long) at every position. State
    /// from one side of the limit is of no use on the other.
    pub short_limit: Option<usize>,
}

impl States {
    pub fn add_paged(&mut self, layout: Paged) -> PagedId {
        let pool = self.pools.iter().position(|pool| pool.window == layout.window).unwrap_or_else(|| {
            self.pools.push(KvPool { window: layout.window });
            self.pools.len() - 1
        });
        let id = PagedId { index: self.paged.len(), pool, layout };
        self.paged.push(id);
        id
    }

    pub fn add_recurrent(&mut self, len: usize) -> RecurrentId {
        let id = RecurrentId { index: self.recurrent.len(), len };
        self.recurrent.push(id);
        id
    }

    /// How a state is held on a device whose [usual type](crate::Abilities::cache) is `float`.
    pub fn storage(&self, id: PagedId, float: DType) -> Storage {
        if self.int8.contains(&id.index) { Storage::Int8 } else { Storage::Float(float) }
    }

    /// Bytes of one paged state for one token.
    pub fn token_bytes(&self, id: PagedId, float: DType) -> usize {
        id.layout.heads * self.storage(id, float).head_bytes(id.layout)
    }

    /// Bytes of all paged states for one token.
    pub fn bytes_per_token(&self, float: DType) -> usize {
        self.paged.iter().map(|&id| self.token_bytes(id, float)).sum()
    }

    /// Bytes of recurrent state for one sequence.
    pub fn bytes_per_slot(&self) -> usize {
        self.recurrent.iter().map(|state| state.len * size_of::<f32>()).sum()
    }
}
