//! JSON files as Python writes them and editors save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::wrong_file::refuse_lfs_pointer;

pub(crate) type Object = Map<String, Value>;

/// The index of a model with a hundred thousand tensors takes a fifth of this.
const MAX_BYTES: u64 = 64 << 20;

/// What Python writes for the floats that JSON has no way to spell.
const NON_FINITE_WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

pub(crate) fn read(path: &Path) -> Result<Object> {
    read_bytes(path).and_then(|bytes| parse(&bytes)).with_context(|| format!("can't read {}", path.display()))
}

/// Like [`read`], for a file that does not hold an object.
pub(crate) fn read_as<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let value = read_bytes(path).and_then(|bytes| parse_value(&bytes));
    value
        .and_then(|value| Ok(T::deserialize(value)?))
        .with_context(|| format!("can't read {}", path.display()))
}

fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let metadata = path.metadata()?;
    ensure!(metadata.is_file(), "it is not a file");
    ensure!(metadata.len() <= MAX_BYTES, "it has {} bytes, and the limit is {MAX_BYTES}", metadata.len());
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Like [`read`], for a file that a checkpoint may lack.
pub(crate) fn read_optional(path: &Path) -> Result<Option<Object>> {
    if path.exists() { read(path).map(Some) } else { Ok(None) }
}

pub(crate) fn parse(bytes: &[u8]) -> Result<Object> {
    let Value::Object(object) = parse_value(bytes)? else { bail!("it must hold a JSON object") };
    Ok(object)
}

fn parse_value(bytes: &[u8]) -> Result<Value> {
    refuse_lfs_pointer(bytes)?;
    // A byte-order mark may say UTF-16, which PowerShell writes. The keys and values that matter are ASCII,
    // so a stray byte in some other string does no harm.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    serde_json::from_str(&quote_non_finite(&text)).context("it is not valid JSON")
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
