//! Splits a streamed reply into reasoning, content and tool calls.

mod cursor;
mod fields;
pub(crate) mod literal;
mod output;
mod reader;
mod readings;
mod series;

use std::sync::Arc;

use self::cursor::{Cursor, Progress};
use self::output::Output;
use self::reader::Reader;
use crate::dialect::Dialect;
use crate::tool::{Tool, ToolCall};

/// Text that is held back is read again from its start. To keep that linear, it must first grow by this part.
const REREAD_FRACTION: usize = 128;

/// A piece of a reply.
///
/// A call comes as `CallStarted`, any number of `CallArguments`, and then `ToolCall` or `BrokenCall`, with nothing
/// else in between. Those last two are all that a reader needs who does not stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyEvent {
    Reasoning(String),
    Content(String),
    CallStarted {
        name: String,
    },
    /// More of the call's arguments. The pieces join up to those of the whole call.
    CallArguments(String),
    /// The whole call, as soon as it is certain where it ends.
    ToolCall(ToolCall),
    /// The call was cut short, or went on as something that can't be read. This is its text, to show as content.
    BrokenCall(String),
}

/// Reads a reply as it streams. However the text is cut into pieces, the events add up to the same.
///
/// White space next to reasoning and calls is dropped. A reply with neither comes through unchanged.
#[derive(Clone)]
pub struct ReplyParser {
    reader: Reader,
    /// The model's turn so far, from before the prefill.
    text: String,
    /// Its length when it was last read.
    read_length: usize,
}

/// What a request tells a parser.
pub struct ParserSetup {
    pub tools: Arc<[Tool]>,
    /// What the prompt already holds of the model's turn.
    pub opening: String,
    pub max_calls: usize,
    /// White space around the content is no part of it.
    pub trims_content: bool,
}

impl ReplyParser {
    pub fn new(dialect: Arc<Dialect>, setup: ParserSetup) -> Self {
        let out = Output::new(setup.max_calls, setup.trims_content);
        let reader = Reader::new(dialect, setup.tools, setup.opening.len(), out);
        Self { reader, text: setup.opening, read_length: 0 }
    }

    /// The size of the text that it holds, which each clone has its own copy of.
    pub fn held_bytes(&self) -> usize {
        self.text.len()
    }

    /// Takes more of the reply, from a detokenizer that spells out the dialect's markup.
    pub fn push(&mut self, text: &str) -> Vec<ReplyEvent> {
        self.text.push_str(text);
        let held = self.read_length.saturating_sub(self.reader.at);
        if self.text.len() - self.read_length >= held / REREAD_FRACTION {
            self.read(Progress::Growing);
        }
        self.reader.out.take()
    }

    /// Ends a reply that the model ended, and gives whatever was held back.
    pub fn finish(mut self) -> Vec<ReplyEvent> {
        self.read(Progress::Ended);
        self.reader.out.finish()
    }

    /// Ends a reply that a limit or a stop string cut short. A call that it leaves open is broken, as arguments may be missing.
    pub fn cut(mut self) -> Vec<ReplyEvent> {
        self.read(Progress::Cut);
        self.reader.out.finish()
    }

    fn read(&mut self, progress: Progress) {
        self.read_length = self.text.len();
        self.reader.read(Cursor { text: &self.text, at: 0, progress });
    }
}
