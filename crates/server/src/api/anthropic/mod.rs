//! Anthropic's Messages API.

mod blocks;
mod request;

pub(crate) use self::request::{count_tokens, messages};
