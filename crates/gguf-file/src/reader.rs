//! Walks through a header, and never past the end of its file.

use std::fs::File;
use std::io::{BufReader, Read};

use anyhow::{Context, Result, ensure};

/// The largest vocabularies take a twentieth of this.
const MAX_HEADER_BYTES: u64 = 256 << 20;
/// Of a key or a tensor. ggml allows a tensor's name 64.
const MAX_NAME_BYTES: u64 = 1024;

pub(crate) const AGAIN: &str = "download it again";

pub(crate) struct Reader<'a> {
    input: BufReader<&'a File>,
    pub(crate) position: u64,
    size: u64,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(file: &'a File, size: u64) -> Self {
        Self { input: BufReader::new(file), position: 0, size }
    }

    /// Fails unless the header has room for `count` more items of at least `bytes` each.
    pub(crate) fn expect(&self, count: u64, bytes: u64) -> Result<()> {
        let (end, size) = (count.saturating_mul(bytes).saturating_add(self.position), self.size);
        ensure!(
            end <= size,
            "it is damaged or cut short: it has {size} bytes, and its header needs {end}; {AGAIN}"
        );
        ensure!(end <= MAX_HEADER_BYTES, "its header is over the limit of {MAX_HEADER_BYTES} bytes; {AGAIN}");
        Ok(())
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.expect(bytes.len() as u64, 1)?;
        self.position += bytes.len() as u64;
        Ok(self.input.read_exact(bytes)?)
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    pub(crate) fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub(crate) fn name(&mut self) -> Result<String> {
        let length = self.u64()?;
        ensure!(
            length <= MAX_NAME_BYTES,
            "its header is damaged, as it has a name of {length} bytes; {AGAIN}"
        );
        let mut bytes = vec![0; length as usize];
        self.fill(&mut bytes)?;
        let name = String::from_utf8(bytes).ok().filter(|name| !name.contains(char::is_control));
        name.with_context(|| format!("its header is damaged, as it has a name that is not text; {AGAIN}"))
    }

    pub(crate) fn skip(&mut self, count: u64, bytes: u64) -> Result<()> {
        self.expect(count, bytes)?;
        self.position += count * bytes;
        Ok(self.input.seek_relative((count * bytes) as i64)?)
    }
}
