//! A small GGUF file in memory.

use std::path::Path;

use celer_gguf_file::Gguf;
use serde_json::{Map, Value};

use crate::{Tensor, unpack};

const VERSION: u32 = 3;
const ALIGNMENT: usize = 32;

/// GGUF's numbers for the types of a value.
const U32: u32 = 4;
const F32: u32 = 6;
const BOOL: u32 = 7;
const TEXT: u32 = 8;
const LIST: u32 = 9;
const U64: u32 = 10;
const I64: u32 = 11;

#[derive(Clone, Debug, Default)]
pub struct GgufFile {
    /// Each is written with the usual type for its kind of JSON value.
    pub keys: Map<String, Value>,
    pub tensors: Vec<Tensor>,
}

impl GgufFile {
    pub fn read(path: &Path) -> Self {
        let Gguf { metadata, tensors } = Gguf::open(path).unwrap();
        let keys = metadata.keys().map(|key| (key.to_owned(), metadata.get(key).unwrap())).collect();
        Self { keys, tensors: tensors.iter().map(Tensor::read).collect() }
    }

    /// One of the files of a reference case.
    pub fn of_case(case: &str, file: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self::read(&unpack(case, folder.path()).with_file_name(file))
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> &mut Self {
        self.keys.insert(key.into(), value.into());
        self
    }

    pub fn tensor(&mut self, name: &str) -> &mut Tensor {
        self.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap()
    }

    pub fn take_tensor(&mut self, name: &str) -> Option<Tensor> {
        self.tensors.extract_if(.., |tensor| tensor.name == name).next()
    }

    /// Replaces a piece of each key and of each tensor's name.
    pub fn respell(&mut self, from: &str, to: &str) -> &mut Self {
        self.keys = self.keys.iter().map(|(key, value)| (key.replace(from, to), value.clone())).collect();
        self.tensors.iter_mut().for_each(|tensor| tensor.name = tensor.name.replace(from, to));
        self
    }

    /// All that comes before the tensors' data.
    pub fn header(&self) -> Vec<u8> {
        let mut out = [*b"GGUF", VERSION.to_le_bytes()].concat();
        push_count(self.tensors.len(), &mut out);
        push_count(self.keys.len(), &mut out);
        for (key, value) in &self.keys {
            push_text(key, &mut out);
            out.extend(type_of(value).to_le_bytes());
            push_value(value, type_of(value), &mut out);
        }
        let mut offset = 0;
        for tensor in &self.tensors {
            push_text(&tensor.name, &mut out);
            out.extend((tensor.shape.len() as u32).to_le_bytes());
            tensor.shape.iter().rev().for_each(|&length| push_count(length, &mut out));
            out.extend(tensor.type_number.to_le_bytes());
            push_count(offset, &mut out);
            offset += tensor.data.len().next_multiple_of(ALIGNMENT);
        }
        out
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = self.header();
        for tensor in &self.tensors {
            out.resize(out.len().next_multiple_of(ALIGNMENT), 0);
            out.extend(&tensor.data);
        }
        out
    }
}

fn type_of(value: &Value) -> u32 {
    match value {
        Value::Bool(_) => BOOL,
        Value::Array(_) => LIST,
        Value::Number(number) => match number.as_u64() {
            Some(whole) if whole <= u32::MAX.into() => U32,
            Some(_) => U64,
            None if number.is_i64() => I64,
            None => F32,
        },
        _ => TEXT,
    }
}

fn push_value(value: &Value, kind: u32, out: &mut Vec<u8>) {
    let whole = value.as_u64().or(value.as_i64().map(i64::cast_unsigned)).unwrap_or_default();
    match kind {
        U32 => out.extend((whole as u32).to_le_bytes()),
        U64 | I64 => out.extend(whole.to_le_bytes()),
        F32 => out.extend((value.as_f64().unwrap_or_default() as f32).to_le_bytes()),
        BOOL => out.push(u8::from(value == true)),
        LIST => {
            let items = value.as_array().map_or(&[][..], Vec::as_slice);
            // The wider types have the higher numbers.
            let item_kind = items.iter().map(type_of).max().unwrap_or(U32);
            out.extend(item_kind.to_le_bytes());
            push_count(items.len(), out);
            items.iter().for_each(|item| push_value(item, item_kind, out));
        }
        _ => push_text(value.as_str().unwrap_or_default(), out),
    }
}

fn push_count(count: usize, out: &mut Vec<u8>) {
    out.extend((count as u64).to_le_bytes());
}

fn push_text(text: &str, out: &mut Vec<u8>) {
    push_count(text.len(), out);
    out.extend(text.as_bytes());
}
