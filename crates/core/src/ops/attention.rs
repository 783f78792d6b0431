//! RoPE, the paged cache and attention over it.

use std::ops::Range;
use std::sync::Arc;

use anyhow::ensure;

use super::{before_positions, count_of, expect_width, inputs};
use crate::{Kind, Op, PagedId, Param, Place, Span, Values};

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
        expect_width("the list of axes", rope.axes.as_ref().map_or(pairs, |axes| axes.len()), pairs)?;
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
    /// For each pair, if any is rotated by a row's place in a picture.
    pub axes: Option<Arc<[Axis]>>,
}

/// What a pair of RoPE adds to a row's [position](Place::rope_position).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    /// Nothing.
    Sequence = 0,
    Row = 1,
    Column = 2,
}

impl Rope {
    /// The position that rotates one pair of a row.
    pub fn position(&self, place: Place, pair: usize) -> u32 {
        let along_axis = match self.axes.as_ref().map(|axes| axes[pair]) {
            None | Some(Axis::Sequence) => 0,
            Some(Axis::Row) => place.grid_row,
            Some(Axis::Column) => place.grid_column,
        };
        (place.rope_position + u32::from(along_axis)).saturating_add_signed(self.shift)
    }

    /// What a GPU's kernel reads: the frequencies for short sequences, those for long ones, and any axes.
    pub fn table(&self) -> Vec<f32> {
        let axes = self.axes.iter().flat_map(|axes| axes.iter()).map(|&axis| f32::from(axis as u8));
        self.frequencies(false).iter().chain(self.frequencies(true)).copied().chain(axes).collect()
    }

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
    /// A row sees up to its [last key](Place::last_key), and not only up to itself. Its window still starts where it
    /// would.
    pub looks_ahead: bool,
}

impl Attention {
    /// The positions that a span's row at `position` sees.
    #[inline]
    pub fn visible(&self, span: &Span, position: usize) -> Range<usize> {
        let last = if self.looks_ahead { span.place(position).last_key as usize } else { position };
        (position + 1).saturating_sub(self.cache.layout.window.unwrap_or(usize::MAX))..last + 1
    }
}
