//! Anthropic's Messages API.

mod blocks;
mod request;
mod turns;

pub(crate) use self::request::{count_tokens, messages};
