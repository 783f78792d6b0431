//! `tokenizer_config.json` and `special_tokens_map.json`, merged as transformers merges them.

use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value};

use crate::files::read_object;
use crate::format::Format;
use crate::{gguf, tekken};

/// The settings that a tokenizer and a chat template share.
pub struct TokenizerConfig(Map<String, Value>);

impl TokenizerConfig {
    /// Reads the two files in a model's folder, either of which may be missing, or the same settings in a GGUF file.
    pub fn load(model: &Path) -> Result<Self> {
        if gguf::is_gguf(model) { gguf::config(model).map(Self) } else { Self::in_folder(model) }
    }

    fn in_folder(dir: &Path) -> Result<Self> {
        let mut config = read_object(&dir.join("tokenizer_config.json"))?;
        // Before configs listed their added tokens, the map was the authority.
        let map_wins = !config.contains_key("added_tokens_decoder");
        for (name, token) in read_object(&dir.join("special_tokens_map.json"))? {
            if map_wins || !config.contains_key(&name) {
                config.insert(name, token);
            }
        }
        let mut config = Self(config);
        let class_defaults: &[_] = match config.class() {
            "LlamaTokenizer" => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            "GemmaTokenizer" => &[("bos_token", "<bos>"), ("eos_token", "<eos>"), ("unk_token", "<unk>")],
            _ if Format::of(dir) == Some(Format::Tekken) => &tekken::NAMED_TOKENS,
            _ => &[],
        };
        for &(name, token) in class_defaults {
            config.0.entry(name).or_insert_with(|| token.into());
        }
        Ok(config)
    }

    /// A setting, unless it is missing or null.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    /// The transformers class, with its fast and slow forms under one name.
    pub(crate) fn class(&self) -> &str {
        self.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default().trim_end_matches("Fast")
    }

    /// Whether transformers gives a model the tokens' types. Of the classes that name no inputs, only BERT's does, and
    /// a BERT checkpoint need not name its class.
    pub(crate) fn gives_token_types(&self) -> bool {
        match self.get("model_input_names").and_then(Value::as_array) {
            Some(names) => names.iter().any(|name| name == "token_type_ids"),
            None => ["", "BertTokenizer"].contains(&self.class()),
        }
    }

    /// The spelling of one named token, such as `bos_token`.
    pub(crate) fn token(&self, name: &str) -> Option<&str> {
        self.get(name).and_then(spelling)
    }

    /// Every named token, as `(name, spelling)`.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let extra = self.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
        let own = self.0.iter().filter(|(name, _)| name.ends_with("_token"));
        own.chain(extra).filter_map(|(name, token)| Some((name.as_str(), spelling(token)?)))
    }

    /// The lists of special tokens that have no name.
    pub(crate) fn token_lists(&self) -> impl Iterator<Item = &Vec<Value>> {
        ["additional_special_tokens", "extra_special_tokens"]
            .into_iter()
            .filter_map(|key| self.get(key)?.as_array())
    }

    /// The spelling of every special token.
    pub(crate) fn special_tokens(&self) -> impl Iterator<Item = &str> {
        self.named_tokens().map(|(_, token)| token).chain(self.token_lists().flatten().filter_map(spelling))
    }
}

/// A token is written as a string, or as an object with its matching rules.
pub(crate) fn spelling(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token.get("content")?.as_str())
}
