//! The translations: each API's requests into jobs, and deltas into its replies.

pub(crate) mod anthropic;
mod content;
mod conversation;
mod embed;
mod format;
mod infill;
pub(crate) mod llama;
mod logprobs;
pub(crate) mod models;
pub(crate) mod ollama;
pub(crate) mod openai;
mod prompt;
pub(crate) mod rerank;
mod sampling;
mod sealed;
mod unsupported;
