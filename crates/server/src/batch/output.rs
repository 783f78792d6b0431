//! The output file, which one run at a time may change.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;

use super::lines::{Line, Lines};
use super::row::Row;

/// More than any response has.
const MAX_ROW_BYTES: usize = 1 << 30;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(super) struct Output {
    pub(super) path: PathBuf,
    file: File,
    /// A file that was replaced stays locked, in case another run opened it just before.
    replaced: Option<File>,
}

impl Output {
    /// The lock ends with the process, however that ends.
    pub(super) fn lock(path: &Path) -> Result<Self> {
        let name = path.display();
        ensure!(path.is_file() || !path.exists(), "the output must be a regular file, which {name} is not");
        let file = OpenOptions::new().read(true).append(true).create(true).open(path);
        let file = file.with_context(|| format!("cannot write {name}"))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                bail!("another batch is writing {name}; wait for it, or choose another file")
            }
            // Some network file systems have no locks.
            Err(TryLockError::Error(error)) => {
                tracing::warn!("cannot lock {name} ({error}); run only one batch on it")
            }
        }
        Ok(Self { path: path.into(), file, replaced: None })
    }

    /// The file's lines, from the first. There are none if it plainly doesn't start with a row, however large it is.
    pub(super) fn lines(&self) -> io::Result<Option<Lines<impl BufRead + use<>>>> {
        let mut file = self.file.try_clone()?;
        file.rewind()?;
        let mut reader = BufReader::new(file);
        let first = without_mark(reader.fill_buf()?).trim_ascii_start().first();
        Ok(first.is_none_or(|&byte| byte == b'{').then(|| Lines::new(reader, MAX_ROW_BYTES)))
    }

    /// Cuts the file here if a place is given, and sees that it ends with a line end.
    pub(super) fn mend_end(&mut self, torn_at: Option<u64>) -> io::Result<()> {
        torn_at.map_or(Ok(()), |length| self.file.set_len(length))?;
        if self.file.metadata()?.len() == 0 {
            return Ok(());
        }
        let mut last = [0];
        self.file.seek(SeekFrom::End(-1))?;
        self.file.read_exact(&mut last)?;
        if last == *b"\n" { Ok(()) } else { self.file.write_all(b"\n") }
    }

    /// Replaces the file, in one step, with those of its lines that are `kept`.
    pub(super) fn retain(&mut self, kept: impl Fn(&Line) -> bool) -> io::Result<()> {
        let target = fs::canonicalize(&self.path)?;
        let mut copy = BufWriter::new(NamedTempFile::new_in(target.parent().unwrap_or(&target))?);
        let mut lines = self.lines()?.ok_or(io::ErrorKind::InvalidData)?;
        while let Some(line) = lines.next()? {
            if kept(&line) {
                copy.write_all(without_mark(&line.bytes))?;
                copy.write_all(b"\n")?;
            }
        }
        let copy = copy.into_inner()?;
        copy.as_file().set_permissions(self.file.metadata()?.permissions())?;
        copy.as_file().sync_all()?;
        // Nothing else has the copy open, so this fails only where the first lock did.
        _ = copy.as_file().try_lock();
        self.replaced = Some(std::mem::replace(&mut self.file, copy.persist(target)?));
        Ok(())
    }

    /// One write for each row, so that a kill tears at most the last.
    pub(super) fn append(&mut self, row: &Row) -> Result<()> {
        let mut line = serde_json::to_vec(row)?;
        line.push(b'\n');
        self.file.write_all(&line).with_context(|| self.cannot_write())
    }

    pub(super) fn sync(&self) -> Result<()> {
        self.file.sync_all().with_context(|| self.cannot_write())
    }

    pub(super) fn cannot_write(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}

/// An editor may have added one.
pub(super) fn without_mark(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes)
}
