//! Vision towers. llama.cpp has each in an `mmproj` file of its own, which it calls a projector.

mod beside;
mod gemma4;
mod pixtral;
mod qwen;
mod siglip;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use celer_gguf_file::{Gguf, Metadata, StoredTensor};
use serde_json::{Value, json};

use crate::keys::Keys;
use crate::tensor::Tensor;
use crate::tensors::{Renames, Tensors};
use crate::{CONFIG, GENERATION, Source, TOKENS};

/// The `general.architecture` of every projector.
pub(crate) const ARCHITECTURE: &str = "clip";

/// Where to find a model's vision tower, unless its own file has one.
#[derive(Clone, Debug, Default)]
pub enum Projector {
    /// In the `mmproj` file beside the model's that fits it, if there is one.
    #[default]
    Beside,
    /// In a file that the user named. It is an error if that can't be used.
    Named(PathBuf),
    /// In the file that was published with the model.
    Published(PathBuf),
    /// Nowhere, not even in its own file.
    None,
}

/// One of the values of `clip.projector_type`.
struct Kind {
    name: &'static str,
    /// The architectures that it serves, each with the `model_type` of the two together.
    models: &'static [(&'static str, &'static str)],
    /// The spelling of the token that stands for a picture's features.
    placeholder: &'static str,
    /// Ollama's names for its modules, with llama.cpp's.
    ollama_names: Renames,
    /// States the settings, and rearranges the tensors.
    restore: fn(&mut Tower) -> Result<()>,
    renames: &'static [Renames],
    /// What comes before a layer's number.
    layers: &'static str,
}

const KINDS: [&Kind; 6] =
    [&siglip::GEMMA3, &siglip::IDEFICS3, &pixtral::KIND, &qwen::KIND, &gemma4::KIND, &gemma4::UNIFIED];

/// A tower whose conversion is being undone.
struct Tower<'a> {
    keys: Keys<'a>,
    tensors: Tensors,
    /// The keys of `config.json` that are neither the text model's nor the tower's.
    model: Value,
    /// Its `vision_config`.
    config: Value,
    /// What `preprocessor_config.json` would hold.
    processor: Value,
}

/// Whether a tensor is a tower's, or joins one to its model.
pub(crate) fn holds(name: &str) -> bool {
    ["v.", "mm.", "model.vision_tower."].iter().any(|prefix| name.starts_with(prefix))
}

/// Whether some kind of tower would suit the text model that has these keys.
pub(crate) fn may_follow(text: Keys) -> bool {
    KINDS.iter().any(|kind| kind.model_type(text.prefix).is_some() && kind.placeholder_id(text).is_ok())
}

/// Adds the tower to the source of its text model, which has these keys and is at `path`. A tower that can't be read is
/// left out with a warning, unless it was named.
pub(crate) fn add(
    source: &mut Source,
    path: &Path,
    text: Keys,
    own: Vec<StoredTensor>,
    projector: &Projector,
) -> Result<()> {
    let own_kind = KINDS.into_iter().find(|kind| !own.is_empty() && kind.model_type(text.prefix).is_some());
    let added = match (projector, own_kind) {
        (Projector::None, _) => Ok(()),
        (Projector::Named(file), _) => return add_file(source, file, text),
        (Projector::Published(file), _) => add_file(source, file, text),
        (Projector::Beside, Some(kind)) => {
            kind.add(source, text, text, own).with_context(|| format!("in {}", path.display()))
        }
        (Projector::Beside, None) if !source.may_see => Ok(()),
        (Projector::Beside, None) => {
            beside::find(path, text).map_or(Ok(()), |file| add_file(source, &file, text))
        }
    };
    added.unwrap_or_else(|error| tracing::warn!("the model will read only text: {error:#}"));
    Ok(())
}

fn add_file(source: &mut Source, path: &Path, text: Keys) -> Result<()> {
    let Gguf { metadata, mut tensors } = Gguf::open(path)?;
    tensors.retain(|tensor| holds(&tensor.name));
    let keys = Keys { metadata: &metadata, prefix: ARCHITECTURE };
    let added = Kind::of(&metadata, text).and_then(|kind| kind.add(source, text, keys, tensors));
    added.with_context(|| format!("can't use the vision tower in {}", path.display()))
}

impl Kind {
    /// The kind of a projector's file, if it fits the text model.
    fn of(metadata: &Metadata, text: Keys) -> Result<&'static Self> {
        let keys = Keys { metadata, prefix: ARCHITECTURE };
        let name = keys.optional::<String>("vision.projector_type")?.or(keys.optional("projector_type")?);
        let name = name.context("it is not the `mmproj` file of a vision tower")?;
        let Some(kind) = KINDS.into_iter().find(|kind| kind.name == name) else {
            bail!(
                "the projector type {name:.80?} is not supported; these are: {}",
                KINDS.map(|kind| kind.name).join(", ")
            );
        };
        let (width, hidden) =
            (keys.get::<usize>("vision.projection_dim")?, text.get::<usize>("embedding_length")?);
        ensure!(kind.model_type(text.prefix).is_some() && width == hidden, "it was made for another model");
        Ok(kind)
    }

    fn model_type(&self, architecture: &str) -> Option<&'static str> {
        self.models.iter().find(|(known, _)| *known == architecture).map(|&(_, model_type)| model_type)
    }

    fn placeholder_id(&self, text: Keys) -> Result<usize> {
        let tokens = text.metadata.texts(TOKENS)?;
        let listed = tokens.iter().position(|token| token == self.placeholder);
        // Many of Gemma 3's files end just before this token. Their tokenizer is given it too.
        let id = listed.or_else(|| (text.prefix == "gemma3").then(|| tokens.iter().count()));
        id.with_context(|| format!("the model has no token `{}`", self.placeholder))
    }

    /// The source is changed only if all goes well.
    fn add(&self, source: &mut Source, text: Keys, keys: Keys, stored: Vec<StoredTensor>) -> Result<()> {
        let placeholder = self.placeholder_id(text)?;
        let mut tower = Tower {
            keys,
            tensors: Tensors::new(stored, "v.blk.")?,
            model: json!({"image_token_id": placeholder, "model_type": self.model_type(text.prefix)}),
            config: json!({"patch_size": keys.count("vision.patch_size")?}),
            processor: json!({}),
        };
        // These join an audio tower to the model.
        tower.tensors.remove("mm.a");
        tower.tensors.respell(self.ollama_names)?;
        keys.copy(
            &mut tower.processor,
            &[("image_mean", "vision.image_mean"), ("image_std", "vision.image_std")],
        )?;
        (self.restore)(&mut tower)?;

        let Tower { tensors, mut model, config, processor, .. } = tower;
        let mut named = BTreeMap::new();
        tensors
            .rename_into(&mut named, self.renames, |layer, name| format!("{}.{layer}.{name}", self.layers))?;
        source.tensors.append(&mut named);
        make_room_for(placeholder, source);
        (model["text_config"], model["vision_config"]) = (source.files[CONFIG].clone(), config);
        source.files.extend([(CONFIG.into(), model), ("preprocessor_config.json".into(), processor)]);
        Ok(())
    }
}

/// Gives the placeholder a row of the vocabulary, if the converter cut that off. A picture's features take the place of
/// its embedding, and it is never generated, so the row's values do not matter.
fn make_room_for(placeholder: usize, source: &mut Source) {
    let Some(config) = source.files.get_mut(CONFIG).filter(|config| config["vocab_size"] == placeholder)
    else {
        return;
    };
    config["vocab_size"] = (placeholder + 1).into();
    for name in ["model.embed_tokens.weight", "lm_head.weight"] {
        source.tensors.entry(name.into()).and_modify(|table| *table = table.padded(placeholder + 1));
    }
    source.files.entry(GENERATION.into()).and_modify(|generation| {
        let stated = generation["suppress_tokens"].as_array().cloned().unwrap_or_default();
        generation["suppress_tokens"] = stated.into_iter().chain([placeholder.into()]).collect();
    });
}

impl Tower<'_> {
    /// States the sizes of the tower's layers, and returns that of a head.
    fn transformer(&mut self) -> Result<usize> {
        let hidden: usize = self.keys.get("vision.embedding_length")?;
        // Older converters gave the two projections of the MLP each other's names.
        if self.tensors.required("ffn_up.weight")?.width() != hidden {
            self.tensors.respell(&[
                ("ffn_up", "swapped"),
                ("ffn_down", "ffn_up"),
                ("swapped", "ffn_down"),
            ])?;
        }
        let heads = self.keys.count("vision.attention.head_count")?;
        self.config["hidden_size"] = hidden.into();
        self.config["intermediate_size"] =
            self.tensors.required("ffn_down.weight").map(Tensor::width)?.into();
        self.config["num_attention_heads"] = heads.into();
        self.config["num_hidden_layers"] = self.keys.count("vision.block_count")?.into();
        Ok(hidden / heads)
    }

    /// Whether the tower is in its model's file, as only Ollama's converter leaves it.
    fn is_ollamas(&self) -> bool {
        self.keys.prefix != ARCHITECTURE
    }
}
