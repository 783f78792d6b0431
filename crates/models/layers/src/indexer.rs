//! The indexer of sparse attention: a small attention of its own, whose scores choose what the real one sees.
//!
//! Reference: [DeepSeek-V3.2](https://arxiv.org/abs/2512.02556).

use anyhow::Result;
use celer_core::{Graph, Paged, Value, Values, ops};

use crate::Rotary;

#[derive(Clone, Debug)]
pub struct Indexer {
    pub heads: usize,
    /// The tokens that one key stands for.
    pub period: usize,
    /// The keys that it chooses for each query.
    pub top_k: usize,
    /// Its head size is the indexer's.
    pub rotary: Rotary,
}

impl Indexer {
    pub fn head_dim(&self) -> usize {
        self.rotary.rope.head_dim
    }

    /// The chosen groups, from queries and keys that RoPE has yet to rotate. Families also scale the scores, which
    /// can't change their order.
    pub fn choose(&self, g: &mut Graph, [q, k]: [Value; 2], head_weights: Option<Value>) -> Result<Value> {
        let Self { period, top_k, .. } = *self;
        let q = self.rotary.apply(g, q)?;
        let k = self.rotary.at_group_start(period).apply(g, k)?;

        let key_dim = self.head_dim();
        let cache =
            g.states.add_paged(Paged { heads: 1, key_dim, values: Values::KeyPrefix(key_dim), window: None });
        let [] = g.op_n(ops::KV_APPEND, [k], cache)?;
        let inputs = Vec::from_iter([q].into_iter().chain(head_weights));
        g.op(ops::INDEXER, inputs, ops::Indexer { cache, period, top_k })
    }
}
