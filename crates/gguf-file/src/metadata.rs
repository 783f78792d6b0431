//! A file's keys, whose values are read when they are asked for.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::reader::{AGAIN, Reader};

/// The most items in a list that is read as a setting. Only a vocabulary's lists are longer.
const MAX_SETTING_ITEMS: usize = 1 << 14;
/// A text starts with its length, in this many bytes.
const LENGTH_BYTES: usize = 8;
/// The type number of a list, which the type number of its items follows.
const LIST: u32 = 9;

/// The type of a value, or of a list's items. A number has this many bytes.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Unsigned(usize),
    Signed(usize),
    Float(usize),
    Bool,
    Text,
}

struct Entry {
    kind: Kind,
    /// How many items it has, if it is a list.
    items: Option<usize>,
    bytes: Range<u64>,
}

pub struct Metadata {
    entries: BTreeMap<String, Entry>,
    file: Arc<File>,
}

/// A list of texts, as the file has it.
pub struct Texts(Vec<u8>);

impl Metadata {
    pub(crate) fn read(reader: &mut Reader, count: u64, file: Arc<File>) -> Result<Self> {
        let mut entries = BTreeMap::new();
        for _ in 0..count {
            let key = reader.name()?;
            ensure!(!entries.contains_key(&key), "its header has the key `{key}` twice; {AGAIN}");
            let entry = Entry::read(reader).with_context(|| format!("at its key `{key}`"))?;
            entries.insert(key, entry);
        }
        Ok(Self { entries, file })
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    /// A value that must be there.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.with_context(|| format!("the file has no `{key}`"))
    }

    /// One value, or a short list.
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(entry) = self.entries.get(key) else { return Ok(None) };
        let items = entry.items.unwrap_or(1);
        ensure!(
            items <= MAX_SETTING_ITEMS,
            "the file's `{key}` has {items} items, and the limit is {MAX_SETTING_ITEMS}"
        );
        let bytes = self.bytes_of(entry)?;
        let mut values = match entry.kind.bytes() {
            Some(size) => Vec::from_iter(bytes.chunks(size).map(|bytes| entry.kind.decode(bytes))),
            None => Texts(bytes).iter().map(Value::from).collect(),
        };
        let value = if entry.items.is_some() { values.into() } else { values.pop().unwrap_or_default() };
        T::deserialize(value).map(Some).with_context(|| format!("the file's `{key}` is not valid"))
    }

    /// A list of texts of any length, which must be there.
    pub fn texts(&self, key: &str) -> Result<Texts> {
        let entry = self.entries.get(key).with_context(|| format!("the file has no `{key}`"))?;
        ensure!(
            entry.kind == Kind::Text && entry.items.is_some(),
            "the file's `{key}` is not a list of texts"
        );
        self.bytes_of(entry).map(Texts)
    }

    /// The first `count` of a list of numbers, which must have that many.
    pub fn numbers(&self, key: &str, count: usize) -> Result<Option<Vec<f32>>> {
        let Some(entry) = self.entries.get(key) else { return Ok(None) };
        let size = entry.kind.bytes().filter(|_| entry.items.is_some_and(|items| items >= count));
        let size = size.with_context(|| format!("the file's `{key}` is not a list of {count} numbers"))?;
        let number = |bytes| entry.kind.decode(bytes).as_f64().unwrap_or_default() as f32;
        let bytes = self.bytes_of(entry)?;
        Ok(Some(bytes.chunks(size).take(count).map(number).collect()))
    }

    /// A list of bytes of any length.
    pub fn bytes(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let Some(entry) = self.entries.get(key) else { return Ok(None) };
        ensure!(entry.kind.bytes() == Some(1), "the file's `{key}` is not a list of bytes");
        self.bytes_of(entry).map(Some)
    }

    fn bytes_of(&self, entry: &Entry) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (entry.bytes.end - entry.bytes.start) as usize];
        self.file.read_exact_at(&mut bytes, entry.bytes.start)?;
        Ok(bytes)
    }
}

impl Entry {
    fn read(reader: &mut Reader) -> Result<Self> {
        let (kind, items) = match reader.u32()? {
            LIST => (Kind::numbered(reader.u32()?)?, Some(reader.u64()?)),
            number => (Kind::numbered(number)?, None),
        };
        let (start, count) = (reader.position, items.unwrap_or(1));
        if let Some(size) = kind.bytes() {
            reader.skip(count, size as u64)?;
        } else {
            reader.expect(count, LENGTH_BYTES as u64)?;
            for _ in 0..count {
                let length = reader.u64()?;
                reader.skip(length, 1)?;
            }
        }
        Ok(Self { kind, items: items.map(|items| items as usize), bytes: start..reader.position })
    }
}

impl Kind {
    fn numbered(number: u32) -> Result<Self> {
        Ok(match number {
            0 => Self::Unsigned(1),
            1 => Self::Signed(1),
            2 => Self::Unsigned(2),
            3 => Self::Signed(2),
            4 => Self::Unsigned(4),
            5 => Self::Signed(4),
            6 => Self::Float(4),
            7 => Self::Bool,
            8 => Self::Text,
            10 => Self::Unsigned(8),
            11 => Self::Signed(8),
            12 => Self::Float(8),
            _ => bail!("a value has the type number {number}, which is unknown; {AGAIN}"),
        })
    }

    /// The size of one, unless it is a text.
    fn bytes(self) -> Option<usize> {
        match self {
            Self::Unsigned(bytes) | Self::Signed(bytes) | Self::Float(bytes) => Some(bytes),
            Self::Bool => Some(1),
            Self::Text => None,
        }
    }

    /// The value of anything but a text. A float that is not finite becomes null.
    fn decode(self, bytes: &[u8]) -> Value {
        let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        let spare_bits = u64::BITS as usize - 8 * bytes.len();
        match self {
            Self::Signed(_) => ((bits << spare_bits).cast_signed() >> spare_bits).into(),
            Self::Float(4) => f32::from_bits(bits as u32).into(),
            Self::Float(_) => f64::from_bits(bits).into(),
            Self::Bool => (bits != 0).into(),
            Self::Unsigned(_) | Self::Text => bits.into(),
        }
    }
}

impl Texts {
    /// Broken UTF-8 becomes U+FFFD.
    pub fn iter(&self) -> impl Iterator<Item = Cow<'_, str>> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let (length, after_length) = rest.split_first_chunk::<LENGTH_BYTES>()?;
            let text;
            (text, rest) = after_length.split_at_checked(u64::from_le_bytes(*length) as usize)?;
            Some(String::from_utf8_lossy(text))
        })
    }
}
