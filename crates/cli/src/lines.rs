//! Reads the lines of a text file as they come, however many there are.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use celer::Bytes;
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::files::MAX_TEXT_BYTES;
use crate::input;

/// A batch has the lines that one read of this size completes.
const BUFFER_BYTES: usize = 128 << 10;
const MAX_BATCH_LINES: usize = 1024;

pub(crate) struct Lines {
    reader: BufReader<Box<dyn Read + Send>>,
    name: PathBuf,
    /// Lines read so far.
    count: usize,
    /// It is held back until the lines before it have been given.
    error: Option<anyhow::Error>,
}

impl Lines {
    /// A file, or stdin for `-`.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let source: Box<dyn Read + Send> = if path == input::DASH {
            Box::new(std::io::stdin())
        } else {
            Box::new(File::open(path).with_context(|| format!("cannot read {}", path.display()))?)
        };
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source);
        let reader = BufReader::with_capacity(BUFFER_BYTES, Box::new(decoded) as _);
        Ok(Self { reader, name: input::name(path).into(), count: 0, error: None })
    }

    /// The number of the next line, and that line with those that have arrived after it. It waits for no others, so a
    /// program at the other end of a pipe can wait for its answer.
    pub(crate) fn next_batch(&mut self) -> Result<Option<(usize, Vec<String>)>> {
        let (first_number, mut batch) = (self.count + 1, Vec::new());
        while self.error.is_none() && batch.len() < MAX_BATCH_LINES {
            match self.read_line() {
                Ok(Some(line)) => batch.extend(line.split('\r').map(str::to_owned)),
                Ok(None) => break,
                Err(error) => self.error = Some(error),
            }
            self.count = first_number - 1 + batch.len();
            if !self.reader.buffer().contains(&b'\n') {
                break;
            }
        }
        if batch.is_empty() {
            self.error.take().map_or(Ok(None), Err)
        } else {
            Ok(Some((first_number, batch)))
        }
    }

    /// Without its line end.
    fn read_line(&mut self) -> Result<Option<String>> {
        let (number, name, mut bytes) = (self.count + 1, self.name.display(), Vec::new());
        let read = self.reader.by_ref().take(MAX_TEXT_BYTES + 1).read_until(b'\n', &mut bytes);
        let length = read.with_context(|| format!("cannot read {name}"))? as u64;
        ensure!(
            length <= MAX_TEXT_BYTES,
            "line {number} of {name} is over the limit of {}",
            Bytes(MAX_TEXT_BYTES)
        );
        bytes.pop_if(|byte| *byte == b'\n');
        bytes.pop_if(|byte| *byte == b'\r');
        let line = String::from_utf8(bytes).ok();
        let line =
            line.with_context(|| format!("line {number} of {name} is not valid text; save it as UTF-8"))?;
        Ok((length > 0).then_some(line))
    }
}
