//! Splits a file into lines of bounded length, whichever system saved it.

use std::io::{self, BufRead};

pub(super) struct Lines<R> {
    reader: R,
    max_bytes: usize,
    count: u64,
    /// Bytes read.
    position: u64,
    /// The last line ended with `\r`, so a `\n` now would be part of that line's end.
    is_after_return: bool,
}

pub(super) struct Line {
    /// It counts from 1.
    pub(super) number: u64,
    /// Where it starts in the file.
    pub(super) offset: u64,
    /// Without its end, and with no more than the limit allows.
    pub(super) bytes: Vec<u8>,
    pub(super) is_too_long: bool,
}

impl<R: BufRead> Lines<R> {
    pub(super) fn new(reader: R, max_bytes: usize) -> Self {
        Self { reader, max_bytes, count: 0, position: 0, is_after_return: false }
    }

    /// The next line that is not blank.
    pub(super) fn next(&mut self) -> io::Result<Option<Line>> {
        loop {
            match self.read_line()? {
                Some(line) if line.bytes.trim_ascii().is_empty() && !line.is_too_long => {}
                line => return Ok(line),
            }
        }
    }

    fn read_line(&mut self) -> io::Result<Option<Line>> {
        if std::mem::take(&mut self.is_after_return) && self.reader.fill_buf()?.starts_with(b"\n") {
            self.consume(1);
        }
        self.count += 1;
        let mut line =
            Line { number: self.count, offset: self.position, bytes: Vec::new(), is_too_long: false };
        loop {
            let buffer = self.reader.fill_buf()?;
            if buffer.is_empty() {
                return Ok((!line.bytes.is_empty()).then_some(line));
            }
            let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let (length, room) = (end.unwrap_or(buffer.len()), self.max_bytes - line.bytes.len());
            line.bytes.extend_from_slice(&buffer[..length.min(room)]);
            line.is_too_long |= length > room;
            if let Some(end) = end {
                self.is_after_return = buffer[end] == b'\r';
                self.consume(end + 1);
                return Ok(Some(line));
            }
            self.consume(length);
        }
    }

    fn consume(&mut self, bytes: usize) {
        self.reader.consume(bytes);
        self.position += bytes as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_end_counts_once_and_a_long_line_is_cut() {
        let mut lines = Lines::new(io::BufReader::with_capacity(2, &b"a\r\n \r\nb\rtoo long\nc"[..]), 3);
        let read = std::iter::from_fn(|| lines.next().unwrap());
        let read = read
            .map(|line| (line.number, line.offset, String::from_utf8(line.bytes).unwrap(), line.is_too_long));
        let expected = [(1, 0, "a", false), (3, 6, "b", false), (4, 8, "too", true), (5, 17, "c", false)];
        assert!(read.eq(expected.map(|(number, offset, text, is_cut)| (
            number,
            offset,
            text.to_owned(),
            is_cut
        ))));
    }
}
