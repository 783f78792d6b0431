//! The tools crate, through its public API.
//!
//! The tests get their readers and grammars from a `Chat`, as every caller does.

mod bounds;
mod declared;
mod grammar;
mod published;
mod reply;
mod round_trip;
mod schemas;
mod turns;
