//! All the tensors of a checkpoint, by the names that models use.

mod folder;
mod mapped;
mod place;
mod shards;
mod stored;
mod tensor;

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use celer_core::{DraftHead, Module, Weights};
use celer_gguf::Source;

use self::folder::{Doubts, Listing};
pub(crate) use self::folder::{HEAD_FILE, INDEX, refuse_other_kinds, visible_names};
pub(crate) use self::place::Place;
use self::shards::ShardSet;
pub(crate) use self::stored::{Stored, expect_shape};
pub(crate) use self::tensor::Tensor;
use crate::names::{canonical, in_own_tower, renamed};
use crate::pipeline::WEIGHTS_FILE;
use crate::text_root::TextRoot;

/// The tensors of some files. It notes which have been taken, so that none can go unused unnoticed.
pub(crate) struct Tensors {
    by_name: BTreeMap<String, Tracked>,
    /// The folder, or the GGUF file.
    place: PathBuf,
    doubts: Doubts,
}

struct Tracked {
    tensor: Stored,
    is_taken: Cell<bool>,
}

impl Tensors {
    /// Finds and reads the weight files in a model's folder.
    fn of_model(folder: &Path, module: &Module) -> Result<Self> {
        let Listing { mut files, doubts } = folder::weight_files(folder)?;
        let head_file = folder.join(HEAD_FILE);
        if DraftHead::of(module).is_some() && head_file.is_file() && !files.contains(&head_file) {
            files.push(head_file);
        }
        Ok(Self { doubts, ..Self::read(folder, &files, module)? })
    }

    /// Reads the headers of these files, which are in `folder`, and names their tensors as `module` does.
    pub(crate) fn read(folder: &Path, files: &[PathBuf], module: &Module) -> Result<Self> {
        let resident = Arc::default();
        let mut named = Vec::new();
        for path in files {
            let tensors = tensor::read_file(path, &resident)?;
            named.extend(
                tensors.into_iter().map(|tensor| (canonical(&tensor.name), Stored::Safetensors(tensor))),
            );
        }
        Self::named_for(module, named, folder)
    }

    fn of_gguf(path: &Path, source: &Source, module: &Module) -> Result<Self> {
        let named =
            source.tensors.iter().map(|(name, tensor)| (canonical(name), Stored::Gguf(tensor.clone())));
        Self::named_for(module, named.collect(), path)
    }

    fn named_for(module: &Module, named: Vec<(String, Stored)>, place: &Path) -> Result<Self> {
        let root = TextRoot::find(module, named.iter().map(|(name, _)| name.as_str()));

        let mut by_name = BTreeMap::new();
        for (name, tensor) in named {
            let name = in_own_tower(&name, module).unwrap_or_else(|| {
                renamed(root.as_ref().map(|root| root.rename(&name)).unwrap_or(name), module.renames)
            });
            let path = tensor.path().to_owned();
            if let Some(twin) = by_name.insert(name, Tracked { tensor, is_taken: Cell::new(false) }) {
                bail!(
                    "{} is in {} too; move away the file that does not belong",
                    twin.tensor,
                    path.display()
                );
            }
        }
        // These count as used, so that nothing reports them.
        for (name, tracked) in &by_name {
            tracked.is_taken.set(module.ignored.iter().any(|ignored| ignored.contains(name)));
        }
        Ok(Self { by_name, place: place.into(), doubts: Doubts::default() })
    }

    /// Adds the tensors of a pipeline's step, each with the name of its folder before its own.
    fn add_subfolder(&mut self, name: &str) -> Result<()> {
        let path = self.place.join(name).join(WEIGHTS_FILE);
        if !path.exists() {
            refuse_other_kinds(&self.place.join(name))?;
            bail!("the weight file {} is missing; download it again", path.display());
        }
        for tensor in tensor::read_file(&path, &Arc::default())? {
            let whole_name = format!("{name}.{}", tensor.name);
            self.by_name.insert(
                whole_name,
                Tracked { tensor: Stored::Safetensors(tensor), is_taken: Cell::new(false) },
            );
        }
        Ok(())
    }

    /// Whether the files are shards of a set that has a gap, so that a tensor's absence proves nothing.
    pub(crate) fn may_be_partial(&self) -> bool {
        let Some(incomplete) = self.doubts.absent_file.as_deref().and_then(ShardSet::of) else {
            return false;
        };
        let mut file_names =
            self.by_name.values().filter_map(|tracked| tracked.tensor.path().file_name()?.to_str());
        file_names.any(|name| ShardSet::of(name).as_ref() == Some(&incomplete))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(String::as_str)
    }

    pub(crate) fn has_any_in(&self, module: &Weights) -> bool {
        self.names().any(|name| module.contains(name))
    }

    /// Looks at a tensor without taking it.
    pub(crate) fn stored(&self, name: &str) -> Option<&Stored> {
        Some(&self.by_name.get(name)?.tensor)
    }

    /// The same for one in a safetensors file.
    pub(crate) fn peek(&self, name: &str) -> Option<&Tensor> {
        if let Stored::Safetensors(tensor) = self.stored(name)? { Some(tensor) } else { None }
    }

    /// Takes a tensor, if it is there in a safetensors file.
    pub(crate) fn optional(&self, name: &str) -> Option<Tensor> {
        self.peek(name).cloned().inspect(|_| self.by_name[name].is_taken.set(true))
    }

    /// Takes a tensor, if it is there in a GGUF file.
    pub(crate) fn in_gguf(&self, name: &str) -> Option<&celer_gguf::Tensor> {
        let Stored::Gguf(tensor) = self.stored(name)? else { return None };
        self.by_name[name].is_taken.set(true);
        Some(tensor)
    }

    /// Takes a tensor that must be there.
    pub(crate) fn take(&self, name: &str) -> Result<Tensor> {
        self.optional(name).ok_or_else(|| self.lacks(name))
    }

    /// The error for a tensor that is not there.
    pub(crate) fn lacks(&self, name: &str) -> anyhow::Error {
        let place = self.place.display();
        match &self.doubts.suspicion {
            Some(cause) => anyhow!("found no tensor `{name}`: {cause}"),
            None => anyhow!(
                "{place} has no tensor `{name}`; check that its weights and its config belong together"
            ),
        }
    }

    /// Warns if the index names a file that is missing. Call it once every needed tensor has been found.
    pub(crate) fn warn_of_stale_index(&self) {
        if let Some(absent) = &self.doubts.absent_file {
            tracing::warn!("{INDEX} names {absent}, which is missing; using the files that are there");
        }
    }

    /// The tensors that nothing has taken, with their canonical names.
    pub(crate) fn unused(&self) -> impl Iterator<Item = (&str, &Stored)> {
        let own_files = self.own_files();
        self.by_name
            .iter()
            .filter(move |(_, tracked)| !tracked.is_taken.get() && own_files.contains(tracked.tensor.path()))
            .map(|(name, tracked)| (name.as_str(), &tracked.tensor))
    }

    /// The files that are part of the model. If nothing says which those are, a file is a stray unless it has
    /// a tensor that was taken or that is named as a model's are.
    fn own_files(&self) -> HashSet<&Path> {
        let mut files = HashSet::new();
        for (name, tracked) in &self.by_name {
            let is_models = name.starts_with("model.") || name.starts_with("lm_head.");
            if !self.doubts.may_include_strays || tracked.is_taken.get() || is_models {
                files.insert(tracked.tensor.path());
            }
        }
        files
    }
}
