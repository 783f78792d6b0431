//! OpenAI's API.

mod chat;
mod choices;
mod completions;
mod embeddings;
mod responses;
mod rules;
mod scored;

pub(crate) use self::chat::{chat, read_conversation};
pub(crate) use self::completions::completions;
pub(crate) use self::embeddings::embeddings;
pub(crate) use self::responses::{delete, input_tokens, responses, retrieve};
