//! One checkpoint: from its config to a graph, and from its files to that graph's weights.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use celer_core::{Architecture, Config, Declared, Module, Weight};

use crate::context::context;
use crate::coverage::check_coverage;
use crate::files::{self, Tensors};
use crate::formats::Scheme;
use crate::generation::GenerationConfig;
use crate::json::{self, Object};
use crate::names::is_in_layer;
use crate::quantization::Quantization;
use crate::quantize::lazily;
use crate::reorder::reorder_inputs;
use crate::resolve::Resolver;
use crate::wrong_file::refuse_weight_file;
use crate::{adapter, synthetic, tied};

/// This is several times the largest published model. Below it, no sum of sizes overflows.
const MAX_PARAMETERS: u128 = 1 << 44;

/// Keys that a multimodal wrapper may state on behalf of its text model.
const INHERITED: [&str; 5] =
    ["dtype", "quantization", "quantization_config", "tie_word_embeddings", "torch_dtype"];

/// A model folder, or a bare config file.
pub struct Checkpoint {
    folder: PathBuf,
    /// The config as its file has it.
    pub(crate) file: Object,
    /// The text model's part of it.
    pub(crate) config: Config,
    pub(crate) family: &'static Architecture,
    model_type: String,
    context: usize,
    generation: GenerationConfig,
}

/// Where [`Checkpoint::bind`] gets the weights, and what it does to them.
#[derive(Clone, Debug, Default)]
pub struct BindOptions {
    /// Draws random weights, in the formats that the config describes, and opens no weight file.
    pub synthetic: bool,
    /// Quantizes each matrix that has more bits than this, as it is read.
    pub quantize: Option<Quantization>,
    /// A PEFT or mlx-lm LoRA folder.
    pub adapter: Option<PathBuf>,
}

impl Checkpoint {
    /// Reads the JSON files of the folder at `path`, or the config file there.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (folder, config_path) = locate(path.as_ref())?;
        let file = json::read(&config_path)?;
        let in_config = || format!("in {}", config_path.display());
        let mut checkpoint = Self::from_config(folder, file).with_context(in_config)?;
        checkpoint.read_modelopt_settings()?;
        checkpoint.generation = checkpoint.read_generation(&config_path)?;
        Ok(checkpoint)
    }

    /// ModelOpt may keep its settings in a file of their own.
    fn read_modelopt_settings(&mut self) -> Result<()> {
        if self.config.states("quantization") || self.config.states("quantization_config") {
            return Ok(());
        }
        let file = json::read_optional(&self.folder.join("hf_quant_config.json"))?;
        if let Some(settings) = file.and_then(|mut file| file.shift_remove("quantization")) {
            self.config = self.config.with("quantization", settings);
        }
        Ok(())
    }

    fn read_generation(&self, config_path: &Path) -> Result<GenerationConfig> {
        let path = self.folder.join("generation_config.json");
        let file = json::read_optional(&path)?.map(Config::new);
        let in_file = || format!("in {}", path.display());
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

    fn from_config(folder: PathBuf, file: Object) -> Result<Self> {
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
            folder,
            file,
            config,
            family,
            model_type,
            context,
            generation: GenerationConfig::default(),
        })
    }

    /// Where the tokenizer and the weights are.
    pub fn folder(&self) -> &Path {
        &self.folder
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

    /// The model's graphs, with their weights declared and not yet bound.
    pub fn describe(&self) -> Result<Module> {
        let module = self
            .family
            .describe(&self.config)
            .with_context(|| format!("can't build this `{}` model", self.model_type))?;
        let size: u128 =
            module.declared().iter().map(|(param, _)| param.rows as u128 * param.cols as u128).sum();
        ensure!(
            size <= MAX_PARAMETERS,
            "the config's sizes come to {size} parameters, which no model has; check `hidden_size` and the rest"
        );
        Ok(module)
    }

    /// Gives each of the model's weights its source, after checking every name, shape and format.
    pub fn bind(&self, module: &mut Module, options: &BindOptions) -> Result<()> {
        let scheme = Scheme::new(&self.config)?;
        let quantized = |declared: &Declared, weight: Weight| {
            let target = options.quantize.and_then(|to| to.target(declared, weight.format, scheme.dtype));
            match target {
                Some(target) => lazily(weight, target),
                None => weight,
            }
        };
        let mut orders = HashMap::new();
        if options.synthetic {
            module.bind(|declared| {
                Ok(synthetic::weight(declared, scheme.format(declared, options.quantize)?))
            })?;
        } else {
            let tensors = self.tensors(module)?;
            let resolver = Resolver::new(&tensors, &scheme);
            tied::untie_if_different(module, &resolver)?;
            let params: HashMap<_, _> =
                module.declared().iter().map(|(param, declared)| (declared.clone(), *param)).collect();
            let mut changed = false;
            module.bind(|declared| {
                let mut stored = resolver.as_stored(declared)?;
                // The head may be the embedding table too, or be replaced by an adapter's.
                if !is_in_layer(declared.origin.name()) {
                    stored = stored.in_order().into();
                }
                if !stored.orders.is_empty() {
                    orders.insert(params[declared], stored.orders);
                }
                let weight = quantized(declared, stored.weight.clone());
                changed |= weight.format != stored.weight.format;
                Ok(weight)
            })?;
            if options.quantize.is_some() && !changed {
                tracing::info!("nothing was quantized, as no matrix has more bits than were asked for");
            }
            check_coverage(&tensors, &self.config, &self.model_type)?;
        }
        if let Some(folder) = &options.adapter {
            adapter::apply(folder, module, quantized)
                .with_context(|| format!("can't apply the adapter {}", folder.display()))?;
        }
        // This comes last, since an adapter's factors read their input in its true order.
        reorder_inputs(module, orders)
    }

    pub(crate) fn tensors(&self, module: &Module) -> Result<Tensors> {
        Tensors::of_model(&self.folder, module)
    }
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
fn locate(path: &Path) -> Result<(PathBuf, PathBuf)> {
    if path.is_dir() {
        let config = path.join("config.json");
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
