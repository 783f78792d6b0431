//! Where a model's files are: in a folder, or within a GGUF file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use celer_core::Module;
use celer_gguf::Source;
use serde::de::DeserializeOwned;

use super::Tensors;
use crate::json::{self, Object};

pub(crate) enum Place {
    Folder(PathBuf),
    Gguf(PathBuf, Source),
}

impl Place {
    /// The folder, or the file.
    pub(crate) fn path(&self) -> &Path {
        let (Self::Folder(path) | Self::Gguf(path, _)) = self;
        path
    }

    /// What a message should name for one of the model's files.
    pub(crate) fn path_of(&self, name: &str) -> PathBuf {
        match self {
            Self::Folder(folder) => folder.join(name),
            Self::Gguf(path, _) => path.clone(),
        }
    }

    /// Says where an error in one of the model's files lies.
    pub(crate) fn within(&self, name: &str) -> String {
        format!("in {}", self.path_of(name).display())
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        match self {
            Self::Folder(folder) => folder.join(name).exists(),
            Self::Gguf(_, source) => source.files.contains_key(name),
        }
    }

    /// One of the model's JSON files, if it has that one.
    pub(crate) fn read(&self, name: &str) -> Result<Option<Object>> {
        match self {
            Self::Folder(folder) => json::read_optional(&folder.join(name)),
            Self::Gguf(..) => self.read_as(name),
        }
    }

    /// Like [`read`](Self::read), for a file that need not hold an object.
    pub(crate) fn read_as<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        match self {
            Self::Folder(folder) => self.has(name).then(|| json::read_as(&folder.join(name))).transpose(),
            Self::Gguf(_, source) => {
                source.files.get(name).map(T::deserialize).transpose().with_context(|| self.within(name))
            }
        }
    }

    /// The model's tensors, and those of the `subfolders` that have weights of their own.
    pub(crate) fn tensors(&self, module: &Module, subfolders: &[&str]) -> Result<Tensors> {
        match self {
            Self::Folder(folder) => {
                let mut tensors = Tensors::of_model(folder, module)?;
                subfolders.iter().try_for_each(|subfolder| tensors.add_subfolder(subfolder))?;
                Ok(tensors)
            }
            Self::Gguf(path, source) => Tensors::of_gguf(path, source, module),
        }
    }
}
