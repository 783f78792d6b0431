//! The chat crate, through its public API.

mod agents;
mod bounds;
mod chat;
mod declared;
mod families;
mod fixtures;
mod grammar;
mod published;
mod reply;
mod round_trip;
mod schemas;
mod template;
mod tokenizer;
