//! The inputs that may come from stdin.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Result, ensure};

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

/// The text of `-p`. Only `-` reads stdin, since a script's loop may be reading its own lines from there.
pub(crate) fn prompt(given: String) -> Result<String> {
    if given != DASH {
        if is_stdin_piped() {
            tracing::info!("stdin is a pipe, and is not read; use `-p -` to take the prompt from it");
        }
        return Ok(given);
    }
    let text = read(Path::new(DASH), files::MAX_TEXT_BYTES)?;
    ensure!(!text.trim().is_empty(), "stdin holds no prompt");
    // The line end that closes the last line is no part of the text.
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}

fn is_stdin_piped() -> bool {
    let metadata = std::io::stdin().as_fd().try_clone_to_owned().and_then(|fd| File::from(fd).metadata());
    metadata.is_ok_and(|metadata| metadata.file_type().is_fifo())
}
