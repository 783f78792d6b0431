//! Where a row stands, beside its place in the KV cache.

use crate::{BATCH_INVARIANT_ROWS, Span};

/// What a row of a [`Span`] has that need not follow from its position. Pictures are what makes these differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// The position that RoPE rotates it by.
    pub rope_position: u32,
    /// Its row and its column in a picture, which RoPE adds to that position along [those axes](crate::ops::Axis).
    pub grid_row: u16,
    pub grid_column: u16,
    /// The last position that it sees, in an attention that [looks ahead](crate::ops::Attention::looks_ahead). That
    /// lies in its own span, and is no earlier than the row before it sees.
    pub last_key: u32,
    /// Its row in the feature store, if it stands for part of a picture.
    pub feature_row: Option<u32>,
}

impl Place {
    /// That of a token of text, where RoPE's positions trail those of the cache by `rope_lag`.
    pub fn of_text(position: usize, rope_lag: usize) -> Self {
        Self {
            rope_position: position.saturating_sub(rope_lag) as u32,
            last_key: position as u32,
            ..Self::default()
        }
    }
}

impl Span {
    /// The place of its row at this position.
    #[inline]
    pub fn place(&self, position: usize) -> Place {
        let listed = self.places.get(position - self.position).copied();
        listed.unwrap_or_else(|| Place::of_text(position, self.rope_lag))
    }

    /// Whether the kernels for decoding can take it: it has few rows, and none of them may see a later one.
    pub fn is_short(&self) -> bool {
        let is_causal = |(place, position): (&Place, usize)| place.last_key as usize == position;
        self.rows.len() <= BATCH_INVARIANT_ROWS && self.places.iter().zip(self.position..).all(is_causal)
    }
}
