//! All the tensors of a checkpoint, by the names that models use.

mod folder;
mod mapped;
mod tensor;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};

pub(crate) use self::folder::{INDEX, names, refuse_lfs_pointer, refuse_other_kinds, refuse_weight_file};
use self::folder::{Listing, Shards};
pub(crate) use self::tensor::Tensor;

pub(crate) struct Tensors {
    /// Each with whether anything has taken it.
    by_name: BTreeMap<String, (Tensor, Cell<bool>)>,
    folder: PathBuf,
    suspicion: Option<anyhow::Error>,
    absent: Option<String>,
}

impl Tensors {
    pub(crate) fn of_model(folder: &Path) -> Result<Self> {
        let Listing { files, suspicion, absent } = folder::weight_files(folder)?;
        Ok(Self { suspicion, absent, ..Self::read(folder, &files)? })
    }

    pub(crate) fn read(folder: &Path, files: &[PathBuf]) -> Result<Self> {
        let (resident, mut by_name) = (Default::default(), BTreeMap::new());
        for path in files {
            for tensor in tensor::read_file(path, &resident)? {
                if let Some((twin, _)) = by_name.insert(canonical(&tensor.name), (tensor, Cell::new(false))) {
                    bail!("{twin} is in {} too; move away the file that does not belong", path.display());
                }
            }
        }
        Ok(Self { by_name, folder: folder.into(), suspicion: None, absent: None })
    }

    /// Whether the files are shards of a set that has a gap, so that a tensor's absence proves nothing.
    pub(crate) fn may_be_partial(&self) -> bool {
        let gone = self.absent.as_deref().and_then(Shards::of);
        gone.is_some()
            && self.by_name.values().any(|(tensor, _)| {
                tensor.path.file_name().and_then(|name| Shards::of(name.to_str()?)) == gone
            })
    }

    /// Looks at a tensor without taking it.
    pub(crate) fn peek(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name).map(|(tensor, _)| tensor)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    pub(crate) fn optional(&self, name: &str) -> Option<Tensor> {
        let (tensor, taken) = self.by_name.get(name)?;
        taken.set(true);
        Some(tensor.clone())
    }

    pub(crate) fn take(&self, name: &str) -> Result<Tensor> {
        self.optional(name).ok_or_else(|| self.lacks(name))
    }

    pub(crate) fn lacks(&self, name: &str) -> anyhow::Error {
        let folder = self.folder.display();
        match &self.suspicion {
            Some(cause) => anyhow!("found no tensor `{name}`: {cause}"),
            None => anyhow!(
                "{folder} has no tensor `{name}`; check that its weights and its config belong together"
            ),
        }
    }

    /// Call once every needed tensor has been found.
    pub(crate) fn warn_of_stale_index(&self) {
        if let Some(absent) = &self.absent {
            tracing::warn!("{INDEX} names {absent}, which is missing; using the files that are there");
        }
    }

    /// GPTQ's packers give every projection a bias, of zeros where the model has none.
    pub(crate) fn is_zero_bias(&self, name: &str) -> bool {
        name.ends_with(".bias")
            && self.peek(name).is_some_and(|bias| bias.bytes().iter().all(|&byte| byte == 0))
    }

    /// The names of the tensors that nothing has taken.
    pub(crate) fn unused(&self) -> impl Iterator<Item = &str> {
        self.by_name.iter().filter(|(_, (_, taken))| !taken.get()).map(|(name, _)| name.as_str())
    }
}

/// A name without the prefixes that multimodal wrappers and PEFT put before it.
pub(crate) fn canonical(name: &str) -> String {
    let name = name.strip_prefix("base_model.model.").unwrap_or(name);
    match name.strip_prefix("model.language_model.") {
        Some(rest) => format!("model.{rest}"),
        None => name.strip_prefix("language_model.").unwrap_or(name).to_owned(),
    }
}
