//! The files that a quantized copy has beside its config and its weights.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use celer_core::DType;
use celer_gguf::Source;
use serde_json::Value;

use super::file_names::{CONFIG, is_companion, is_in_subfolder};
use super::narrowed;
use super::shard::{self, Entry};
use crate::checkpoint::Checkpoint;
use crate::files::{self, Place};
use crate::pipeline::WEIGHTS_FILE;

impl Checkpoint {
    pub(super) fn write_companions(&self, to: &Path) -> Result<()> {
        let subfolders = self.pipeline().map_or(&[][..], |pipeline| &pipeline.folders);
        match &self.place {
            Place::Folder(from) => copy(from, subfolders, to),
            Place::Gguf(path, source) => unpack(path, source, subfolders, to),
        }
    }
}

fn copy(from: &Path, subfolders: &[String], to: &Path) -> Result<()> {
    for subfolder in subfolders {
        let (from, to) = (from.join(subfolder), to.join(subfolder));
        if from.is_dir() && !to.exists() {
            fs::create_dir(&to)?;
            copy_files(&from, &to, is_in_subfolder)?;
        }
    }
    copy_files(from, to, is_companion)
}

fn copy_files(from: &Path, to: &Path, is_wanted: fn(&str) -> bool) -> Result<()> {
    for name in files::visible_names(from)? {
        let source = from.join(&name);
        if is_wanted(&name) && source.is_file() {
            // `fs::copy` would carry over a cache's read-only permissions.
            let bytes = fs::read(&source).with_context(|| format!("can't read {}", source.display()))?;
            write_file(&to.join(name), &bytes)?;
        }
    }
    Ok(())
}

/// Writes out the files that the GGUF file at `path` stands for.
fn unpack(path: &Path, source: &Source, subfolders: &[String], to: &Path) -> Result<()> {
    for subfolder in subfolders {
        fs::create_dir(to.join(subfolder))?;
        let entries = Vec::from_iter(source.tensors.iter().filter_map(|(name, tensor)| {
            let name = name.strip_prefix(subfolder)?.strip_prefix('.')?.to_owned();
            let weight = narrowed(tensor.weight(*tensor.shape.last()?), DType::F32);
            Some(Entry { name, shape: tensor.shape.clone(), weight })
        }));
        if !entries.is_empty() {
            shard::write(&to.join(subfolder).join(WEIGHTS_FILE), &entries, |_| Ok(()))?;
        }
    }
    for (name, content) in source.files.iter().filter(|(name, _)| *name != CONFIG) {
        write_json(&to.join(name), content)?;
    }
    let tokenizer = celer_tokenizer::gguf::as_files(path)?;
    tokenizer.iter().try_for_each(|(name, text)| write_file(&to.join(name), text.as_bytes()))
}

pub(super) fn write_json(path: &Path, value: &Value) -> Result<()> {
    write_file(path, format!("{value:#}\n").as_bytes())
}

/// The file is on the disk before the folder takes its name, so that a power cut can't leave a model with an
/// empty file.
fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(bytes)?;
    Ok(file.sync_all()?)
}
