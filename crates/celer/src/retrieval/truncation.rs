//! Texts that are past a model's limit: finding that out quickly, and cutting them as transformers does.

use std::fmt;

use anyhow::Result;

use crate::Tokenizer;

/// A text of up to this size is always tokenized whole, so that an error can give its exact length.
const WHOLE_BYTES: usize = 256 << 10;
/// Cutting a text may change its last tokens, so this many more than are wanted must be found.
const MARGIN_TOKENS: usize = 256;

/// The error for an input that is past the model's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TooLong {
    /// Its place among the inputs or the documents.
    pub index: usize,
    /// With its special tokens, its prompt and any query.
    pub tokens: usize,
    /// It is false if only the start of a huge text was counted.
    pub is_exact: bool,
    pub limit: usize,
}

impl TooLong {
    /// What is wrong with it, in words that follow its name.
    pub fn complaint(&self) -> String {
        let about = if self.is_exact { "" } else { "about " };
        format!("has {about}{} tokens, over the model's limit of {}", self.tokens, self.limit)
    }
}

impl fmt::Display for TooLong {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "input {} {}; shorten it, or set `truncate`", self.index, self.complaint())
    }
}

impl std::error::Error for TooLong {}

/// As much of a text as a model could read.
#[derive(Clone, Copy)]
pub(super) struct Start<'a> {
    pub(super) text: &'a str,
    /// About how many tokens the rest has.
    pub(super) tokens_left_out: usize,
}

impl<'a> Start<'a> {
    /// All of `text`, unless it is huge and a part of it already has more than `limit` tokens.
    pub(super) fn of(text: &'a str, limit: usize, tokenizer: &Tokenizer) -> Result<Self> {
        let mut bytes = WHOLE_BYTES;
        while bytes < text.len() {
            let start = &text[..text.floor_char_boundary(bytes)];
            let tokens = tokenizer.encode(start)?.len();
            if tokens > limit + MARGIN_TOKENS {
                return Ok(Self {
                    text: start,
                    tokens_left_out: (tokens * (text.len() - start.len())).div_ceil(start.len()),
                });
            }
            bytes *= 2;
        }
        Ok(Self { text, tokens_left_out: 0 })
    }
}

/// The limit for one input.
#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub(super) index: usize,
    pub(super) tokens: usize,
    pub(super) truncates: bool,
}

impl Limit {
    /// Refuses an input of `counted` tokens, and about `left_out` more, unless it fits or may be cut.
    pub(super) fn check(self, counted: usize, left_out: usize) -> Result<(), TooLong> {
        if counted <= self.tokens || self.truncates {
            return Ok(());
        }
        Err(TooLong {
            index: self.index,
            tokens: counted + left_out,
            is_exact: left_out == 0,
            limit: self.tokens,
        })
    }
}

/// Cuts `ids` to `limit`, but keeps the last `closing` of them.
pub(super) fn cut_before_end(ids: &mut Vec<u32>, limit: usize, closing: usize) {
    if ids.len() > limit {
        let closing = closing.min(limit);
        ids.drain(limit - closing..ids.len() - closing);
        ids.shrink_to_fit();
    }
}

/// How many tokens each text of a pair keeps in `room`. The longer gives way until the two are even.
pub(super) fn longest_first([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longer_text_of_a_pair_gives_way_and_keeps_an_odd_token() {
        let kept =
            [[3, 4], [3, 40], [40, 3], [30, 40], [40, 30], [30, 30]].map(|pair| longest_first(pair, 11));
        assert_eq!(kept, [[3, 4], [3, 8], [8, 3], [5, 6], [6, 5], [5, 6]]);
    }
}
