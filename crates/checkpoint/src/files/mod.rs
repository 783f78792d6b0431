//! All the tensors of a checkpoint, by the names that models use.

mod folder;
mod mapped;
mod tensor;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

pub(crate) use self::folder::{INDEX, names, refuse_lfs_pointer, refuse_other_kinds, refuse_weight_file};
pub(crate) use self::tensor::Tensor;

pub(crate) struct Tensors {
    /// Each with whether anything has taken it.
    by_name: BTreeMap<String, (Tensor, Cell<bool>)>,
    folder: PathBuf,
}

impl Tensors {
    pub(crate) fn of_model(folder: &Path) -> Result<Self> {
        Self::read(folder, &folder::weight_files(folder)?)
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
        Ok(Self { by_name, folder: folder.into() })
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
        self.optional(name).with_context(|| {
            format!(
                "{} has no tensor `{name}`; check that all its weight files are there and match its config",
                self.folder.display()
            )
        })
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
