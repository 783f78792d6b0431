//! The inputs that follow from a batch's own tokens and spans. The host works them out, so no kernel has to.

use anyhow::{Result, ensure};

use crate::{Batch, Kind, Place, Rows, Shape, Span, Token, ops};

const CORNERS: usize = 4;

/// An input with a number or a few for each token. A graph [declares](crate::Graph::derived) it, and no batch feeds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Derived {
    /// One in the [second text](Span::second_text) of a pair, and otherwise zero. It stays below `count`.
    TokenTypes { count: usize },
    /// The rows of a table of learned positions, which has `count` of them.
    ///
    /// They count from zero, or from one past the id of a `padding` token, as in RoBERTa. That token itself gets its own
    /// id, and is not counted.
    PositionIds { count: usize, padding: Option<u32> },
    /// Each token's share in the [pooled](crate::ops::POOL) row of its span.
    PoolShares(Pooling),
    /// For a patch, the row `first + grid_row * per_row + grid_column * per_column` of a table that has `count`.
    GridIds { first: usize, per_row: usize, per_column: usize, count: usize },
    /// The four entries around a patch, in a square table whose corners are laid on those of the picture.
    CornerIds { side: usize },
    /// The shares of those four in a bilinear interpolation.
    CornerShares { side: usize },
    /// The [id](ops::adapter_id) of the adapter of each of these rows, which need not be tokens.
    AdapterIds(Rows),
}

/// How the hidden states of a text's tokens become one vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    First,
    Last,
    Mean,
    /// The sum, divided by the square root of the number of tokens.
    MeanSqrtLength,
    /// A mean in which each token counts by its position, from one, as in [SGPT](https://arxiv.org/abs/2202.08904).
    WeightedMean,
    Max,
}

impl Derived {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::TokenTypes { .. } => "token_types",
            Self::PositionIds { .. } => "position_ids",
            Self::PoolShares(_) => "pool_shares",
            Self::GridIds { .. } => "grid_ids",
            Self::CornerIds { .. } => "corner_ids",
            Self::CornerShares { .. } => "corner_shares",
            Self::AdapterIds(_) => "adapter_ids",
        }
    }

    pub(crate) fn shape(self) -> Shape {
        let (width, kind) = match self {
            Self::TokenTypes { .. } | Self::PositionIds { .. } | Self::GridIds { .. } => (1, Kind::Index),
            Self::PoolShares(_) => (1, Kind::Exact),
            Self::CornerIds { .. } => (CORNERS, Kind::Index),
            Self::CornerShares { .. } => (CORNERS, Kind::Exact),
            Self::AdapterIds(rows) => return Shape { rows, width: 1, kind: Kind::Index },
        };
        Shape { rows: Rows::Tokens, width, kind }
    }

    /// The bits of its value in a step.
    pub(crate) fn words(self, batch: &Batch) -> Result<Vec<u32>> {
        if let Self::AdapterIds(rows) = self
            && rows != Rows::Tokens
        {
            return Ok(batch.spans_of(rows).map(|span| ops::adapter_id(span.adapter)).collect());
        }
        let mut words = Vec::new();
        batch.spans.iter().try_for_each(|span| self.append(span, &batch.tokens, &mut words))?;
        Ok(words)
    }

    /// Appends those for each of a span's rows. `tokens` are those of the whole batch.
    fn append(self, span: &Span, tokens: &[Token], words: &mut Vec<u32>) -> Result<()> {
        let positions = span.position..span.position + span.rows.len();
        match self {
            Self::TokenTypes { count } => {
                let second_text = span.second_text.filter(|_| count > 1).unwrap_or(usize::MAX);
                words.extend(positions.map(|position| u32::from(position >= second_text)));
            }
            Self::PositionIds { count, padding } => {
                let mut next = span.position + padding.map_or(0, |padding| padding as usize + 1);
                for row in span.rows.clone() {
                    let as_padding = padding.filter(|&id| tokens.get(row) == Some(&Token::Id(id)));
                    words.push(as_padding.unwrap_or(next as u32));
                    next += usize::from(as_padding.is_none());
                }
                ensure!(next <= count, "the model has learned only {count} positions");
            }
            Self::PoolShares(pooling) => {
                let last = positions.end - 1;
                let first = span.first_pooled.clamp(positions.start, last);
                words.extend(positions.map(|position| pooling.share(position, first, last).to_bits()));
            }
            Self::GridIds { first, per_row, per_column, count } => {
                for Place { grid_row, grid_column, .. } in positions.map(|position| span.place(position)) {
                    let id = first + usize::from(grid_row) * per_row + usize::from(grid_column) * per_column;
                    ensure!(id < count, "the picture has more patches than the model has learned places for");
                    words.push(id as u32);
                }
            }
            Self::CornerIds { side } => words.extend(corners(span, side).map(|(id, _)| id as u32)),
            Self::CornerShares { side } => {
                words.extend(corners(span, side).map(|(_, share)| share.to_bits()))
            }
            Self::AdapterIds(_) => words.extend(positions.map(|_| ops::adapter_id(span.adapter))),
        }
        Ok(())
    }
}

/// For each row of a span in turn, its four entries in a table of `side` by `side`, each with its share.
fn corners(span: &Span, side: usize) -> impl Iterator<Item = (usize, f32)> {
    let places = || (span.position..span.position + span.rows.len()).map(|position| span.place(position));
    let last_row = places().map(|place| place.grid_row).max().unwrap_or(0);
    let last_column = places().map(|place| place.grid_column).max().unwrap_or(0);
    let neighbours = move |index: u16, last: u16| {
        let exact = f32::from(index) * (side - 1) as f32 / f32::from(last.max(1));
        let before = (exact as usize).min(side - 1);
        [(before, 1.0 - exact.fract()), ((before + 1).min(side - 1), exact.fract())]
    };
    places().flat_map(move |place| {
        let columns = neighbours(place.grid_column, last_column);
        neighbours(place.grid_row, last_row).into_iter().flat_map(move |(row, row_share)| {
            columns.map(|(column, column_share)| (row * side + column, row_share * column_share))
        })
    })
}

impl Pooling {
    /// The share of the token at `position`, if those from `first` to `last` are pooled.
    fn share(self, position: usize, first: usize, last: usize) -> f32 {
        let count = (last - first + 1) as f32;
        match self {
            _ if position < first => 0.0,
            Self::First => f32::from(position == first),
            Self::Last => f32::from(position == last),
            Self::Mean => count.recip(),
            Self::MeanSqrtLength => count.sqrt().recip(),
            Self::WeightedMean => (position + 1) as f32 / (count * (first + last + 2) as f32 / 2.0),
            Self::Max => 1.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(derived: Derived, span: &Span) -> Result<Vec<u32>> {
        let mut words = Vec::new();
        derived.append(span, &[9, 0, 7, 1, 8].map(Token::Id), &mut words).map(|()| words)
    }

    #[test]
    fn padding_takes_no_position_and_no_position_passes_the_table() {
        let span = Span { rows: 1..5, ..Span::default() };
        assert_eq!(words(Derived::PositionIds { count: 4, padding: None }, &span).unwrap(), [0, 1, 2, 3]);
        assert_eq!(words(Derived::PositionIds { count: 5, padding: Some(1) }, &span).unwrap(), [2, 3, 1, 4]);
        assert!(words(Derived::PositionIds { count: 4, padding: Some(1) }, &span).is_err());
    }

    #[test]
    fn tokens_before_the_first_pooled_one_have_no_share() {
        let span = Span { rows: 1..5, first_pooled: 2, ..Span::default() };
        let shares = |pooling| -> Vec<_> {
            words(Derived::PoolShares(pooling), &span).unwrap().into_iter().map(f32::from_bits).collect()
        };
        assert_eq!(shares(Pooling::First), [0.0, 0.0, 1.0, 0.0]);
        assert_eq!(shares(Pooling::Mean), [0.0, 0.0, 0.5, 0.5]);
        assert_eq!(shares(Pooling::WeightedMean), [0.0, 0.0, 3.0 / 7.0, 4.0 / 7.0]);
    }
}
