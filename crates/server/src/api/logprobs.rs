//! Tokens with their log-probabilities, in the form that all but the oldest route share.

use std::borrow::Cow;

use celer::{Logprobs, Tokenizer};
use serde_json::{Value, json};

use crate::delta::Delta;
use crate::service::Service;

pub(super) struct Scores {
    tokenizer: Tokenizer,
    /// Tokens that are no part of the text.
    hidden: Vec<u32>,
    with_ids: bool,
}

impl Scores {
    /// OpenAI's lists leave the end token out.
    pub(super) fn of_text(service: &Service) -> Self {
        let hidden = service.model.prompter().end_tokens.clone();
        Self { tokenizer: service.tokenizer().clone(), hidden, with_ids: false }
    }

    /// llama-server's have every token, with its id.
    pub(super) fn of_ids(service: &Service) -> Self {
        Self { tokenizer: service.tokenizer().clone(), hidden: Vec::new(), with_ids: true }
    }

    pub(super) fn tokens<'a>(&'a self, delta: &'a Delta) -> impl Iterator<Item = (u32, &'a Logprobs)> {
        let shown = delta.tokens.iter().filter(|token| !self.hidden.contains(&token.id));
        shown.filter_map(|token| Some((token.id, token.logprobs.as_ref()?)))
    }

    pub(super) fn list(&self, delta: &Delta) -> Vec<Value> {
        let with_top = |(id, logprobs): (u32, &Logprobs)| {
            let mut entry = self.entry(id, logprobs.chosen);
            entry["top_logprobs"] =
                logprobs.top.iter().map(|&(id, logprob)| self.entry(id, logprob)).collect();
            entry
        };
        self.tokens(delta).map(with_top).collect()
    }

    /// A part of a character is spelled `bytes:\xe7`, so that no two tokens read the same.
    pub(super) fn spelling(&self, id: u32) -> Cow<'_, str> {
        let bytes = self.tokenizer.token_bytes(id);
        str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()).into(), Cow::from)
    }

    fn entry(&self, id: u32, logprob: f32) -> Value {
        let mut entry =
            json!({"token": self.spelling(id), "logprob": logprob, "bytes": self.tokenizer.token_bytes(id)});
        if self.with_ids {
            entry["id"] = id.into();
        }
        entry
    }
}
