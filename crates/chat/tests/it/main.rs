//! The chat crate, through its public API.

mod chat;
mod families;
mod fixtures;
mod grammar;
mod published;
mod reply;
mod template;
mod tokenizer;
