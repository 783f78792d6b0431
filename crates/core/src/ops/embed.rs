//! The lookup of embeddings, by token or by a hash of the latest tokens.

use std::sync::Arc;

use anyhow::{bail, ensure};

use super::expect_width;
use crate::{Kind, Op, Param, RecurrentId, Shape};

/// `[token_ids]`: each token's row of the table, times `scale`. It may instead take
/// [derived](crate::Derived) ids, or the several that [`NGRAM_IDS`] gives each token, whose rows then stand side by side.
pub const EMBED: Op<Embed> = Op {
    name: "embed",
    shapes: |embed, shapes| {
        let [ids @ Shape { kind: Kind::TokenId | Kind::Index, .. }] = shapes else {
            bail!("its one input must be the graph's token ids, or other ids");
        };
        Ok(vec![ids.with(ids.width * embed.table.cols, Kind::Exact)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Embed {
    pub table: Param,
    pub scale: f32,
}

/// `[token_ids]`: an id for each head, made from the n-gram that ends at the token:
///
/// ```text
/// hash = token[0] * multipliers[0] xor token[-1] * multipliers[1] xor ...    (modulo 2⁶⁴)
/// id   = offset + hash % size
/// ```
///
/// An n-gram that reaches back to a `boundary` token, or past the start, has that token in all the earlier places.
pub const NGRAM_IDS: Op<Ngrams> = Op {
    name: "ngram_ids",
    shapes: |ngrams, shapes| {
        let [ids @ Shape { kind: Kind::TokenId, .. }] = shapes else {
            bail!("its one input must be the graph's token ids");
        };
        let longest = ngrams.multipliers.len();
        expect_width("the state", ngrams.state.len + 1, longest)?;
        let is_sound = |head: &NgramHead| {
            (1..=longest).contains(&head.length)
                && head.size > 0
                && head.offset.checked_add(head.size).is_some_and(|end| end <= i32::MAX as u32)
        };
        ensure!(longest > 1 && ngrams.heads.iter().all(is_sound), "a head's length or ids are out of range");
        Ok(vec![ids.with(ngrams.heads.len(), Kind::Index)])
    },
};

#[derive(Clone, Debug, PartialEq)]
pub struct Ngrams {
    /// One for each place in the longest n-gram, from its last token back.
    pub multipliers: Arc<[u64]>,
    pub heads: Arc<[NgramHead]>,
    pub boundary: u32,
    /// The latest tokens.
    pub state: RecurrentId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NgramHead {
    /// The tokens in its n-gram.
    pub length: usize,
    pub size: u32,
    pub offset: u32,
}
