//! The tokenizer crate, through its public API.

mod tokenizer;
mod windows;
