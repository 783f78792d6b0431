//! JSON files as Python writes them and editors save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use crate::wrong_file::refuse_lfs_pointer;

pub(crate) type Object = Map<String, Value>;

/// The index of a model with a hundred thousand tensors takes a fifth of this.
const MAX_BYTES: u64 = 64 << 20;

/// What Python writes for the floats that JSON has no way to spell.
const NON_FINITE_WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

pub(crate) fn read(path: &Path) -> Result<Object> {
    read_and_parse(path).with_context(|| format!("can't read {}", path.display()))
}

fn read_and_parse(path: &Path) -> Result<Object> {
    let metadata = path.metadata()?;
    ensure!(metadata.is_file(), "it is not a file");
    ensure!(metadata.len() <= MAX_BYTES, "it has {} bytes, and the limit is {MAX_BYTES}", metadata.len());
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES).read_to_end(&mut bytes)?;
    parse(&bytes)
}

/// Like [`read`], for a file that a checkpoint may lack.
pub(crate) fn read_optional(path: &Path) -> Result<Option<Object>> {
    if path.exists() { read(path).map(Some) } else { Ok(None) }
}

pub(crate) fn parse(bytes: &[u8]) -> Result<Object> {
    refuse_lfs_pointer(bytes)?;
    // A byte-order mark may say UTF-16, which PowerShell writes. The keys and values that matter are ASCII,
    // so a stray byte in some other string does no harm.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let value = serde_json::from_str(&quote_non_finite(&text)).context("it is not valid JSON")?;
    let Value::Object(object) = value else { bail!("it must hold a JSON object") };
    Ok(object)
}

/// Turns Python's `NaN` and `Infinity` into strings. That is harmless under a key that nobody reads, and
/// gives an error that names the key where a number is needed.
fn quote_non_finite(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    let mut rest = text;
    let mut in_string = false;
    let mut is_escaped = false;
    while let Some(next) = rest.chars().next() {
        if !in_string && let Some(word) = NON_FINITE_WORDS.into_iter().find(|word| rest.starts_with(word)) {
            out.extend(["\"", word, "\""]);
            rest = &rest[word.len()..];
            continue;
        }
        match next {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = in_string,
            '"' => in_string = !in_string,
            _ => {}
        }
        out.push(next);
        rest = &rest[next.len_utf8()..];
    }
    out
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn pythons_words_are_quoted_outside_strings_only() {
        let parsed = parse(br#"{"a": [-Infinity, NaN], "b": "\"NaN\\", "c": Infinity}"#).unwrap();
        let expected = json!({"a": ["-Infinity", "NaN"], "b": "\"NaN\\", "c": "Infinity"});
        assert_eq!(Value::Object(parsed), expected);
    }
}
