//! Tokens with their log-probabilities, in the form that all but the oldest route share.

use std::borrow::Cow;

use celer::{Logprobs, Tokenizer};
use serde::{Serialize, Serializer};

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

    /// After an echoed prompt they keep it, since evaluation harnesses cut off the last entry unseen.
    pub(super) fn of_echo(service: &Service) -> Self {
        Self { hidden: Vec::new(), ..Self::of_text(service) }
    }

    /// llama-server's have every token, with its id.
    pub(super) fn of_ids(service: &Service) -> Self {
        Self { tokenizer: service.tokenizer().clone(), hidden: Vec::new(), with_ids: true }
    }

    pub(super) fn tokens<'a>(&'a self, delta: &'a Delta) -> impl Iterator<Item = (u32, &'a Logprobs)> {
        let shown = delta.tokens.iter().filter(|token| !self.hidden.contains(&token.id));
        shown.filter_map(|token| Some((token.id, token.logprobs.as_ref()?)))
    }

    pub(super) fn has_any(&self, delta: &Delta) -> bool {
        self.tokens(delta).next().is_some()
    }

    /// The list is made as it is written. As values, it would take ten times the memory of its text.
    pub(super) fn list<'a>(&'a self, delta: &'a Delta) -> List<'a> {
        List { scores: self, delta }
    }

    /// A part of a character is spelled `bytes:\xe7`, so that no two tokens read the same.
    pub(super) fn spelling(&self, id: u32) -> Cow<'_, str> {
        let bytes = self.tokenizer.token_bytes(id);
        str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()).into(), Cow::from)
    }

    fn entry(&self, id: u32, logprob: f32) -> Entry<'_> {
        let token = self.spelling(id);
        let bytes = self.tokenizer.token_bytes(id);
        Entry { token, logprob: logprob.into(), bytes, id: self.with_ids.then_some(id), top_logprobs: None }
    }
}

pub(super) struct List<'a> {
    scores: &'a Scores,
    delta: &'a Delta,
}

#[derive(Serialize)]
struct Entry<'a> {
    token: Cow<'a, str>,
    logprob: f64,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Self>>,
}

impl Serialize for List<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { scores, delta } = self;
        serializer.collect_seq(scores.tokens(delta).map(|(id, logprobs)| {
            let top = logprobs.top.iter().map(|&(id, logprob)| scores.entry(id, logprob));
            Entry { top_logprobs: Some(top.collect()), ..scores.entry(id, logprobs.chosen) }
        }))
    }
}
