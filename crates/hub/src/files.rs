//! Which of a repository's files a job needs, and whether a folder has them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::pipeline::{self, MODULES};
use crate::repo::is_plain;

/// How much of a model to fetch. Each takes in the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Files {
    /// The model's configs.
    Config,
    /// The chat template and the tokenizer's settings.
    Template,
    /// The tokenizer.
    Tokenizer,
    /// The weights too, although there may be no tokenizer, as with a draft head.
    Weights,
    /// Everything needed to run the model.
    Model,
    /// The same for a model that is to embed or rerank. A cached copy that has no `modules.json` will do only if the hub
    /// is known to have none, since a tool that only generates text leaves that file out.
    Pipeline,
    /// The same for a model that is to see, with the settings of its image processor or its `mmproj` file.
    Vision,
}

/// The names of a repository's or a folder's files.
pub(crate) type Names = BTreeSet<String>;

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
/// Either may have the image processor's settings.
const PROCESSORS: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];
const TEMPLATES: [&str; 3] = ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"];
/// Mistral's tokenizer, which also settles the chat template and the tokens that it prints.
const TEKKEN: &str = "tekken.json";
/// Best first.
const TOKENIZERS: [&str; 3] = ["tokenizer.json", "tokenizer.model", TEKKEN];

impl Files {
    /// The files wanted other than weights. Those that [`Self::lacking`] looks for come after their
    /// companions, so a snapshot that is linked in this order never looks more complete than it is.
    pub(crate) fn small(self, listed: &Names) -> Vec<String> {
        let mut names = [&pipeline::SETTINGS[..], &[MODULES, "generation_config.json", CONFIG]].concat();
        if self >= Self::Template {
            names.extend(["special_tokens_map.json", "additional_chat_templates/tool_use.jinja"]);
            names.extend(TEMPLATES);
        }
        let tokenizer = TOKENIZERS.into_iter().find(|name| listed.contains(*name));
        if self >= Self::Tokenizer || (self == Self::Template && tokenizer == Some(TEKKEN)) {
            names.push("added_tokens.json");
            names.extend(tokenizer);
        }
        if self >= Self::Weights {
            names.extend(PROCESSORS);
            // No index names the draft head that `celer quantize` writes.
            names.extend(["hf_quant_config.json", "mtp.safetensors", INDEX]);
        }
        names.into_iter().filter(|name| listed.contains(*name)).map(str::to_owned).collect()
    }

    /// Refuses, before anything is downloaded, a repository that cannot serve this job.
    pub(crate) fn check(self, repo: &str, listed: &Names) -> Result<()> {
        let has =
            |suffixes: &[&str]| listed.iter().any(|name| suffixes.iter().any(|end| name.ends_with(end)));
        let needs_config = self.needs_config() || self.small(listed).is_empty();
        let no_config = needs_config && !listed.contains(CONFIG);
        let no_weights = self >= Self::Weights && weights(listed, None).is_empty();
        if no_weights && has(&[".bin", ".pt", ".pth"]) {
            bail!("{repo} has only pickled PyTorch weights; use a copy of it with .safetensors files");
        }
        if no_config && listed.contains("adapter_config.json") {
            bail!("{repo} is an adapter, not a model; name the base model that it was trained on");
        }
        ensure!(
            !no_weights,
            "{repo} has no .safetensors weights at its top level, and no GGUF model; check the name"
        );
        ensure!(!no_config, "{repo} has no config.json; use the model's Hugging Face or MLX form");
        Ok(())
    }

    /// What this job needs and the folder does not have.
    pub(crate) fn lacking(self, folder: &Path) -> Option<&'static str> {
        let has_any = |names: &[&str]| names.iter().any(|name| folder.join(name).is_file());
        let has_steps = || {
            let names = pipeline::step_files(&folder.join(MODULES), self >= Self::Weights);
            names.iter().all(|name| has_any(&[name]))
        };
        match self {
            _ if self.needs_config() && !has_any(&[CONFIG]) => Some(CONFIG),
            Self::Template if !has_any(&TEMPLATES) && !has_any(&[TEKKEN]) => Some("its chat template"),
            Self::Tokenizer | Self::Model | Self::Pipeline | Self::Vision if !has_any(&TOKENIZERS) => {
                Some("its tokenizer")
            }
            _ if self >= Self::Weights && !has_weights(folder) => Some("some of its weights"),
            _ if self.needs_config() && !has_steps() => Some("some of its sentence-transformers files"),
            _ => None,
        }
    }

    /// The files that this job uses if the repository has them, and that other tools may have left out.
    pub(crate) fn optional(self) -> &'static [&'static str] {
        match self {
            Self::Pipeline => &[MODULES],
            Self::Vision => &PROCESSORS,
            _ => &[],
        }
    }

    pub(crate) fn needs_config(self) -> bool {
        self == Self::Config || self >= Self::Weights
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let bytes = std::fs::read(path).ok()?;
    serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0).ok()
}

/// The shards that an index names; none if it cannot be read.
fn indexed(index: &Path) -> Names {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index = read_json::<Index>(index);
    index.map(|index| index.weight_map.into_values().collect()).unwrap_or_default()
}

/// The weight files among those that exist. An index counts only if all that it names is there.
pub(crate) fn weights(existing: &Names, index: Option<&Path>) -> Names {
    let mut all = existing.clone();
    all.retain(|name| name.ends_with(".safetensors") && is_plain(name));
    let named = index.map(indexed).unwrap_or_default();
    if !named.is_empty() && named.is_subset(&all) {
        return named;
    }
    // Mistral's repositories hold a second copy of the weights, under other names.
    if all.iter().any(|name| name.starts_with("model")) {
        all.retain(|name| !name.starts_with("consolidated"));
    }
    all
}

/// The files that make up one copy of the weights. `model-00001-of-00003.safetensors` is one of three with the prefix
/// `model`.
#[derive(Clone, Copy, PartialEq)]
struct ShardSet<'a> {
    prefix: &'a str,
    count: usize,
}

fn shard_set(name: &str) -> Option<ShardSet<'_>> {
    let (head, total) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
    let (prefix, _number) = head.rsplit_once('-')?;
    Some(ShardSet { prefix, count: total.parse().ok()? })
}

/// Other tools link each shard as it arrives, so one shard does not prove that the rest are there.
fn has_weights(folder: &Path) -> bool {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let names =
        entries.filter(|entry| entry.path().is_file()).filter_map(|e| e.file_name().into_string().ok());
    let index = folder.join(INDEX);
    let present = weights(&names.collect(), Some(&index));
    let named = indexed(&index);
    let is_whole = |set: ShardSet| {
        let in_set = |name: &&String| shard_set(name) == Some(set);
        present.iter().filter(in_set).count() >= set.count
            && named.iter().filter(in_set).all(|n| present.contains(n))
    };
    !present.is_empty()
        && (present == named || present.iter().filter_map(|name| shard_set(name)).all(is_whole))
}
