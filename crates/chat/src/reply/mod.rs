//! Splits a streamed reply into reasoning, content and tool calls.

mod output;
mod tagged;
mod thinking;

use std::sync::Arc;

pub(crate) use self::output::Output;
pub(crate) use self::thinking::ThinkTags;
use crate::dialect::{Dialect, harmony};
use crate::tool::{Tool, ToolCall};

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyEvent {
    Reasoning(String),
    Content(String),
    /// A whole call, given as soon as the model has closed it.
    ToolCall(ToolCall),
}

/// Reads a reply as it streams. However the text is cut into pieces, the events add up to the same.
///
/// White space next to reasoning and calls is dropped. A reply with neither comes through unchanged, and a
/// call that cannot be read comes through as content.
#[derive(Clone)]
pub struct ReplyParser {
    reader: Reader,
    /// Text whose meaning depends on what comes next.
    unread: String,
    out: Output,
}

#[derive(Clone)]
enum Reader {
    Tagged(tagged::Reader),
    Channels(harmony::Reader),
}

impl ReplyParser {
    /// A parser for what follows `prompt`, which may have opened the reasoning already.
    pub(crate) fn new(
        dialect: &'static Dialect,
        tags: &'static ThinkTags,
        prompt: &str,
        tools: Arc<[Tool]>,
        most_calls: usize,
    ) -> Self {
        let reader = if dialect.channels {
            Reader::Channels(harmony::Reader::after(prompt))
        } else {
            Reader::Tagged(tagged::Reader::new(dialect, tags, tags.opened_by(prompt), tools))
        };
        Self { reader, unread: String::new(), out: Output::new(most_calls) }
    }

    /// Takes more of the reply, from the [`Prompt`](crate::Prompt)'s detokenizer.
    pub fn push(&mut self, text: &str) -> Vec<ReplyEvent> {
        self.unread.push_str(text);
        self.read(false);
        self.out.take()
    }

    /// Ends the reply, and gives whatever was held back.
    pub fn finish(mut self) -> Vec<ReplyEvent> {
        self.read(true);
        self.out.finish()
    }

    fn read(&mut self, last: bool) {
        let Self { reader, unread, out } = self;
        while match reader {
            Reader::Tagged(reader) => reader.step(unread, last, out),
            Reader::Channels(reader) => reader.step(unread, last, out),
        } {}
    }
}
