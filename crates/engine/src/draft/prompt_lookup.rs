//! [Prompt lookup](https://github.com/apoorvumang/prompt-lookup-decoding), which is also called n-gram
//! speculation.
//!
//! It finds a sequence's last few tokens earlier in the same sequence, and proposes what followed them there.

use std::collections::HashMap;

use anyhow::Result;
use celer_core::Token;

use super::proposer::{DraftRequest, Proposer};
use crate::event::RequestId;

/// The fewest tokens that must match. Shorter matches are mostly chance.
const NGRAM: usize = 3;
/// How many of an n-gram's latest occurrences are compared.
const MAX_CANDIDATES: usize = 8;
/// How far back each of those is compared.
const MAX_MATCH: usize = 32;

#[derive(Default)]
pub(super) struct PromptLookup {
    indexes: HashMap<RequestId, NgramIndex>,
}

impl PromptLookup {
    fn best_match(&mut self, id: RequestId, tokens: &[u32]) -> Option<Match> {
        let index = self.indexes.entry(id).or_default();
        index.extend(tokens);
        index.best_match(tokens)
    }
}

impl Proposer for PromptLookup {
    fn is_promising(&mut self, id: RequestId, tokens: &[u32]) -> bool {
        self.best_match(id, tokens).is_some()
    }

    fn propose(&mut self, requests: &mut [DraftRequest]) -> Result<()> {
        for request in requests {
            let Some(found) = self.best_match(request.id, request.tokens) else { continue };
            // The longer a match has run, the longer it is likely to go on.
            let length = request.max_tokens.min(found.length + 1 - NGRAM);
            // A match close to the end is a loop, so its continuation repeats.
            request
                .draft
                .extend(request.tokens[found.end..].iter().cycle().take(length).copied().map(Token::Id));
        }
        Ok(())
    }

    fn forget(&mut self, id: RequestId) {
        self.indexes.remove(&id);
    }
}

/// An earlier run of tokens that equals the end of the sequence.
struct Match {
    /// The position after its last token.
    end: usize,
    length: usize,
}

/// Where each n-gram of one sequence occurs. An occurrence is known by the position after its last token.
#[derive(Default)]
struct NgramIndex {
    latest: HashMap<[u32; NGRAM], usize>,
    /// For the n-gram that starts at each position, its occurrence before that one.
    previous: Vec<Option<usize>>,
}

impl NgramIndex {
    /// Indexes the n-grams that are new since the last call.
    fn extend(&mut self, tokens: &[u32]) {
        while let Some(&ngram) = tokens[self.previous.len()..].first_chunk::<NGRAM>() {
            let end = self.previous.len() + NGRAM;
            self.previous.push(self.latest.insert(ngram, end));
        }
    }

    /// The longest match among the candidates, and of equally long ones the latest.
    fn best_match(&self, tokens: &[u32]) -> Option<Match> {
        let latest_end = *self.previous.last()?;
        let ends = std::iter::successors(latest_end, |&end| self.previous[end - NGRAM]);
        ends.take(MAX_CANDIDATES)
            .map(|end| Match { end, length: common_suffix_length(&tokens[..end], tokens) })
            .max_by_key(|found| (found.length, found.end))
    }
}

fn common_suffix_length(a: &[u32], b: &[u32]) -> usize {
    let pairs = a.iter().rev().zip(b.iter().rev());
    pairs.take(MAX_MATCH).take_while(|(a, b)| a == b).count()
}
