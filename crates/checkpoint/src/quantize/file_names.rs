//! The files that a quantized copy consists of.

pub(super) use crate::checkpoint::CONFIG;
use crate::files::{HEAD_FILE, INDEX};
use crate::pipeline::{MODULES_FILE, SETTINGS_FILE, WEIGHTS_FILE};

/// How the names start of the files that are copied as they are.
const COMPANIONS: [&str; 18] = [
    "LICENSE",
    "NOTICE",
    "added_tokens.json",
    "chat_template",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tekken.json",
    "tiktoken.model",
    "tokenizer",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
    // Those of sentence-transformers.
    MODULES_FILE,
    SETTINGS_FILE,
    "sentence_",
];

pub(super) fn is_companion(name: &str) -> bool {
    COMPANIONS.iter().any(|start| name.starts_with(start))
}

/// Whether a file is copied from the folder of one of a pipeline's steps.
pub(super) fn is_in_subfolder(name: &str) -> bool {
    [CONFIG, WEIGHTS_FILE].contains(&name)
}

/// The name of one of `count` weight files, which are numbered from one.
pub(super) fn shard_name(number: usize, count: usize) -> String {
    if count == 1 {
        "model.safetensors".to_owned()
    } else {
        format!("model-{number:05}-of-{count:05}.safetensors")
    }
}

/// Whether an unfinished copy may have a file of this name.
pub(super) fn is_written_before_config(name: &str) -> bool {
    let is_shard = name.starts_with("model") && name.ends_with(".safetensors");
    is_shard || name == INDEX || name == HEAD_FILE || is_companion(name)
}
