//! One [safetensors](https://github.com/huggingface/safetensors) file, and the tensors in it.
//!
//! A file is the length of its header, then the header in JSON, and then the data of every tensor.

use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use celer_core::DType;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::mapped::{Mapped, Resident};
use super::stored;
use crate::wrong_file::refuse_lfs_pointer;

/// The header's length is a little-endian number of this many bytes.
const LENGTH_BYTES: usize = 8;
/// This much of a file's start is enough to tell a Git LFS pointer.
const START_BYTES: usize = 64;
/// This is the format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A stored tensor. Cloning shares the file.
#[derive(Clone)]
pub(crate) struct Tensor {
    /// Its name as the file spells it.
    pub(crate) name: Arc<str>,
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    pub(super) path: Arc<Path>,
    file: Mapped,
    bytes: Range<usize>,
}

impl Tensor {
    /// Appends some rows of `row_bytes` each to `out`.
    pub(crate) fn append_rows(&self, rows: &Range<usize>, row_bytes: usize, out: &mut Vec<u8>) {
        let start = self.bytes.start + rows.start * row_bytes;
        self.file.append(start..start + rows.len() * row_bytes, out);
    }

    /// All the data, for layouts in which a row's values lie far apart.
    pub(crate) fn bytes(&self) -> &[u8] {
        self.file.span(self.bytes.clone())
    }

    pub(crate) fn float_type(&self) -> Result<DType> {
        match self.dtype {
            Dtype::F32 => Ok(DType::F32),
            Dtype::F16 => Ok(DType::F16),
            Dtype::BF16 => Ok(DType::Bf16),
            other => Err(anyhow!("{self} has the type {other}, where F32, F16 or BF16 is needed")),
        }
    }

    pub(crate) fn expect_type(&self, allowed: &[Dtype]) -> Result<()> {
        ensure!(allowed.contains(&self.dtype), "{self} has the type {}, not {}", self.dtype, allowed[0]);
        Ok(())
    }

    pub(crate) fn expect_shape(&self, expected: &[usize]) -> Result<()> {
        stored::expect_shape(self, &self.shape, expected)
    }

    pub(crate) fn mismatch(&self, expected: &[usize]) -> anyhow::Error {
        stored::mismatch(self, &self.shape, expected)
    }

    /// The length of the last axis.
    pub(crate) fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the tensor `{}` in {}", self.name, self.path.file_name().unwrap_or_default().display())
    }
}

/// The tensors of one file, each checked to lie within it.
pub(super) fn read_file(path: &Path, resident: &Arc<Resident>) -> Result<Vec<Tensor>> {
    parse(path, resident).with_context(|| format!("can't read {}", path.display()))
}

fn parse(path: &Path, resident: &Arc<Resident>) -> Result<Vec<Tensor>> {
    const AGAIN: &str = "download it again";
    let metadata = path.metadata()?;
    let size = usize::try_from(metadata.len())?;
    ensure!(metadata.is_file(), "it is not a file");
    ensure!(size >= LENGTH_BYTES, "it is cut short, at {size} bytes; {AGAIN}");
    let file = Mapped::new(&File::open(path)?, resident)?;
    let mut start = Vec::new();
    file.append(0..size.min(START_BYTES), &mut start);
    refuse_lfs_pointer(&start)?;

    let header_bytes = u64::from_le_bytes(start.as_chunks().0[0]);
    ensure!(
        header_bytes <= MAX_HEADER_BYTES,
        "it is not a safetensors file, as it claims a header of {header_bytes} bytes; {AGAIN}"
    );
    let data_start = LENGTH_BYTES + header_bytes as usize;
    ensure!(data_start <= size, "it is cut short within its header, at {size} bytes; {AGAIN}");
    let mut header = Vec::new();
    file.append(LENGTH_BYTES..data_start, &mut header);
    // This also checks that the tensors follow one another, and that each has the size of its shape.
    let header: Metadata = serde_json::from_slice(&header)
        .map_err(|error| anyhow!("its header is damaged ({error}); {AGAIN}"))?;
    let needed = data_start.saturating_add(header.data_len());
    ensure!(needed <= size, "it is cut short, at {size} of {needed} bytes; {AGAIN}");
    ensure!(needed == size, "it has {size} bytes, but its header accounts for {needed}; {AGAIN}");

    let path: Arc<Path> = path.into();
    let tensors = header.tensors().into_iter().map(|(name, info)| Tensor {
        name: name.into(),
        dtype: info.dtype,
        shape: info.shape.clone(),
        path: path.clone(),
        file: file.clone(),
        bytes: data_start + info.data_offsets.0..data_start + info.data_offsets.1,
    });
    Ok(tensors.collect())
}
