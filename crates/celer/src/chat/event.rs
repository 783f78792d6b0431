//! What a chat reply yields.

use celer_tools::ReplyEvent;

use crate::{Finish, Logprobs, Speed, ToolCall, Usage};

/// One part of a reply, with the model's markup removed.
///
/// A tool call arrives as `CallStarted`, any number of `CallArguments`, and then `ToolCall` or `BrokenCall`. A program
/// that doesn't show calls while they are being written needs only the last two.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ChatEvent {
    /// More of the answer.
    Text(String),
    /// More of the model's reasoning.
    Reasoning(String),
    /// The model has begun to call this tool.
    CallStarted { name: String },
    /// More of the call's arguments. Joined, the pieces are the arguments of the whole call.
    CallArguments(String),
    /// A whole call. If its tool is strict, the arguments have been checked against the tool's schema.
    ToolCall(ToolCall),
    /// The text of a call that was cut short or can't be parsed.
    BrokenCall(String),
    /// The last event of a reply.
    Finished(ReplyEnd),
}

impl ChatEvent {
    pub(super) fn from_parsed(event: ReplyEvent) -> Self {
        match event {
            ReplyEvent::Content(text) => Self::Text(text),
            ReplyEvent::Reasoning(text) => Self::Reasoning(text),
            ReplyEvent::CallStarted { name } => Self::CallStarted { name },
            ReplyEvent::CallArguments(text) => Self::CallArguments(text),
            ReplyEvent::ToolCall(call) => Self::ToolCall(call),
            ReplyEvent::BrokenCall(text) => Self::BrokenCall(text),
        }
    }
}

/// Why a reply ended, and its totals.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ReplyEnd {
    pub finish: Finish,
    /// Whether the reply had at least one whole tool call.
    pub called_tools: bool,
    pub usage: Usage,
    /// How many of the generated tokens were reasoning.
    pub reasoning_tokens: usize,
    pub speed: Speed,
}

/// One token of a reply and the events that it completes. The last delta has no token, and has the reply's `end`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ChatDelta {
    pub token: Option<u32>,
    pub logprobs: Option<Logprobs>,
    /// See [`Piece::prompt_logprobs`](crate::Piece::prompt_logprobs).
    pub prompt_logprobs: Vec<Logprobs>,
    /// These lag behind the tokens while the text could still turn out to be markup or a stop string. They never
    /// include [`ChatEvent::Finished`].
    pub events: Vec<ChatEvent>,
    pub end: Option<ReplyEnd>,
}
