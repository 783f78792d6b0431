//! The settings that say how a pipeline's text becomes tokens.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use celer_core::Config;
use serde_json::Value;

use crate::files::Place;
use crate::json::Object;

/// The named prompts, and what kind of model it is.
pub(crate) const SETTINGS_FILE: &str = "config_sentence_transformers.json";

/// The first releases named the transformer's file after its family.
const TRANSFORMER_FILES: [&str; 3] =
    ["sentence_bert_config.json", "sentence_roberta_config.json", "sentence_xlm-roberta_config.json"];

#[derive(Clone, Debug, Default)]
pub struct TextSettings {
    /// The most tokens in a text, special ones included, if the pipeline itself says.
    pub(crate) max_length: Option<usize>,
    /// The same if only the tokenizer says. The config's limit may be lower.
    pub(crate) tokenizer_max_length: Option<usize>,
    pub lowercases: bool,
    /// Prefixes, by name.
    pub prompts: BTreeMap<String, String>,
    /// The name of the prompt that applies unless another is asked for.
    pub default_prompt: Option<String>,
    /// Its embeddings are cut to this many values.
    pub dimensions: Option<usize>,
    /// Without it, a text goes straight to the tokenizer.
    pub templating: Option<Templating>,
    pub(super) is_cross_encoder: bool,
}

/// How texts go through the model's chat template, if it has one.
#[derive(Clone, Debug, Default)]
pub struct Templating {
    /// Whether a message's content is a list of parts. If the files don't say, the template's source decides.
    pub has_parts: Option<bool>,
    pub variables: Object,
}

/// The settings of a pipeline's first module.
pub(super) struct TransformerFile(Config);

/// The name of the file that holds those, if the folder has one.
fn transformer_file_name(place: &Place) -> Option<&'static str> {
    TRANSFORMER_FILES.into_iter().find(|name| place.has(name))
}

impl TransformerFile {
    pub(super) fn read(place: &Place) -> Result<Self> {
        let file = transformer_file_name(place).map(|name| place.read(name)).transpose()?.flatten();
        Ok(Self(Config::new(file.unwrap_or_default())))
    }

    pub(super) fn task(&self) -> Result<String> {
        Ok(self.0.optional("transformer_task")?.unwrap_or_else(|| "feature-extraction".into()))
    }

    pub(super) fn config_overrides(&self) -> Result<Object> {
        Ok(self.0.optional("config_args")?.or(self.0.optional("config_kwargs")?).unwrap_or_default())
    }

    /// The section at a path of keys, which is empty if it is absent.
    fn section(&self, path: &[&str]) -> Result<Config> {
        path.iter().try_fold(self.0.clone(), |outer, key| Ok(outer.section(key)?.unwrap_or_default()))
    }

    fn max_length(&self) -> Result<Option<usize>> {
        let places: [(&[&str], _); 4] = [
            (&["processing_kwargs", "text"], "max_length"),
            (&["tokenizer_args"], "model_max_length"),
            (&["processor_kwargs"], "model_max_length"),
            (&[], "max_seq_length"),
        ];
        let stated = places.map(|(path, key)| self.section(path)?.maybe(key, Config::length));
        stated.into_iter().find_map(Result::transpose).transpose()
    }

    fn templating(&self) -> Result<Option<Templating>> {
        let Some(message) = self.section(&["modality_config"])?.section("message")? else { return Ok(None) };
        Ok(Some(Templating {
            has_parts: message.optional::<String>("format")?.map(|format| format == "structured"),
            variables: self.section(&["processing_kwargs"])?.optional("chat_template")?.unwrap_or_default(),
        }))
    }
}

impl TextSettings {
    pub(super) fn without_modules(place: &Place) -> Result<Self> {
        Ok(Self { templating: Some(Templating::default()), ..Self::of_tokenizer(place)? })
    }

    pub(super) fn read(place: &Place, transformer: &TransformerFile) -> Result<Self> {
        let mut settings = Self::of_tokenizer(place)?;
        let name = transformer_file_name(place).unwrap_or_default();
        settings.read_transformer(transformer).with_context(|| place.within(name))?;
        let file = Config::new(place.read(SETTINGS_FILE)?.unwrap_or_default());
        settings.read_model(&file).with_context(|| place.within(SETTINGS_FILE))?;
        Ok(settings)
    }

    fn of_tokenizer(place: &Place) -> Result<Self> {
        let file = place.read("tokenizer_config.json")?.unwrap_or_default();
        // transformers writes 10³⁰ for no limit, which becomes the greatest `usize`.
        let stated = file.get("model_max_length").and_then(Value::as_f64).filter(|&length| length >= 1.0);
        // Every model answers to these two names, although for most they add nothing.
        let prompts = ["document", "query"].map(|name| (name.to_owned(), String::new())).into();
        Ok(Self { tokenizer_max_length: stated.map(|length| length as usize), prompts, ..Self::default() })
    }

    fn read_transformer(&mut self, transformer: &TransformerFile) -> Result<()> {
        self.max_length = transformer.max_length()?;
        self.lowercases = transformer.0.flag("do_lower_case")?;
        self.templating = transformer.templating()?;
        Ok(())
    }

    fn read_model(&mut self, file: &Config) -> Result<()> {
        let prompts: BTreeMap<String, Option<String>> = file.optional("prompts")?.unwrap_or_default();
        self.prompts.extend(prompts.into_iter().map(|(name, prompt)| (name, prompt.unwrap_or_default())));
        self.default_prompt = file.optional("default_prompt_name")?;
        let is_known = self.default_prompt.as_ref().is_none_or(|name| self.prompts.contains_key(name));
        ensure!(is_known, file.invalid("default_prompt_name", "the name of one of the `prompts`"));
        self.dimensions = file.maybe("truncate_dim", Config::width)?;
        self.is_cross_encoder =
            file.optional::<String>("model_type")?.is_some_and(|kind| kind == "CrossEncoder");
        Ok(())
    }
}
