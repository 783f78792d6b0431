//! The repository's own test data, which the samples are made from.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use celer_chat::Chat;
use celer_text_fixtures::families::{FAMILIES, family, tokenizers};
use celer_tokenizer::Tokenizer;
use serde_json::Value;

/// The markup of every dialect is a special token in it.
pub(crate) static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| tokenizers()[0].clone());
/// One for each tool-call dialect.
pub(crate) static CHATS: LazyLock<[Chat; FAMILIES.len()]> =
    LazyLock::new(|| FAMILIES.map(|(name, _)| family(name, &TOKENIZER)));

/// A path from the repository's root.
pub(crate) fn path(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(relative)
}

pub(crate) fn tiny(case: &str) -> PathBuf {
    path("testdata/oracle/tiny").join(case)
}

/// The names in a folder, sorted.
pub(crate) fn names(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

pub(crate) fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}
