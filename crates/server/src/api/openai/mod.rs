//! OpenAI's API.

mod chat;
mod choices;
mod completions;
mod responses;
mod rules;

pub(crate) use self::chat::{chat, read_conversation};
pub(crate) use self::completions::completions;
pub(crate) use self::responses::{delete, input_tokens, responses, retrieve};
