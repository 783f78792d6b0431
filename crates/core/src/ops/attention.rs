//! RoPE, the paged cache and attention over it.

use std::sync::Arc;

use anyhow::ensure;

use super::{before_positions, count_of, expect_width, inputs};
use crate::{Kind, Op, PagedId, Param, Values};

/// `[x, positions]`: rotary position embedding ([Su et al.](https://arxiv.org/abs/2104.09864)). It rotates pairs of
/// each head by `position * frequency`, an angle that is rounded to f32.
pub const ROPE: Op<Rope> = Op {
    name: "rope",
    shapes: |rope, shapes| {
        let [x] = inputs(before_positions(shapes)?)?;
        count_of("the head size", rope.head_dim, x.width)?;
        let pairs = rope.frequencies.len();
        ensure!(
            rope.start + 2 * pairs <= rope.head_dim,
            "{pairs} pairs don't fit a head of {}",
            rope.head_dim
        );
        expect_width("the long table", rope.frequencies(true).len(), pairs)?;
        Ok(vec![x.with(x.width, Kind::Activation)])
    },
};

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub head_dim: usize,
    /// The first element of a head that is rotated. Those outside the pairs are copied.
    pub start: usize,
    /// Radians a position, for each pair.
    pub frequencies: Arc<[f32]>,
    /// The table for [long](crate::Span::long) sequences, where it differs.
    pub long_frequencies: Option<Arc<[f32]>>,
    /// Pair `p` is elements `2p` and `2p + 1`, rather than `p` and `p + pairs`.
    pub interleaved: bool,
    /// Multiplies the sine and the cosine.
    pub magnitude: f32,
    /// A row is rotated as if it stood this many positions later, but not before the first. It may be negative.
    pub shift: i32,
}

impl Rope {
    pub fn frequencies(&self, long: bool) -> &[f32] {
        self.long_frequencies.as_ref().filter(|_| long).unwrap_or(&self.frequencies)
    }
}

/// `[k, v]`, or `[k]` where the values are part of the keys: stores each token at its position. No output.
pub const KV_APPEND: Op<PagedId> = Op {
    name: "kv_append",
    shapes: |cache, shapes| {
        let layout = cache.layout;
        match layout.values {
            Values::Own(dim) => expect_width("the value", inputs::<2>(shapes)?[1].width, layout.heads * dim)?,
            Values::KeyPrefix(dim) => {
                inputs::<1>(shapes)?;
                ensure!(dim <= layout.key_dim, "the values are wider than the keys that hold them");
            }
        }
        expect_width("the key", shapes[0].width, layout.heads * layout.key_dim)?;
        Ok(Vec::new())
    },
};

/// `[q]`: causal attention over the cache, which already holds this step's tokens. Neighbouring query
/// heads share a cache head.
pub const ATTENTION: Op<Attention> = Op {
    name: "attention",
    shapes: |attention, shapes| {
        let [q] = inputs(shapes)?;
        let layout = attention.cache.layout;
        let heads = count_of("the head size", layout.key_dim, q.width)?;
        count_of("the number of key heads", layout.heads, heads)?;
        attention.sinks.map_or(Ok(()), |sinks| expect_width("the list of sinks", sinks.rows, heads))?;
        ensure!(layout.window != Some(0), "a window must hold at least one token");
        Ok(vec![q.with(heads * layout.value_dim(), Kind::Activation)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub cache: PagedId,
    /// Multiplies each `q · k`.
    pub scale: f32,
    /// Turns a scaled score `s` into `cap * tanh(s / cap)`.
    pub cap: Option<f32>,
    /// For each query head, one more score in the softmax, whose value is zero.
    pub sinks: Option<Param>,
}
