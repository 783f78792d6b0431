//! The one reply that every API is translated from.

use celer::{Finish, Logprobs, Speed, Usage};
use celer_tools::ReplyEvent;

/// A stretch of one reply: a token's worth in a stream, and otherwise all of it.
#[derive(Default)]
pub(crate) struct Delta {
    /// Which of the request's replies.
    pub(crate) index: usize,
    pub(crate) tokens: Vec<Token>,
    /// Text can lag behind its tokens, while it may yet prove to be markup or a stop string.
    pub(crate) parts: Vec<ReplyEvent>,
    pub(crate) end: Option<End>,
}

pub(crate) struct Token {
    pub(crate) id: u32,
    pub(crate) logprobs: Option<Logprobs>,
}

#[derive(Clone)]
pub(crate) struct End {
    pub(crate) finish: Finish,
    pub(crate) called_tools: bool,
    pub(crate) usage: Usage,
    pub(crate) reasoning_tokens: usize,
    pub(crate) speed: Speed,
}

impl Delta {
    /// Appends what came next. Of a call, it keeps only what that turns out to be.
    pub(crate) fn absorb(&mut self, next: Self) {
        self.index = next.index;
        self.tokens.extend(next.tokens);
        self.end = next.end;
        for part in next.parts {
            let part = if let ReplyEvent::BrokenCall(text) = part { ReplyEvent::Content(text) } else { part };
            match (self.parts.last_mut(), part) {
                (_, ReplyEvent::CallStarted { .. } | ReplyEvent::CallArguments(_)) => {}
                (Some(ReplyEvent::Content(text)), ReplyEvent::Content(more))
                | (Some(ReplyEvent::Reasoning(text)), ReplyEvent::Reasoning(more)) => *text += &more,
                (_, part) => self.parts.push(part),
            }
        }
    }

    /// The size of the text that it adds to its reply.
    pub(crate) fn text_bytes(&self) -> usize {
        let bytes = |part: &ReplyEvent| match part {
            ReplyEvent::Reasoning(text) | ReplyEvent::Content(text) | ReplyEvent::CallArguments(text) => {
                text.len()
            }
            _ => 0,
        };
        self.parts.iter().map(bytes).sum()
    }

    pub(crate) fn content(&self) -> String {
        self.parts.iter().map(|part| if let ReplyEvent::Content(text) = part { text } else { "" }).collect()
    }

    pub(crate) fn reasoning(&self) -> String {
        self.parts.iter().map(|part| if let ReplyEvent::Reasoning(text) = part { text } else { "" }).collect()
    }
}
