//! A folder of model files as one JSON document, so that a single kind of edit reaches all of them.
//!
//! Each member is a file. A safetensors file is a table of types and shapes, and its data is made up.

use std::fs;
use std::path::{Path, PathBuf};

use safetensors::{Dtype, SafeTensors};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::fixtures::read_json;

/// A larger tensor is left out of its file.
const MAX_TENSOR_BYTES: usize = 1 << 20;

pub(crate) struct Folder(TempDir);

impl Folder {
    pub(crate) fn of(document: &Value) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for (name, content) in document.as_object().into_iter().flatten() {
            if name.ends_with(".safetensors") {
                folder.write(name, weight_file(content));
            } else {
                folder.write(name, content.to_string());
            }
        }
        folder
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::write(&path, content).unwrap();
        path
    }
}

/// The document for these files of a folder.
pub(crate) fn describe(folder: &Path, names: impl IntoIterator<Item = String>) -> Value {
    let content = |name: &str| {
        if !name.ends_with(".safetensors") {
            return read_json(&folder.join(name));
        }
        let (_, header) = SafeTensors::read_metadata(&fs::read(folder.join(name)).unwrap()).unwrap();
        let entry = |name: String| {
            let info = header.info(&name).unwrap();
            (name, json!({"dtype": info.dtype, "shape": info.shape}))
        };
        header.offset_keys().into_iter().map(entry).collect()
    };
    names.into_iter().map(|name| (name.clone(), content(&name))).collect()
}

fn weight_file(table: &Value) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for (name, entry) in table.as_object().into_iter().flatten() {
        let Some(size) = size_of(entry).filter(|&size| size <= MAX_TENSOR_BYTES) else { continue };
        let start = data.len();
        // GPTQ's order of groups is refused unless it is the plain one.
        if name.ends_with("g_idx") {
            let scales = &table[name.replace("g_idx", "scales")];
            let groups = scales["shape"][0].as_u64().unwrap_or(1).min(1 << 10) as usize;
            data.extend((0..size / 4).flat_map(|col| ((col * groups / (size / 4)) as u32).to_le_bytes()));
        } else {
            // No float type reads these bytes as infinite, in any order.
            data.extend(b"\x11\x32\x23\x04\x35\x16\x27".repeat(size.div_ceil(7)));
        }
        data.resize(start + size, 0);
        let offsets = [start, start + size];
        header.insert(
            name.clone(),
            json!({"dtype": entry["dtype"], "shape": entry["shape"], "data_offsets": offsets}),
        );
    }
    let header = Value::from(header).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

fn size_of(entry: &Value) -> Option<usize> {
    let dtype: Dtype = serde_json::from_value(entry["dtype"].clone()).ok()?;
    let mut lengths = entry["shape"].as_array()?.iter();
    Some(lengths.try_fold(dtype.bitsize(), |bits, length| bits.checked_mul(length.as_u64()? as usize))? / 8)
}
