//! Downloads and the cache, against a mock hub.

mod cache;
mod checksums;
mod download;
mod gguf;
mod mock;
mod names;
mod network;
mod ollama;
mod remove;
mod tokens;

use std::path::Path;

const WEIGHTS: &str = "model.safetensors";
const MODEL: [&str; 4] = ["config.json", WEIGHTS, "tokenizer.json", "tokenizer_config.json"];

fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: anyhow::Result<T>, expected: &str) {
    let message = format!("{:#}", result.unwrap_err());
    assert!(message.contains(expected), "{message:?} should contain {expected:?}");
}
