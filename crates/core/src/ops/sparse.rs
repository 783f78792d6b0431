//! Sparse attention, in which an indexer chooses the keys that a query sees, as in
//! [DeepSeek-V3.2](https://arxiv.org/abs/2512.02556).
//!
//! A sequence's tokens form groups of `period`, which may be one. A group is whole once its last token has come, and
//! what stands for it in a cache is the entry at that token's position.

use anyhow::{bail, ensure};

use super::{Attention, count_of, expect_alike, expect_width};
use crate::{Kind, Op, PagedId, Param, RecurrentId};

/// `[values]` or `[values, gates]`: for each channel, the mean of the values in the token's group so far, weighted by
/// the softmax of their gates.
///
/// If groups overlap, the inputs are twice as wide as the result. A group then takes the second half of its own
/// tokens' inputs, and the first half of those of the group before.
pub const POOL_GROUPS: Op<PoolGroups> = Op {
    name: "pool_groups",
    shapes: |pool, shapes| {
        expect_alike(shapes)?;
        let (&[values] | &[values, _]) = shapes else {
            bail!("it takes the values, and perhaps their gates")
        };
        expect_width("the last input", shapes[shapes.len() - 1].width, values.width)?;
        ensure!(pool.period > 0, "a group must hold at least one token");
        if let Some(bias) = pool.gate_bias {
            expect_width("the gates' bias", bias.rows * bias.cols, pool.period * values.width)?;
        }
        expect_width("the state", pool.state.len, PoolGroups::STATE_PER_CHANNEL * values.width)?;
        let width = count_of("the number of halves", if pool.overlaps { 2 } else { 1 }, values.width)?;
        Ok(vec![values.with(width, Kind::Exact)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PoolGroups {
    pub period: usize,
    pub overlaps: bool,
    /// Added to the gates, with a row for each place in a group.
    pub gate_bias: Option<Param>,
    pub state: RecurrentId,
}

impl PoolGroups {
    /// An online softmax keeps the greatest gate, the sum of the weights and the weighted sum of the values.
    pub const STATE_PER_CHANNEL: usize = 3;
}

/// `[q]` or `[q, head_weights]`: the `top_k` whole groups with the greatest `Σ weight * relu(q · key)` over the heads
/// of `q`, in the order of the sequence. A tie goes to the earlier group. While there are fewer groups, it lists them
/// all, and the rest of the row means nothing.
pub const INDEXER: Op<Indexer> = Op {
    name: "indexer",
    shapes: |indexer, shapes| {
        expect_alike(shapes)?;
        let (&[q] | &[q, _]) = shapes else { bail!("it takes the queries, and perhaps their weights") };
        let layout = indexer.cache.layout;
        let heads = count_of("the head size", layout.key_dim, q.width)?;
        shapes.get(1).map_or(Ok(()), |weights| expect_width("the list of weights", weights.width, heads))?;
        ensure!(layout.heads == 1 && layout.window.is_none(), "its cache must have one head and no window");
        ensure!(indexer.period > 0, "a group must hold at least one token");
        Ok(vec![q.with(indexer.top_k, Kind::Index)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Indexer {
    pub cache: PagedId,
    pub period: usize,
    pub top_k: usize,
}

/// `[q]` or `[q, chosen]`: like [`ATTENTION`](super::ATTENTION), but over the groups that an [`INDEXER`] chose, or else
/// over all whole groups.
pub const SPARSE_ATTENTION: Op<SparseAttention> = Op {
    name: "sparse_attention",
    shapes: |op, shapes| {
        expect_alike(shapes)?;
        let (&[q] | &[q, _]) = shapes else { bail!("it takes the queries, and perhaps the chosen groups") };
        ensure!(
            shapes[1..].iter().all(|chosen| chosen.kind == Kind::Index),
            "the groups must come from an indexer"
        );
        let layout = op.attention.cache.layout;
        ensure!(
            layout.window.is_none() && op.period > 0,
            "it needs a cache with no window, and groups of tokens"
        );
        ensure!(!op.attention.looks_ahead, "it can't look ahead");
        let heads = count_of("the head size", layout.key_dim, q.width)?;
        match op.keys {
            GroupKeys::Tokens => _ = count_of("the number of key heads", layout.heads, heads)?,
            GroupKeys::Pooled { window } => {
                ensure!(layout.heads == 2 && window > 0, "it needs two heads and a window")
            }
        }
        op.attention.sinks.map_or(Ok(()), |sinks| expect_width("the list of sinks", sinks.rows, heads))?;
        Ok(vec![q.with(heads * layout.value_dim(), Kind::Activation)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SparseAttention {
    pub attention: Attention,
    pub period: usize,
    pub keys: GroupKeys,
}

/// What a query sees of a group, and of the latest tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupKeys {
    /// It sees each of the group's tokens, and each token since the last whole group.
    Tokens,
    /// It sees one entry for the group, in the cache's second head, and the latest `window` tokens in the first.
    Pooled { window: usize },
}
