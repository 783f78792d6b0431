//! All the tensors of a checkpoint, by the names that models use.

mod folder;
mod mapped;
mod tensor;

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};

pub(crate) use self::folder::{INDEX, names, refuse_lfs_pointer, refuse_other_kinds, refuse_weight_file};
use self::folder::{Listing, Shards};
pub(crate) use self::tensor::Tensor;

/// What PEFT puts before the name of each module in an adapter's file.
pub(crate) const PEFT_PREFIX: &str = "base_model.model.";

pub(crate) struct Tensors {
    /// Each with whether anything has taken it.
    by_name: BTreeMap<String, (Tensor, Cell<bool>)>,
    folder: PathBuf,
    suspicion: Option<anyhow::Error>,
    absent: Option<String>,
    is_guess: bool,
}

impl Tensors {
    pub(crate) fn of_model(folder: &Path) -> Result<Self> {
        let Listing { files, suspicion, absent, is_guess } = folder::weight_files(folder)?;
        Ok(Self { suspicion, absent, is_guess, ..Self::read(folder, &files)? })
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
        Ok(Self { by_name, folder: folder.into(), suspicion: None, absent: None, is_guess: false })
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

    /// The tensors that nothing has taken, with their canonical names.
    pub(crate) fn unused(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        let files = self.own_files();
        let unused = self.by_name.iter().filter(|(_, (_, taken))| !taken.get());
        unused
            .map(|(name, (tensor, _))| (name.as_str(), tensor))
            .filter(move |(_, tensor)| files.contains(&*tensor.path))
    }

    /// Where nothing says which files are the model's, one that has none of a model's tensors is a stray.
    fn own_files(&self) -> HashSet<&Path> {
        let is_models = |name: &str| name.starts_with("model.") || name.starts_with("lm_head.");
        let own =
            self.by_name.iter().filter(|(name, (_, taken))| !self.is_guess || taken.get() || is_models(name));
        own.map(|(_, (tensor, _))| &*tensor.path).collect()
    }
}

/// A name without the prefixes that multimodal wrappers and PEFT put before it.
pub(crate) fn canonical(name: &str) -> String {
    let name = name.strip_prefix(PEFT_PREFIX).unwrap_or(name);
    match name.strip_prefix("model.language_model.") {
        Some(rest) => format!("model.{rest}"),
        None => name.strip_prefix("language_model.").unwrap_or(name).to_owned(),
    }
}
