//! The GGUF source. It undoes what llama.cpp's converter did to a model, and gives the files and the tensors that
//! transformers would have for it, so that no family need know of GGUF.
//!
//! The tokenizer and the chat template are read from the same file by the crates that own them.

mod architectures;
mod blocks;
mod generation;
mod keys;
mod model;
mod ollama;
mod pooling;
mod rope;
mod tensor;
mod tensors;
mod towers;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
pub use celer_gguf_file::is_gguf;
use celer_gguf_file::{Gguf, Metadata, StoredTensor};
use serde_json::Value;

use crate::architectures::{Architecture, USUAL_NAMES};
use crate::keys::Keys;
use crate::model::Model;
pub use crate::tensor::Tensor;
use crate::tensors::Tensors;
pub use crate::towers::Projector;

/// JSON files, by their paths within a model's folder.
pub type Files = BTreeMap<String, Value>;

const CONFIG: &str = "config.json";
const GENERATION: &str = "generation_config.json";
const ARCHITECTURE: &str = "general.architecture";
const TOKENS: &str = "tokenizer.ggml.tokens";

/// The model in a GGUF file, as a folder of transformers' would hold it.
pub struct Source {
    /// `config.json`, and whichever of the files beside it the model has a use for.
    pub files: Files,
    pub tensors: BTreeMap<String, Tensor>,
    /// Whether its architecture and its vocabulary are those of a model with a vision tower that celer runs.
    pub may_see: bool,
}

/// What a model has outside its own file.
#[derive(Clone, Debug, Default)]
pub struct Companions {
    pub projector: Projector,
    /// The JSON file in which Ollama keeps its sampling defaults.
    pub parameters: Option<PathBuf>,
}

impl Companions {
    /// For the text model alone.
    pub const NONE: Self = Self { projector: Projector::None, parameters: None };
}

impl Source {
    /// Reads the headers of a model's file and of its vision tower's. No tensor data is read, apart from a few settings.
    pub fn open(path: &Path, companions: &Companions) -> Result<Self> {
        let Gguf { metadata, tensors } = Gguf::open(path)?;
        let in_file = || format!("in {}", path.display());
        let architecture: String = metadata.get(ARCHITECTURE).with_context(in_file)?;
        let keys = Keys { metadata: &metadata, prefix: &architecture };
        // Ollama keeps a vision tower in its model's file.
        let (tower, text): (Vec<_>, Vec<_>) =
            tensors.into_iter().partition(|tensor| towers::holds(&tensor.name));
        let mut source = Self::of_text_model(keys, text).with_context(in_file)?;
        towers::add(&mut source, path, keys, tower, &companions.projector)?;
        if let (Some(parameters), Some(generation)) =
            (&companions.parameters, source.files.get_mut(GENERATION))
        {
            ollama::read_parameters(parameters, generation)?;
        }
        Ok(source)
    }

    fn of_text_model(keys: Keys, stored: Vec<StoredTensor>) -> Result<Self> {
        refuse_other_kinds(keys.metadata)?;
        let architecture = Architecture::find(keys.prefix)?;
        let mut tensors = Tensors::new(stored, "blk.")?;
        ollama::respell(&mut tensors)?;
        let mut model = Model::new(keys, tensors)?;
        (architecture.restore)(&mut model)?;

        let mut files = Files::from([(GENERATION.into(), generation::config(keys.metadata)?)]);
        pooling::restore(&mut model, &mut files)?;
        files.insert(CONFIG.into(), model.config);
        let mut tensors = BTreeMap::new();
        let in_layer = |layer, name: &str| (architecture.in_layer)(model.depth, layer, name);
        model.tensors.rename_into(&mut tensors, &[architecture.renames, USUAL_NAMES], in_layer)?;
        Ok(Self { files, tensors, may_see: towers::may_follow(keys) })
    }
}

fn refuse_other_kinds(metadata: &Metadata) -> Result<()> {
    let kind = metadata.optional::<String>("general.type")?;
    ensure!(
        kind.as_deref() != Some("adapter"),
        "it holds an adapter, not a model; celer takes an adapter as the PEFT or mlx-lm folder that it was made from"
    );
    let rotation = metadata.keys().find(|key| key.contains("hadamard"));
    ensure!(
        rotation.is_none(),
        "its `{}` says that its weights are rotated, which is not supported",
        rotation.unwrap_or("")
    );
    Ok(())
}
