//! The chat crate, through its public API.

mod fixtures;
mod published;
mod template;
mod tokenizer;
