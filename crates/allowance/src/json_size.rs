//! Says how much memory JSON takes as values, without making them. That can be forty times its size as text.

use std::io;

use serde::Serialize;
use serde_json::Value;

/// The least that the allocator gives a string.
const STRING_BYTES: usize = 32;
/// A member's key, its hash, and its place in the object's index.
const MEMBER_BYTES: usize = 48;
const CONTAINER_BYTES: usize = 64;
/// A parser starts each array and object with room for this many entries.
const FIRST_CAPACITY: usize = 4;
/// The widest that published templates indent a level.
const INDENT: usize = 4;

/// Counts of what some JSON holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct JsonSize {
    text: usize,
    /// Entries of arrays and objects.
    entries: usize,
    members: usize,
    containers: usize,
    strings: usize,
    /// The sum of all the entries' depths.
    depths: usize,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl JsonSize {
    /// For text that is malformed, it covers as much as a parser would read.
    pub fn of_text(json: &[u8]) -> Self {
        let mut size = Self::default();
        size.scan(json);
        size
    }

    pub fn of(value: &impl Serialize) -> Self {
        let mut size = Self::default();
        // Counting can't fail, and neither can writing JSON values.
        _ = serde_json::to_writer(&mut size, value);
        size
    }

    /// The bytes of a clone of the values.
    pub fn copied(&self) -> usize {
        self.text
            + self.entries * size_of::<Value>()
            + self.members * MEMBER_BYTES
            + self.containers * CONTAINER_BYTES
            + self.strings * STRING_BYTES
    }

    /// The bytes of the values as they come from the parser, with their spare capacity.
    pub fn parsed(&self) -> usize {
        self.copied() + self.containers * (FIRST_CAPACITY - 1) * (size_of::<Value>() + MEMBER_BYTES)
    }

    /// The white space that printing it with indentation adds.
    pub fn indented(&self) -> usize {
        2 * INDENT * self.depths
    }

    /// Counts the next piece of the text.
    pub fn scan(&mut self, json: &[u8]) {
        self.text += json.len();
        for &byte in json {
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'"' => {
                    self.is_in_string = !self.is_in_string;
                    self.strings += usize::from(self.is_in_string);
                }
                _ if self.is_in_string => self.is_escaped = byte == b'\\',
                b'[' | b'{' => {
                    self.containers += 1;
                    self.depth += 1;
                    self.count_entry();
                }
                b']' | b'}' => self.depth = self.depth.saturating_sub(1),
                b',' => self.count_entry(),
                b':' => self.members += 1,
                _ => {}
            }
        }
    }

    fn count_entry(&mut self) {
        self.entries += 1;
        self.depths += self.depth;
    }
}

impl io::Write for JsonSize {
    fn write(&mut self, json: &[u8]) -> io::Result<usize> {
        self.scan(json);
        Ok(json.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
