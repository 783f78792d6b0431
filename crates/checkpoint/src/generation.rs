//! What a checkpoint says about generating: its end tokens, the tokens that it bans and its sampling
//! defaults.

use anyhow::{Result, ensure};
use celer_core::Config;
use serde_json::Value;

/// The settings of `generation_config.json`, together with those that the model's config adds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GenerationConfig {
    /// Every end token of the config and the generation config, sorted. The tokenizer may know more.
    pub end_tokens: Vec<u32>,
    /// Spellings of the tokens with which this family ends a reply, whether or not the files list them.
    pub turn_enders: &'static [&'static str],
    /// Tokens that are never generated. Like the two lists below, it holds only ids in the vocabulary.
    pub suppress_tokens: Vec<u32>,
    /// Tokens that are never the first of a reply.
    pub begin_suppress_tokens: Vec<u32>,
    /// Sequences whose last token is not generated where the text so far, prompt included, ends with the
    /// others. None is empty, and none is an end token alone.
    pub bad_words_ids: Vec<Vec<u32>>,
    /// This is zero if the checkpoint turns sampling off.
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

impl GenerationConfig {
    /// The settings of a `generation_config.json`.
    pub(crate) fn new(file: &Config) -> Result<Self> {
        let do_sample = file.optional("do_sample")?;
        let stated_temperature = file.optional("temperature")?;
        let temperature = match do_sample {
            Some(false) => Some(0.0),
            // transformers leaves its default out of the file.
            Some(true) => stated_temperature.or(Some(1.0)),
            None => stated_temperature,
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

    /// Takes the bans that `file` states in place of earlier ones. Call it once the end tokens are known.
    pub(crate) fn read_bans(&mut self, file: &Config, vocabulary: usize) -> Result<()> {
        if let Some(tokens) = suppressed_tokens(file, "suppress_tokens", vocabulary)? {
            self.suppress_tokens = tokens;
        }
        if let Some(tokens) = suppressed_tokens(file, "begin_suppress_tokens", vocabulary)? {
            self.begin_suppress_tokens = tokens;
        }

        const KEY: &str = "bad_words_ids";
        let Some(mut words) = file.optional::<Vec<Vec<u32>>>(KEY)? else { return Ok(()) };
        ensure!(
            words.iter().flatten().all(|&id| (id as usize) < vocabulary),
            file.invalid(KEY, format_args!("lists of token ids below {vocabulary}"))
        );
        // transformers exempts the end tokens too, since a reply could not end without them.
        words.retain(|word| match word[..] {
            [] => false,
            [alone] => !self.end_tokens.contains(&alone),
            _ => true,
        });
        self.bad_words_ids = words;
        Ok(())
    }
}

/// The token ids under `key`, if it is stated. As in transformers, an id that no token has suppresses
/// nothing.
fn suppressed_tokens(file: &Config, key: &str, vocabulary: usize) -> Result<Option<Vec<u32>>> {
    let Some(ids) = file.optional::<Vec<i64>>(key)? else { return Ok(None) };
    let tokens = ids.into_iter().filter_map(|id| u32::try_from(id).ok());
    Ok(Some(tokens.filter(|&token| (token as usize) < vocabulary).collect()))
}
