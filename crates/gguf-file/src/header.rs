//! The header of one file: its magic and version, its metadata, and the list of its tensors.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use crate::metadata::Metadata;
use crate::reader::{AGAIN, Reader};
use crate::tensor::StoredTensor;
use crate::unreadable;

pub(crate) const MAGIC: &[u8; 4] = b"GGUF";

/// Both limits are many times what any published file has.
const MAX_KEYS: u64 = 1 << 12;
const MAX_TENSORS: u64 = 1 << 16;
const USUAL_ALIGNMENT: u32 = 32;

pub(crate) struct Header {
    pub(crate) metadata: Metadata,
    pub(crate) tensors: Vec<StoredTensor>,
}

impl Header {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        Self::parse(path.into()).with_context(|| unreadable(path))
    }

    fn parse(path: Arc<Path>) -> Result<Self> {
        ensure!(path.metadata()?.is_file(), "it is not a file");
        let file = Arc::new(File::open(&path)?);
        let size = file.metadata()?.len();
        let mut reader = Reader::new(&file, size);
        check_start(&mut reader)?;
        let (tensor_count, key_count) = (reader.u64()?, reader.u64()?);
        for (count, limit, what) in [(tensor_count, MAX_TENSORS, "tensors"), (key_count, MAX_KEYS, "keys")] {
            ensure!(count <= limit, "its header claims {count} {what}, and the limit is {limit}; {AGAIN}");
        }

        let metadata = Metadata::read(&mut reader, key_count, file.clone())?;
        let mut tensors = Vec::new();
        for _ in 0..tensor_count {
            tensors.push(StoredTensor::read(&mut reader, &file, &path)?);
        }
        let alignment = metadata.optional("general.alignment")?.unwrap_or(USUAL_ALIGNMENT);
        ensure!(alignment.is_power_of_two(), "its `general.alignment` is {alignment}, not a power of two");
        place(&mut tensors, reader.position.next_multiple_of(alignment.into()), alignment.into(), size)?;
        Ok(Self { metadata, tensors })
    }
}

fn check_start(reader: &mut Reader) -> Result<()> {
    match &reader.array()? {
        MAGIC => {}
        b"vers" => bail!("it is a Git LFS pointer and not the file itself; run `git lfs pull` in its folder"),
        _ => bail!("it does not start as a GGUF file does; {AGAIN}"),
    }
    match reader.u32()? {
        2 | 3 => Ok(()),
        version if matches!(version.swap_bytes(), 2 | 3) => {
            bail!("it is a big-endian GGUF file; use the usual, little-endian one")
        }
        version => bail!("it has version {version} of GGUF, and celer reads versions 2 and 3"),
    }
}

/// Turns offsets within the data into offsets within the file. No two tensors may share bytes, so that together they
/// are no larger than the file.
fn place(tensors: &mut [StoredTensor], data_start: u64, alignment: u64, size: u64) -> Result<()> {
    tensors.sort_by_key(|tensor| tensor.offset);
    let mut end = 0;
    for tensor in tensors {
        let is_aligned = tensor.offset.is_multiple_of(alignment);
        tensor.offset = tensor.offset.saturating_add(data_start);
        ensure!(
            is_aligned && end <= tensor.offset,
            "its header misplaces the tensor `{}`; {AGAIN}",
            tensor.name
        );
        end = tensor.offset.saturating_add(tensor.bytes);
    }
    ensure!(end <= size, "it is cut short, at {size} of {end} bytes; {AGAIN}");
    Ok(())
}
