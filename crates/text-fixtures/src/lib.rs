//! Small tokenizers and model folders for the tests of the crates that handle text. It never ships.

pub mod families;
pub mod published;
pub mod tekken;

use std::path::{Path, PathBuf};

use celer_tokenizer::Tokenizer;
use serde_json::{Value, json};
use tempfile::TempDir;

/// A path from the repository's root.
pub fn path(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(relative)
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub fn folder(files: &[(&str, &str)]) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = dir.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }
    dir
}

pub fn load(tokenizer: &Value, config: &Value) -> Tokenizer {
    let files =
        [("tokenizer.json", &*tokenizer.to_string()), ("tokenizer_config.json", &*config.to_string())];
    Tokenizer::load(folder(&files)).unwrap()
}

/// The reference checkpoints' 320-token byte-level tokenizer, with more added tokens.
pub fn byte_level_json(special: &[&str], plain: &[&str]) -> Value {
    let mut tokenizer = read_json(&path("testdata/oracle/tiny/llama/tokenizer.json"));
    let first = tokenizer["model"]["vocab"].as_object().unwrap().len();
    let added = special.iter().chain(plain).enumerate().map(|(index, content)| {
        json!({"id": first + index, "content": content, "special": index < special.len(),
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    tokenizer["added_tokens"].as_array_mut().unwrap().extend(added);
    tokenizer
}

pub fn byte_level(special: &[&str], plain: &[&str]) -> Tokenizer {
    load(&byte_level_json(special, plain), &json!({"eos_token": "<|im_end|>"}))
}

/// A tokenizer shaped like Llama 2's: a space before the text, byte fallback and a BOS.
pub fn metaspace_json() -> Value {
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let pieces =
        ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁ab"].map(String::from).into_iter().chain(bytes);
    let vocab: serde_json::Map<_, _> = pieces.zip((0..).map(Value::from)).collect();
    let sequence = json!({"Sequence": {"id": "A", "type_id": 0}});
    json!({
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "post_processor": {"type": "TemplateProcessing", "pair": [sequence],
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, sequence],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
            {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
        "model": {"type": "BPE", "vocab": vocab, "merges": ["▁ a", "▁a b"], "byte_fallback": true},
    })
}

pub fn metaspace() -> Tokenizer {
    load(&metaspace_json(), &json!({"tokenizer_class": "LlamaTokenizerFast"}))
}

#[track_caller]
pub fn assert_fails<T>(result: anyhow::Result<T>, expected: &str) {
    let message = format!("{:#}", result.err().expect("it should fail"));
    assert!(message.contains(expected), "{message:?} should contain {expected:?}");
}
