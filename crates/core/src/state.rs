//! What a model remembers between steps. The graph declares it, the engine hands it out, a backend holds it.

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

    /// Elements stored for one token and head.
    pub fn head_width(&self) -> usize {
        match self.values {
            Values::Own(dim) => self.key_dim + dim,
            Values::KeyPrefix(_) => self.key_dim,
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
pub struct Pool {
    pub window: Option<usize>,
    /// Elements stored for one token, over all the pool's states.
    pub token_width: usize,
}

/// All the state of one model.
#[derive(Clone, Debug, Default)]
pub struct States {
    pub pools: Vec<Pool>,
    pub paged: Vec<PagedId>,
    pub recurrent: Vec<RecurrentId>,
    /// A sequence longer than this runs as [`Span::long`](crate::Span::long) at every position. State
    /// from one side of the limit is of no use on the other.
    pub short_limit: Option<usize>,
}

impl States {
    pub fn add_paged(&mut self, layout: Paged) -> PagedId {
        let pool = self.pools.iter().position(|pool| pool.window == layout.window).unwrap_or_else(|| {
            self.pools.push(Pool { window: layout.window, token_width: 0 });
            self.pools.len() - 1
        });
        self.pools[pool].token_width += layout.heads * layout.head_width();
        let id = PagedId { index: self.paged.len(), pool, layout };
        self.paged.push(id);
        id
    }

    pub fn add_recurrent(&mut self, len: usize) -> RecurrentId {
        let id = RecurrentId { index: self.recurrent.len(), len };
        self.recurrent.push(id);
        id
    }

    pub fn bytes_per_token(&self, dtype: DType) -> usize {
        self.pools.iter().map(|pool| pool.token_width * dtype.bytes()).sum()
    }

    /// Bytes of recurrent state for one sequence.
    pub fn bytes_per_slot(&self) -> usize {
        self.recurrent.iter().map(|state| state.len * size_of::<f32>()).sum()
    }
}
