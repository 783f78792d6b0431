//! What a checkpoint says about generating: its end tokens and its sampling defaults.

use anyhow::Result;
use celer_core::Config;
use serde_json::Value;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generation {
    /// Every end token of the config and the generation config, sorted. The tokenizer may know more.
    pub end_tokens: Vec<u32>,
    /// Spellings of the tokens with which this family ends a reply, whether or not the files list them.
    pub turn_enders: &'static [&'static str],
    /// Zero where the checkpoint turns sampling off.
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

impl Generation {
    /// The settings of a `generation_config.json`.
    pub(crate) fn new(file: &Config) -> Result<Self> {
        let temperature = match (file.optional("do_sample")?, file.optional("temperature")?) {
            (Some(false), _) => Some(0.0),
            // transformers leaves its default out of the file.
            (Some(true), None) => Some(1.0),
            (_, stated) => stated,
        };
        let mut generation = Self {
            temperature,
            // vLLM writes -1 for no limit.
            top_k: file.optional::<i64>("top_k")?.and_then(|top_k| top_k.try_into().ok()),
            top_p: file.optional("top_p")?,
            min_p: file.optional("min_p")?,
            repetition_penalty: file.optional("repetition_penalty")?,
            ..Self::default()
        };
        generation.add_end_tokens(file)?;
        Ok(generation)
    }

    pub(crate) fn add_end_tokens(&mut self, config: &Config) -> Result<()> {
        const KEY: &str = "eos_token_id";
        let ids = match config.optional(KEY)? {
            Some(Value::Array(ids)) => ids,
            one => Vec::from_iter(one),
        };
        for id in ids.iter().filter(|id| !id.is_null()) {
            let id = id.as_i64().ok_or_else(|| config.invalid(KEY, "a token id or a list of them"))?;
            // Some configs say -1 for none.
            self.end_tokens.extend(u32::try_from(id).ok());
        }
        self.end_tokens.sort_unstable();
        self.end_tokens.dedup();
        Ok(())
    }
}
