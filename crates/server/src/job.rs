//! The one request that every API is translated to.

use celer::{Conversation, Format, ReplyOptions};
use celer_allowance::JsonSize;

pub(crate) struct Job {
    pub(crate) input: Input,
    /// Tokens that go before each prompt.
    pub(crate) earlier: Vec<u32>,
    /// Replies to each prompt. Those to one prompt are numbered next to each other.
    pub(crate) replies: usize,
    pub(crate) options: ReplyOptions,
}

pub(crate) enum Input {
    Chat(Conversation),
    /// Prompts to continue as they are, perhaps in a given format.
    Raw {
        prompts: Vec<Vec<u32>>,
        format: Option<Format>,
    },
}

impl Input {
    /// The size of its tools and its format, which are kept to read and check the replies.
    pub(crate) fn rules_bytes(&self) -> usize {
        let (tools, format) = match self {
            Self::Chat(conversation) => (&conversation.request.tools, &conversation.format),
            Self::Raw { format, .. } => (&None, format),
        };
        let schema = if let Some(Format::Json { schema, .. }) = format { Some(schema) } else { None };
        JsonSize::of(&(tools, schema)).copied()
    }
}
