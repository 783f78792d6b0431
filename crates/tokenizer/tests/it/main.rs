//! The tokenizer crate, through its public API.

mod tekken;
mod tokenizer;
mod windows;
