//! Reads a model's text and JSON files as people and Python really save them.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

/// Several times the largest published `tokenizer.json`.
const MAX_FILE_BYTES: u64 = 256 << 20;

/// The file's bytes, or `None` if there is no such file.
pub(crate) fn read_bytes(path: &Path) -> Result<Option<Vec<u8>>> {
    let failed = || format!("cannot read {}", path.display());
    let size = match std::fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other.with_context(failed)?.len(),
    };
    ensure!(size <= MAX_FILE_BYTES, "{} is {size} bytes, over the limit of {MAX_FILE_BYTES}", path.display());
    // A pipe or a device has no size to go by.
    let mut bytes = Vec::with_capacity(size as usize);
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .with_context(failed)?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "{} is over the limit of {MAX_FILE_BYTES} bytes",
        path.display()
    );
    ensure!(
        !bytes.starts_with(b"version https://git-lfs"),
        "{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
        path.display()
    );
    Ok(Some(bytes))
}

/// The file's text, or `None` if there is no such file. It may be UTF-8, or UTF-16 with a byte-order mark, which is
/// what Windows PowerShell's `>` writes.
pub fn read_text(path: &Path) -> Result<Option<String>> {
    let Some(bytes) = read_bytes(path)? else { return Ok(None) };
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "{} is not valid text; save it as UTF-8", path.display());
    Ok(Some(text.into_owned()))
}

/// The JSON object in a file, which is empty if there is no such file.
pub fn read_object(path: &Path) -> Result<Map<String, Value>> {
    let Some(text) = read_text(path)? else { return Ok(Map::new()) };
    let value = serde_json::from_str(&text)
        .or_else(|error| serde_json::from_str(&null_non_finite(&text)).map_err(|_| error))
        .with_context(|| format!("{} is not valid JSON", path.display()))?;
    let Value::Object(object) = value else { bail!("{} must hold a JSON object", path.display()) };
    Ok(object)
}

/// Replaces the non-finite numbers that Python writes, and JSON lacks, with `null`.
fn null_non_finite(mut json: &str) -> String {
    let mut clean = String::with_capacity(json.len());
    let mut quoted = false;
    let mut escaped = false;
    while let Some(c) = json.chars().next() {
        let after_word = ["-Infinity", "Infinity", "NaN"].iter().find_map(|word| json.strip_prefix(word));
        if !quoted && let Some(rest) = after_word {
            clean.push_str("null");
            json = rest;
            continue;
        }
        quoted ^= c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
        clean.push(c);
        json = &json[c.len_utf8()..];
    }
    clean
}

/// Keeps a library's panic on a stranger's file from ending the program, and blames the panic on `what`.
/// The `work` must leave nothing shared half changed.
pub fn contain<T>(what: &str, work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| anyhow!("{what} is damaged; fetch it again"))
}
