//! The hash in a file's ETag, which also names its blob: a SHA-256 for a large file, a Git hash for a small one.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::repo::is_hex;

pub(crate) const CHUNK_BYTES: usize = 1 << 20;

/// Hashes the bytes that are written to it, to compare them with an ETag.
pub(crate) struct Checksum<'a> {
    etag: &'a str,
    /// `None` if the ETag is no hash, as a mirror's may not be.
    hash: Option<Context>,
}

impl<'a> Checksum<'a> {
    pub(crate) fn new(etag: &'a str, size: u64) -> Self {
        let hash = if is_hex(etag, 64) {
            Some(Context::new(&SHA256))
        } else if is_hex(etag, 40) {
            let mut git = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
            git.update(format!("blob {size}\0").as_bytes());
            Some(git)
        } else {
            None
        };
        Self { etag, hash }
    }

    pub(crate) fn can_tell(&self) -> bool {
        self.hash.is_some()
    }

    pub(crate) fn update(&mut self, bytes: &[u8]) {
        if let Some(hash) = &mut self.hash {
            hash.update(bytes);
        }
    }

    pub(crate) fn update_from(&mut self, reader: impl Read) -> io::Result<()> {
        io::copy(&mut BufReader::with_capacity(CHUNK_BYTES, reader), self).map(drop)
    }

    pub(crate) fn matches(self) -> bool {
        self.hash.is_none_or(|hash| {
            let hex: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
            hex.eq_ignore_ascii_case(self.etag)
        })
    }
}

impl Write for Checksum<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Whether the file at `path` can be read, and has this size and this hash.
pub(crate) fn is_intact(path: &Path, etag: &str, size: u64) -> bool {
    let mut checksum = Checksum::new(etag, size);
    path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() == size)
        && File::open(path).and_then(|file| checksum.update_from(file)).is_ok()
        && checksum.matches()
}
