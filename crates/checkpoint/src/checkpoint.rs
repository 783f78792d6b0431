//! One checkpoint: from its config to a graph, and from its files to that graph's weights.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use celer_core::{Architecture, Config, Graph, Module, OwnHead, Weights};
use celer_gguf::{Companions, Projector, Source, is_gguf};

use crate::bind::{BindOptions, WeightSource};
use crate::context::context;
use crate::files::{self, Place, Tensors};
use crate::generation::GenerationConfig;
use crate::json::{self, Object};
use crate::pipeline::{Pipeline, Task};
use crate::vision::VisionPart;
use crate::wrong_file::refuse_weight_file;

pub(crate) const CONFIG: &str = "config.json";

/// This is several times the largest published model. Below it, no sum of sizes overflows.
const MAX_PARAMETERS: u128 = 1 << 44;

/// Keys that a multimodal wrapper may state on behalf of its text model.
const INHERITED: [&str; 5] =
    ["dtype", "quantization", "quantization_config", "tie_word_embeddings", "torch_dtype"];

/// A model folder, a GGUF file or a bare config file.
pub struct Checkpoint {
    pub(crate) place: Place,
    /// The config as its file has it.
    pub(crate) file: Object,
    /// The text model's part of it.
    pub(crate) config: Config,
    pub(crate) family: &'static Architecture,
    model_type: String,
    context: usize,
    generation: GenerationConfig,
    pipeline: Option<Pipeline>,
}

impl Checkpoint {
    /// Reads the JSON files of the folder at `path`, or the config file there, or the header of the GGUF file there.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_for(path, None, &Companions::default())
    }

    /// Like [`open`](Self::open), for a task that need not be the one that the files show. Only a GGUF file has `companions`.
    pub fn open_for(path: impl AsRef<Path>, task: Option<Task>, companions: &Companions) -> Result<Self> {
        let path = path.as_ref();
        let (place, config_path, file) = if is_gguf(path) {
            let place = Place::Gguf(path.into(), Source::open(path, companions)?);
            let file = place.read(CONFIG)?.unwrap_or_default();
            (place, path.into(), file)
        } else {
            let (folder, config_path) = locate(path)?;
            let is_named = matches!(companions.projector, Projector::Named(_));
            ensure!(!is_named, "an `mmproj` file goes with a GGUF model, which {} is not", path.display());
            let file = json::read(&config_path)?;
            (Place::Folder(folder), config_path, file)
        };
        let in_config = || format!("in {}", config_path.display());
        let mut checkpoint = Self::from_config(place, file).with_context(in_config)?;
        checkpoint.read_modelopt_settings()?;
        checkpoint.read_pipeline(task)?;
        if checkpoint.generates() {
            checkpoint.generation = checkpoint.read_generation(&config_path)?;
        }
        Ok(checkpoint)
    }

    fn read_pipeline(&mut self, task: Option<Task>) -> Result<()> {
        self.pipeline = Pipeline::read(&self.place, &self.config, self.family, task)?;
        let Some(Pipeline { text, config_overrides, .. }) = &self.pipeline else { return Ok(()) };
        for (key, value) in config_overrides {
            self.config = self.config.with(key, value.clone());
        }
        let unstated = self.context.min(text.tokenizer_max_length.unwrap_or(usize::MAX));
        self.context =
            text.max_length.unwrap_or(unstated).min(self.describe()?.max_length.unwrap_or(usize::MAX));
        Ok(())
    }

    /// ModelOpt may keep its settings in a file of their own.
    fn read_modelopt_settings(&mut self) -> Result<()> {
        if self.config.states("quantization") || self.config.states("quantization_config") {
            return Ok(());
        }
        let file = self.place.read("hf_quant_config.json")?;
        if let Some(settings) = file.and_then(|mut file| file.shift_remove("quantization")) {
            self.config = self.config.with("quantization", settings);
        }
        Ok(())
    }

    fn read_generation(&self, config_path: &Path) -> Result<GenerationConfig> {
        const FILE: &str = "generation_config.json";
        let file = self.place.read(FILE)?.map(Config::new);
        let in_file = || self.place.within(FILE);
        let in_config = || format!("in {}", config_path.display());
        // A wrapper's own keys come last, and so win over its text model's.
        let configs = [&self.config, &Config::new(self.file.clone())];

        let mut generation = match &file {
            Some(file) => GenerationConfig::new(file).with_context(in_file)?,
            None => GenerationConfig::default(),
        };
        generation.turn_enders = self.family.turn_enders;
        for config in configs {
            generation.add_end_tokens(config).with_context(in_config)?;
        }
        let vocabulary = self.config.maybe("vocab_size", Config::width).with_context(in_config)?;
        let vocabulary = vocabulary.unwrap_or(usize::MAX);
        if let Some(file) = &file {
            generation.read_bans(file, vocabulary).with_context(in_file)?;
        } else {
            // transformers looks in the model's config only where there is no generation config.
            for config in configs {
                generation.read_bans(config, vocabulary).with_context(in_config)?;
            }
        }
        Ok(generation)
    }

    fn from_config(place: Place, file: Object) -> Result<Self> {
        let outer = Config::new(file.clone());
        let model_type: String = outer.get("model_type")?;
        let mut keys = outer.optional("text_config")?.unwrap_or_else(|| file.clone());
        for key in INHERITED {
            if outer.states(key) {
                keys.insert(key.to_owned(), file[key].clone());
            }
        }
        let config = Config::new(keys);
        let family = find_family(&model_type, &config)?;
        let config =
            config.with_defaults(json::parse(family.defaults.as_bytes())?).with_aliases(family.aliases);
        let context = context(&config)?;
        Ok(Self {
            place,
            file,
            config,
            family,
            model_type,
            context,
            generation: GenerationConfig::default(),
            pipeline: None,
        })
    }

    /// The folder or the GGUF file that has the tokenizer and the weights.
    pub fn path(&self) -> &Path {
        self.place.path()
    }

    pub fn model_type(&self) -> &str {
        &self.model_type
    }

    /// The most tokens that a sequence may have.
    pub fn context(&self) -> usize {
        self.context
    }

    pub fn generation(&self) -> &GenerationConfig {
        &self.generation
    }

    /// What makes it a model that embeds or reranks, if it is one.
    pub fn pipeline(&self) -> Option<&Pipeline> {
        self.pipeline.as_ref()
    }

    /// Whether its main graph gives logits.
    pub fn generates(&self) -> bool {
        self.pipeline.as_ref().is_none_or(Pipeline::generates)
    }

    /// The model's graphs, with their weights declared and not yet bound. It has no draft head and no vision tower.
    pub fn describe(&self) -> Result<Module> {
        self.describe_with(OwnHead::Absent, None)
    }

    pub fn describe_with(&self, own_head: OwnHead, vision: Option<&VisionPart>) -> Result<Module> {
        let mut graph = Graph::default();
        graph.own_head = own_head;
        if let Some(vision) = vision {
            vision.describe(&mut graph).context("can't build the vision tower")?;
        }
        let module = match &self.pipeline {
            Some(pipeline) => pipeline.describe(self.family, &self.config, own_head),
            None => self.family.describe_in(graph, &self.config),
        };
        let module = module.with_context(|| format!("can't build this `{}` model", self.model_type))?;
        check_size(&module)?;
        Ok(module)
    }

    /// Whether the model comes with a draft head. Many copies keep its settings and drop its tensors, so the files
    /// decide, unless the weights are `synthetic`.
    pub fn has_own_head(&self, synthetic: bool) -> Result<bool> {
        let Some(head) = self.own_head()? else { return Ok(false) };
        if synthetic || self.place.has(files::HEAD_FILE) {
            return Ok(true);
        }
        Ok(self.tensors(&self.describe()?)?.has_any_in(&head))
    }

    /// The module that would hold the model's own draft head.
    pub(crate) fn own_head(&self) -> Result<Option<Weights>> {
        if self.generates() { (self.family.own_head)(&self.config) } else { Ok(None) }
    }

    /// Gives each of the model's weights its source, after checking every name, shape and format.
    pub fn bind(&self, module: &mut Module, options: &BindOptions) -> Result<()> {
        self.source().bind(module, options)
    }

    pub(crate) fn tensors(&self, module: &Module) -> Result<Tensors> {
        self.source().tensors(module)
    }

    pub(crate) fn source(&self) -> WeightSource<'_> {
        let subfolders = self.pipeline.as_ref().map(Pipeline::weight_folders).unwrap_or_default();
        WeightSource { place: &self.place, subfolders, config: &self.config, model_type: &self.model_type }
    }
}

pub(crate) fn check_size(module: &Module) -> Result<()> {
    let size: u128 = module.declared().iter().map(|(param, _)| param.rows as u128 * param.cols as u128).sum();
    ensure!(
        size <= MAX_PARAMETERS,
        "the config's sizes come to {size} parameters, which no model has; check `hidden_size` and the rest"
    );
    Ok(())
}

/// A wrapper that nobody has registered still has a text model, whose family may be known.
fn find_family(model_type: &str, text_config: &Config) -> Result<&'static Architecture> {
    let family = Architecture::find(model_type);
    if family.is_err()
        && let Ok(text_type) = text_config.get::<String>("model_type")
        && let Ok(text_family) = Architecture::find(&text_type)
    {
        return Ok(text_family);
    }
    family
}

/// The folder and the config file that `path` stands for.
pub(crate) fn locate(path: &Path) -> Result<(PathBuf, PathBuf)> {
    if path.is_dir() {
        let config = path.join(CONFIG);
        if !config.exists() {
            files::refuse_other_kinds(path)?;
            bail!("{} has no config.json; give the folder of a Hugging Face or MLX model", path.display());
        }
        return Ok((path.into(), config));
    }
    ensure!(path.exists(), "{} does not exist", path.display());
    refuse_weight_file(path)?;
    let folder = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    Ok((folder.into(), path.into()))
}
