//! Which of a folder's files hold the model, and what to say about files of other kinds.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::json;

pub(crate) const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";

/// The files to read, and what may be wrong with them.
pub(super) struct Listing {
    pub(super) files: Vec<PathBuf>,
    /// The likely cause, should a tensor not be found.
    pub(super) suspicion: Option<anyhow::Error>,
    /// A file that the index names and the folder lacks.
    pub(super) absent: Option<String>,
    /// Whether these are simply all the files there are, so that some may be no part of the model.
    pub(super) is_guess: bool,
}

/// An index wins if its files are there. Otherwise the names decide: a whole set of shards, or
/// `model.safetensors`, or whatever there is.
pub(super) fn weight_files(folder: &Path) -> Result<Listing> {
    let mut present = names(folder)?;
    present.retain(|name| name.ends_with(".safetensors") && !name.starts_with("adapter"));
    let sets: BTreeSet<_> = present.iter().filter_map(|name| Shards::of(name)).collect();
    let gap_in = |set: &Shards| set.names().find(|name| !present.contains(name));
    // By name and not by counting, since gpt-oss has a shard 0.
    let members = |set: &Shards| -> Vec<_> {
        present.iter().filter(|name| Shards::of(name).as_ref() == Some(set)).cloned().collect()
    };
    let lost = |name: &String| {
        anyhow!("the weight file {} is missing; download it again", folder.join(name).display())
    };

    let (found, absent): (Vec<_>, _) =
        indexed(folder)?.into_iter().partition(|name| folder.join(name).exists());
    let absent = absent.into_iter().next();
    let mut suspicion = absent.as_ref().map(lost);
    let mut is_guess = false;
    let chosen = if !found.is_empty() {
        // Even with some gone, a stray file must not stand in for the index's own.
        let own = sets.iter().map(members).filter(|set| set.iter().any(|name| found.contains(name)));
        own.flatten().chain(found.iter().cloned()).collect::<BTreeSet<_>>().into_iter().collect()
    } else if let Some(whole) = sets.iter().find(|set| gap_in(set).is_none()) {
        members(whole)
    } else if present.iter().any(|name| name == SINGLE) {
        vec![SINGLE.to_owned()]
    } else if let Some(gap) = sets.iter().find_map(gap_in) {
        return Err(lost(&gap));
    } else {
        let none = || anyhow!("{} has no {SINGLE}; download the whole model", folder.display());
        suspicion = Some(refuse_other_kinds(folder).err().or(suspicion).unwrap_or_else(none));
        is_guess = true;
        present.clone()
    };
    Ok(Listing { files: chosen.iter().map(|name| folder.join(name)).collect(), suspicion, absent, is_guess })
}

/// The files that the index names, if there is one.
fn indexed(folder: &Path) -> Result<Vec<String>> {
    let path = folder.join(INDEX);
    let index = json::read_optional(&path).unwrap_or_else(|error| {
        tracing::warn!("{error:#}; reading the files that are there");
        None
    });
    let map = index.as_ref().and_then(|index| index.get("weight_map")?.as_object());
    let names: BTreeSet<_> =
        map.into_iter().flat_map(|map| map.values()).filter_map(|name| name.as_str()).collect();
    for name in &names {
        let inside =
            Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(inside, "{} names `{name}`, which is outside its folder", path.display());
    }
    Ok(names.into_iter().map(str::to_owned).collect())
}

/// The names in a folder, sorted, without hidden ones such as the `._*` files that macOS leaves.
pub(crate) fn names(folder: &Path) -> Result<Vec<String>> {
    let entries = folder.read_dir().with_context(|| format!("can't list {}", folder.display()))?;
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
    names.sort();
    Ok(names)
}

/// A set of files named as `model-00001-of-00004.safetensors` is.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Shards {
    /// Sorts `model` before any other stem.
    unusual: bool,
    stem: String,
    digits: usize,
    last: String,
}

impl Shards {
    pub(super) fn of(name: &str) -> Option<Self> {
        let (rest, last) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        number.parse::<u32>().ok().zip(last.parse::<u32>().ok())?;
        Some(Self { unusual: stem != "model", stem: stem.into(), digits: number.len(), last: last.into() })
    }

    fn name(&self, number: u32) -> String {
        format!("{}-{number:0digits$}-of-{}.safetensors", self.stem, self.last, digits = self.digits)
    }

    fn names(&self) -> impl Iterator<Item = String> {
        (1..=self.last.parse().unwrap_or(0)).map(|number| self.name(number))
    }
}

/// Says what to use, if the folder holds a model in a format that is not read.
pub(crate) fn refuse_other_kinds(folder: &Path) -> Result<()> {
    let names = names(folder)?;
    if names.iter().any(|name| name == "adapter_config.json") {
        bail!("{} holds an adapter; pass it as --adapter, with its base model as -m", folder.display());
    }
    let others = names.iter().filter(|name| !name.ends_with(".safetensors") && *name != "training_args.bin");
    others.into_iter().try_for_each(|name| refuse_weight_file(&folder.join(name)))
}

/// Says what to use, if `path` names a weight file.
pub(crate) fn refuse_weight_file(path: &Path) -> Result<()> {
    let file = path.display();
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("gguf") => {
            bail!("{file} is a GGUF file; use the model's safetensors release, or its MLX conversion")
        }
        Some("bin" | "pt" | "pth" | "ckpt") => bail!(
            "{file} is a PyTorch pickle; use the model's safetensors release, or load it in transformers and \
             call save_pretrained"
        ),
        Some("safetensors") => {
            bail!("{file} is one weight file; give the folder that holds it and config.json")
        }
        _ => Ok(()),
    }
}

pub(crate) fn refuse_lfs_pointer(start: &[u8]) -> Result<()> {
    ensure!(
        !start.starts_with(b"version https://git-lfs"),
        "it is a Git LFS pointer and not the file itself; run `git lfs pull` in its folder"
    );
    Ok(())
}
