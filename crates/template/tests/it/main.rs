//! The template crate, through its public API.

mod published;
mod template;
