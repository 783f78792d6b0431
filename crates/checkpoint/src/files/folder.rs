//! Finds which of a folder's files hold the model.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use serde_json::Value;

use super::shards::ShardSet;
use crate::json;
use crate::wrong_file::refuse_weight_file;

pub(crate) const INDEX: &str = "model.safetensors.index.json";
/// Where a quantized copy keeps the model's own draft head. mlx-lm refuses such tensors in some families, so no index
/// names this file.
pub(crate) const HEAD_FILE: &str = "mtp.safetensors";
const SINGLE_FILE: &str = "model.safetensors";

/// The files to read, and what may be wrong with them.
pub(super) struct Listing {
    pub(super) files: Vec<PathBuf>,
    pub(super) doubts: Doubts,
}

/// What may be wrong with a choice of files. It matters only if a tensor turns out to be missing or left
/// over.
#[derive(Default)]
pub(super) struct Doubts {
    /// The likely cause, should a tensor not be found.
    pub(super) suspicion: Option<Error>,
    /// A file that the index names and the folder lacks.
    pub(super) absent_file: Option<String>,
    /// Whether these are simply all the files that there are, so that some may be no part of the model.
    pub(super) may_include_strays: bool,
}

/// An index wins if any of its files is there. Otherwise the names decide: a whole set of shards comes first,
/// then `model.safetensors`, and then whatever there is.
pub(super) fn weight_files(folder: &Path) -> Result<Listing> {
    let mut present = visible_names(folder)?;
    present.retain(|name| name.ends_with(".safetensors") && !name.starts_with("adapter"));
    let sets: BTreeSet<_> = present.iter().filter_map(|name| ShardSet::of(name)).collect();

    let mut doubts = Doubts::default();
    let mut indexed = Vec::new();
    for name in indexed_names(folder)? {
        if folder.join(&name).exists() {
            indexed.push(name);
        } else if doubts.absent_file.is_none() {
            doubts.suspicion = Some(missing_file(folder, &name));
            doubts.absent_file = Some(name);
        }
    }

    let chosen = if !indexed.is_empty() {
        // Even if some of the index's files are gone, a stray file must not stand in for them.
        with_sibling_shards(&indexed, &sets, &present)
    } else if let Some(whole) = sets.iter().find(|set| set.first_missing(&present).is_none()) {
        whole.members(&present)
    } else if present.iter().any(|name| name == SINGLE_FILE) {
        vec![SINGLE_FILE.to_owned()]
    } else if let Some(gap) = sets.iter().find_map(|set| set.first_missing(&present)) {
        return Err(missing_file(folder, &gap));
    } else {
        doubts.may_include_strays = true;
        if let Err(advice) = refuse_other_kinds(folder) {
            doubts.suspicion = Some(advice);
        } else if doubts.suspicion.is_none() {
            doubts.suspicion =
                Some(anyhow!("{} has no {SINGLE_FILE}; download the whole model", folder.display()));
        }
        present
    };
    Ok(Listing { files: chosen.iter().map(|name| folder.join(name)).collect(), doubts })
}

fn missing_file(folder: &Path, name: &str) -> Error {
    anyhow!("the weight file {} is missing; download it again", folder.join(name).display())
}

/// The `indexed` files, and every shard that is `present` and in the same set as one of them.
fn with_sibling_shards(indexed: &[String], sets: &BTreeSet<ShardSet>, present: &[String]) -> Vec<String> {
    let mut names: BTreeSet<_> = indexed.iter().cloned().collect();
    for set in sets {
        let members = set.members(present);
        if members.iter().any(|name| indexed.contains(name)) {
            names.extend(members);
        }
    }
    names.into_iter().collect()
}

/// The files that the index names, if there is an index.
fn indexed_names(folder: &Path) -> Result<Vec<String>> {
    let path = folder.join(INDEX);
    let index = json::read_optional(&path).unwrap_or_else(|error| {
        tracing::warn!("{error:#}; reading the files that are there");
        None
    });
    let Some(Value::Object(weight_map)) = index.as_ref().and_then(|index| index.get("weight_map")) else {
        return Ok(Vec::new());
    };
    let names: BTreeSet<_> = weight_map.values().filter_map(Value::as_str).collect();
    for name in &names {
        let is_inside =
            Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(is_inside, "{} names `{name}`, which is outside its folder", path.display());
    }
    Ok(names.into_iter().map(str::to_owned).collect())
}

/// The names in a folder, sorted, without hidden ones such as the `._*` files that macOS leaves.
pub(crate) fn visible_names(folder: &Path) -> Result<Vec<String>> {
    let entries = folder.read_dir().with_context(|| format!("can't list {}", folder.display()))?;
    let mut names = Vec::new();
    for entry in entries.flatten() {
        if let Ok(name) = entry.file_name().into_string()
            && !name.starts_with('.')
        {
            names.push(name);
        }
    }
    names.sort();
    Ok(names)
}

/// Fails with advice if the folder holds an adapter, a GGUF file, or a model in a format that celer does not read.
pub(crate) fn refuse_other_kinds(folder: &Path) -> Result<()> {
    let mut names = visible_names(folder)?;
    // The advice should name a model before its vision tower.
    names.sort_by_key(|name| name.contains("mmproj"));
    if names.iter().any(|name| name == "adapter_config.json") {
        bail!("{} holds an adapter; pass it as --adapter, with its base model as -m", folder.display());
    }
    for name in names {
        // transformers' Trainer leaves this pickle beside weights of any format.
        if !name.ends_with(".safetensors") && name != "training_args.bin" {
            refuse_weight_file(&folder.join(name))?;
        }
    }
    Ok(())
}
