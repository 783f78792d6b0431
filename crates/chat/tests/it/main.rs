//! The chat crate, through its public API.

mod agents;
mod bounds;
mod chat;
mod pictures;
mod published;
mod tekken;
