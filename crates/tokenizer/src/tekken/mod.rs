//! Mistral's `tekken.json`, read as [mistral-common](https://github.com/mistralai/mistral-common) reads it.
//!
//! The first ids are the special tokens. The others are byte strings, in the order in which BPE merges them.

mod convert;
mod settings;

pub(crate) use convert::convert;
pub use settings::{ReasoningEfforts, Settings};

const BOS: &str = "<s>";

/// What another model's `tokenizer_config.json` would say.
pub(crate) const NAMED_TOKENS: [(&str, &str); 4] =
    [("bos_token", BOS), ("eos_token", "</s>"), ("unk_token", "<unk>"), ("pad_token", "<pad>")];
