//! The one reply that every API is translated from.

use celer::{ChatDelta, ChatEvent, Logprobs, ReplyEnd};

/// A stretch of one reply: a token's worth in a stream, and otherwise all of it.
#[derive(Default)]
pub(crate) struct Delta {
    /// Which of the request's replies.
    pub(crate) index: usize,
    /// Those of each token of the prompt but the first, in the reply's first delta, if they were asked for.
    pub(crate) prompt_logprobs: Vec<Logprobs>,
    pub(crate) tokens: Vec<Token>,
    pub(crate) events: Vec<ChatEvent>,
    pub(crate) end: Option<ReplyEnd>,
}

pub(crate) struct Token {
    pub(crate) id: u32,
    pub(crate) logprobs: Option<Logprobs>,
}

impl Delta {
    pub(crate) fn new(index: usize, delta: ChatDelta) -> Self {
        let token = delta.token.map(|id| Token { id, logprobs: delta.logprobs });
        Self {
            index,
            prompt_logprobs: delta.prompt_logprobs,
            tokens: Vec::from_iter(token),
            events: delta.events,
            end: delta.end,
        }
    }

    /// Appends what came next. Of a call, it keeps only the whole call, or its text if it is broken.
    pub(crate) fn absorb(&mut self, next: Self) {
        self.index = next.index;
        self.prompt_logprobs.extend(next.prompt_logprobs);
        self.tokens.extend(next.tokens);
        self.end = next.end;
        for event in next.events {
            match event {
                ChatEvent::CallStarted { .. } | ChatEvent::CallArguments(_) => {}
                ChatEvent::BrokenCall(text) => self.push_joined(ChatEvent::Text(text)),
                event => self.push_joined(event),
            }
        }
    }

    /// Appends an event, or adds its text to the last one if that is of the same kind.
    fn push_joined(&mut self, event: ChatEvent) {
        match (self.events.last_mut(), event) {
            (Some(ChatEvent::Text(text)), ChatEvent::Text(more))
            | (Some(ChatEvent::Reasoning(text)), ChatEvent::Reasoning(more)) => *text += &more,
            (_, event) => self.events.push(event),
        }
    }

    /// The size of the text that it adds to its reply.
    pub(crate) fn text_bytes(&self) -> usize {
        let bytes = |event: &ChatEvent| match event {
            ChatEvent::Reasoning(text) | ChatEvent::Text(text) | ChatEvent::CallArguments(text) => text.len(),
            _ => 0,
        };
        self.events.iter().map(bytes).sum()
    }

    pub(crate) fn content(&self) -> String {
        self.events.iter().map(|event| if let ChatEvent::Text(text) = event { text } else { "" }).collect()
    }

    pub(crate) fn reasoning(&self) -> String {
        self.events
            .iter()
            .map(|event| if let ChatEvent::Reasoning(text) = event { text } else { "" })
            .collect()
    }
}
