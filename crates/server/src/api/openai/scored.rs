//! Tokens with their log-probabilities, in the two forms that `/v1/completions` has.

use std::borrow::Cow;

use celer::{Detokenizer, Logprobs, Tokenizer};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::api::logprobs::Scores;

/// OpenAI's `logprobs`. Nothing predicts a prompt's first token, so it has nulls.
#[derive(Default, Serialize)]
pub(super) struct Columns<'a> {
    tokens: Vec<Cow<'a, str>>,
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    text_offset: Vec<usize>,
}

impl<'a> Columns<'a> {
    /// Adds a token that starts at this character, with up to `top` of its rivals.
    pub(super) fn push(
        &mut self,
        scores: &'a Scores,
        id: u32,
        logprobs: Option<&Logprobs>,
        top: usize,
        offset: usize,
    ) {
        let rivals = |logprobs: &Logprobs| {
            let mut map = Map::new();
            // Of two tokens that are spelled alike, the likelier comes first and stays.
            for &(id, logprob) in logprobs.top.iter().take(top).chain([&(id, logprobs.chosen)]) {
                map.entry(scores.spelling(id)).or_insert(logprob.into());
            }
            map
        };
        self.tokens.push(scores.spelling(id));
        self.token_logprobs.push(logprobs.map(|logprobs| logprobs.chosen.into()));
        self.top_logprobs.push(logprobs.map(rivals));
        self.text_offset.push(offset);
    }
}

/// vLLM's entry for one token of a prompt: it and `top` rivals, by id.
pub(super) fn by_id(scores: &Scores, id: u32, logprobs: &Logprobs, top: usize) -> Map<String, Value> {
    let rivals = logprobs.top.iter().take(top).zip(1..).map(|(&(id, logprob), rank)| (id, logprob, rank));
    let entry = |(id, logprob, rank): (u32, f32, u32)| {
        (id.to_string(), json!({"logprob": logprob, "rank": rank, "decoded_token": scores.spelling(id)}))
    };
    [(id, logprobs.chosen, logprobs.rank)].into_iter().chain(rivals).map(entry).collect()
}

/// The character of `text` at which each of its tokens starts.
pub(super) fn offsets(tokenizer: &Tokenizer, ids: &[u32], text: &str) -> Vec<usize> {
    let mut reader = Detokenizer::new(tokenizer).keep_special();
    let (mut rest, mut offset) = (text.chars(), 0);
    let start_of = |&id| {
        let (start, piece) = (offset, reader.push(id));
        // The text lacks a special token that the tokenizer added.
        if !tokenizer.is_special(id) || rest.as_str().starts_with(&piece) {
            offset += rest.by_ref().take(piece.chars().count()).count();
        }
        start
    };
    ids.iter().map(start_of).collect()
}
