//! The tokenizer that a GGUF file describes in its metadata, rebuilt to give the ids of the one that it was converted from.

mod corrections;
mod models;
mod pre_tokenizers;
mod tokens;

use std::path::Path;

use anyhow::{Context, Result, anyhow};
pub use celer_gguf_file::is_gguf;
use celer_gguf_file::{Gguf, Metadata};
use serde_json::{Map, Value, json};

pub(crate) use self::models::convert;
use crate::config::TokenizerConfig;

const TEMPLATE: &str = "tokenizer.chat_template";

/// transformers' name for each token that a file may name, with GGUF's.
const NAMED_TOKENS: [(&str, &str); 8] = [
    ("bos_token", "bos_token_id"),
    ("eos_token", "eos_token_id"),
    ("eot_token", "eot_token_id"),
    ("unk_token", "unknown_token_id"),
    ("sep_token", "seperator_token_id"),
    ("pad_token", "padding_token_id"),
    ("mask_token", "mask_token_id"),
    ("cls_token", "cls_token_id"),
];

/// The keys that start with `tokenizer.ggml`.
struct Keys(Metadata);

impl Keys {
    fn read(path: &Path) -> Result<Self> {
        Ok(Self(Gguf::open(path)?.metadata))
    }

    fn whole(key: &str) -> String {
        format!("tokenizer.ggml.{key}")
    }

    fn optional<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.0.optional(&Self::whole(key))
    }

    fn flag(&self, key: &str, usual: bool) -> Result<bool> {
        Ok(self.optional(key)?.unwrap_or(usual))
    }

    fn architecture(&self) -> Result<String> {
        self.0.get("general.architecture")
    }

    /// The kind of tokenizer.
    fn model(&self) -> Result<String> {
        let stated =
            self.optional::<String>("model")?.filter(|model| !["none", "no_vocab"].contains(&&**model));
        Ok(corrections::model(&self.architecture()?, stated.context("the file has no vocabulary")?))
    }
}

/// What `tokenizer_config.json` would hold.
pub(crate) fn config(path: &Path) -> Result<Map<String, Value>> {
    let keys = Keys::read(path)?;
    settings(&keys).with_context(|| format!("in {}", path.display()))
}

fn settings(keys: &Keys) -> Result<Map<String, Value>> {
    let model = keys.model()?;
    let tokens = keys.0.texts(&Keys::whole("tokens"))?;
    let usual: &[_] = match model.as_str() {
        "bert" => &[("cls_token", "[CLS]"), ("sep_token", "[SEP]"), ("unk_token", "[UNK]")],
        "llama" | "t5" => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
        _ => &[],
    };
    let mut config = Map::from_iter(usual.iter().map(|&(name, token)| (name.into(), token.into())));
    for (name, key) in NAMED_TOKENS {
        // As in llama.cpp, an id that no token has names none.
        let id = keys.optional::<i64>(key)?.and_then(|id| usize::try_from(id).ok());
        config.extend(id.and_then(|id| tokens.iter().nth(id)).map(|token| (name.into(), token.into())));
    }
    let token_types = (model == "bert").then_some("token_type_ids");
    let inputs = ["input_ids", "attention_mask"].into_iter().chain(token_types);
    config.insert("model_input_names".into(), inputs.collect());
    config.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
    config.insert("chat_template".into(), templates(&keys.0)?);
    Ok(config)
}

fn templates(metadata: &Metadata) -> Result<Value> {
    let mut named = Vec::new();
    for key in metadata.keys() {
        let Some(suffix) = key.strip_prefix(TEMPLATE) else { continue };
        let Some(name) = suffix.strip_prefix('.').or(suffix.is_empty().then_some("default")) else {
            continue;
        };
        // In place of a template, a file may have the name of one that is built into llama.cpp.
        let source = metadata.get::<String>(key)?;
        named.extend(source.contains('{').then(|| json!({"name": name, "template": source})));
    }
    Ok(match &named[..] {
        [] => Value::Null,
        [only] if only["name"] == "default" => only["template"].clone(),
        _ => named.into(),
    })
}

/// The files in which transformers would keep the tokenizer of the GGUF file at `path`, each with its name.
pub fn as_files(path: &Path) -> Result<[(&'static str, String); 2]> {
    let encoder = convert(path, &TokenizerConfig::load(path)?)?;
    let tokenizer = encoder.to_string(false).map_err(|error| anyhow!(error))?;
    Ok([
        ("tokenizer.json", tokenizer),
        ("tokenizer_config.json", format!("{:#}\n", Value::from(config(path)?))),
    ])
}
