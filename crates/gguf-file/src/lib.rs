//! The [GGUF](https://github.com/ggml-org/ggml/blob/master/docs/gguf.md) container: metadata, and then named tensors.
//!
//! [`Gguf::open`] notes where each value and each tensor lies, and checks that the file holds them all. Their bytes are
//! read only when they are asked for, so no header can make it take more memory than the file's own size.

mod header;
mod metadata;
mod reader;
mod split;
mod tensor;

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::header::{Header, MAGIC};
pub use crate::metadata::{Metadata, Texts};
pub use crate::split::Part;
pub use crate::tensor::{StoredTensor, TensorType};

/// Whether `path` is a file that is named or that starts as a GGUF file does. Ollama's files have no extension.
pub fn is_gguf(path: &Path) -> bool {
    let has_magic = || {
        let mut start = [0; MAGIC.len()];
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *MAGIC
    };
    path.is_file() && (path.extension().is_some_and(|end| end.eq_ignore_ascii_case("gguf")) || has_magic())
}

/// A GGUF file, or all the parts of a split one.
pub struct Gguf {
    pub metadata: Metadata,
    pub tensors: Vec<StoredTensor>,
}

impl Gguf {
    /// Any part of a split file stands for them all.
    pub fn open(path: &Path) -> Result<Self> {
        let given = Header::read(path)?;
        let count = given.metadata.optional::<usize>("split.count").with_context(|| unreadable(path))?;
        match count {
            Some(count @ 2..) => Self::open_parts(path, count),
            _ => Self::joined(given, Vec::new()),
        }
    }

    fn open_parts(path: &Path, count: usize) -> Result<Self> {
        let part =
            path.file_name().and_then(|name| Part::of(name.to_str()?)).filter(|part| part.count == count);
        let part = part.with_context(|| {
            format!(
                "{} is one of {count} parts, whose names must end as in `-00001-of-{count:05}.gguf`",
                path.display()
            )
        })?;
        let read = |number| Self::read_part(path.with_file_name(Part { number, ..part }.to_string()), number);
        let whole = Self::joined(read(1)?, (2..=count).map(read).collect::<Result<_>>()?)?;
        let (found, stated) = (whole.tensors.len(), whole.metadata.optional::<usize>("split.tensors.count")?);
        ensure!(
            stated.is_none_or(|stated| stated == found),
            "the parts of {} do not belong together, as they have {found} tensors in all and not {}",
            path.display(),
            stated.unwrap_or_default()
        );
        Ok(whole)
    }

    fn read_part(path: PathBuf, number: usize) -> Result<Header> {
        ensure!(path.exists(), "the part {} is missing; download it again", path.display());
        let header = Header::read(&path)?;
        let index = header.metadata.optional::<usize>("split.no").with_context(|| unreadable(&path))?;
        ensure!(index == Some(number - 1), "{} is not the part that its name says", path.display());
        Ok(header)
    }

    /// Only the first part has the model's metadata.
    fn joined(Header { metadata, mut tensors }: Header, others: Vec<Header>) -> Result<Self> {
        tensors.extend(others.into_iter().flat_map(|part| part.tensors));
        let mut names = HashSet::new();
        for tensor in &tensors {
            ensure!(names.insert(&tensor.name), "{tensor} is there twice; download the file again");
        }
        Ok(Self { metadata, tensors })
    }
}

fn unreadable(path: &Path) -> String {
    format!("can't read {}", path.display())
}
