//! The inputs that may come from stdin.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Result, ensure};
use celer::Bytes;

use crate::files;

pub(crate) const DASH: &str = "-";

/// A text file, or stdin for `-`.
pub(crate) fn read(path: &Path, limit: u64) -> Result<String> {
    if path == DASH {
        files::decode(std::io::stdin(), name(path), limit)
    } else {
        files::read_file(path, limit)
    }
}

/// What messages call it.
pub(crate) fn name(path: &Path) -> &Path {
    if path == DASH { Path::new("stdin") } else { path }
}

/// The text of `-p`.
pub(crate) fn prompt(given: String) -> Result<String> {
    if given != DASH {
        return Ok(given);
    }
    let text = without_last_line_end(read(Path::new(DASH), files::MAX_TEXT_BYTES)?);
    ensure!(!text.trim().is_empty(), "stdin holds no prompt");
    Ok(text)
}

/// The texts of `-f`, which share one limit.
pub(crate) fn prompt_files(paths: &[PathBuf]) -> Result<Vec<String>> {
    let (mut texts, mut total) = (Vec::new(), 0);
    for path in paths {
        let text = prompt_part(path)?;
        ensure!(!text.trim().is_empty(), "{} is empty", name(path).display());
        total += text.len() as u64;
        ensure!(
            total <= files::MAX_TEXT_BYTES,
            "the files are over the limit of {}",
            Bytes(files::MAX_TEXT_BYTES)
        );
        texts.push(text);
    }
    Ok(texts)
}

/// All of stdin, or nothing if it is blank.
pub(crate) fn piped_prompt() -> Result<String> {
    /// Some programs leave their children a pipe that they never write to or close.
    const PATIENCE: Duration = Duration::from_secs(3);
    let (_is_reading, done) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if done.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            tracing::info!("waiting for stdin to end; if nothing is piped in, add </dev/null");
        }
    });
    prompt_part(Path::new(DASH)).map(|text| if text.trim().is_empty() { String::new() } else { text })
}

fn prompt_part(path: &Path) -> Result<String> {
    let text = read(path, files::MAX_TEXT_BYTES)?;
    ensure!(!text.contains('\0'), "{} is binary, and not text", name(path).display());
    Ok(without_last_line_end(text))
}

/// The line end that closes the last line is no part of the text.
fn without_last_line_end(mut text: String) -> String {
    if text.ends_with('\n') {
        text.pop();
    }
    text
}

pub(crate) fn is_stdin_piped() -> bool {
    let metadata = std::io::stdin().as_fd().try_clone_to_owned().and_then(|fd| File::from(fd).metadata());
    metadata.is_ok_and(|metadata| metadata.file_type().is_fifo())
}
