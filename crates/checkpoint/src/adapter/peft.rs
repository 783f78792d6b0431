//! What [PEFT](https://github.com/huggingface/peft)'s `adapter_config.json` says about each module.

use anyhow::{Context, Result, ensure};
use celer_core::Config;
use fancy_regex::Regex;
use serde_json::Value;

/// Settings that turn LoRA into something else.
const VARIANTS: [&str; 8] = [
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
];

/// The ways to start training that leave the base weights as they are.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

pub(super) struct PeftConfig {
    config: Config,
    ranks: Patterns,
    alphas: Patterns,
    /// The tails of the names of the tensors that it adapts by themselves, and not as modules.
    target_parameters: Vec<String>,
}

impl PeftConfig {
    pub(super) fn new(config: Config) -> Result<Self> {
        config.only("peft_type", "LORA")?;
        for key in VARIANTS {
            let off = |value: Value| value == false || value.as_array().is_some_and(Vec::is_empty);
            ensure!(
                config.optional(key)?.is_none_or(off),
                config.invalid(key, "off; merge such an adapter first")
            );
        }
        let start = config.optional::<Value>("init_lora_weights")?;
        ensure!(
            start.as_ref().and_then(Value::as_str).is_none_or(|name| PLAIN_STARTS.contains(&name)),
            config.invalid("init_lora_weights", "true; have PEFT convert the adapter to plain LoRA")
        );
        let ranks = Patterns::new(&config, "rank_pattern")?;
        let alphas = Patterns::new(&config, "alpha_pattern")?;
        let target_parameters = config.optional("target_parameters")?.unwrap_or_default();
        Ok(Self { config, ranks, alphas, target_parameters })
    }

    /// Whether `target_parameters` covers a tensor, whose name is spelt as PEFT saw it.
    pub(super) fn targets_parameter(&self, name: &str) -> bool {
        let covers = |target: &String| name == target || name.ends_with(&format!(".{target}"));
        self.target_parameters.iter().any(covers)
    }

    /// Whether it takes each matrix of a stack for `[inputs, outputs]`, however the model stores it. PEFT did so
    /// until version 0.19, and has recorded its version since 0.18.
    pub(super) fn takes_stacks_as_transposed(&self) -> Result<bool> {
        let version = self.config.optional::<String>("peft_version")?;
        Ok(version.is_none_or(|version| version.starts_with("0.18.")))
    }

    /// Whether a change to the embedding table also changes a head that is tied to it.
    pub(super) fn ties_head(&self) -> Result<bool> {
        self.config.flag("ensure_weight_tying")
    }

    /// The scale of factors of rank `rank`. `module` is spelt as PEFT saw it, with any wrapper's prefix. For a
    /// [target parameter](Self::targets_parameter), it is the tensor's name.
    pub(super) fn scale(&self, module: &str, rank: usize) -> Result<f32> {
        let stated_rank = self.ranks.find(module)?.unwrap_or(ConfigKey { section: &self.config, key: "r" });
        ensure!(
            stated_rank.section.get::<usize>(stated_rank.key)? == rank,
            stated_rank
                .section
                .invalid(stated_rank.key, format_args!("{rank}, the rank of the factors for `{module}`"))
        );
        let alpha =
            self.alphas.find(module)?.unwrap_or(ConfigKey { section: &self.config, key: "lora_alpha" });
        let divisor = if self.config.flag("use_rslora")? { (rank as f32).sqrt() } else { rank as f32 };
        Ok(finite(alpha.section, alpha.key)? / divisor)
    }
}

pub(super) fn finite(config: &Config, key: &str) -> Result<f32> {
    let value: f32 = config.get(key)?;
    ensure!(value.is_finite(), config.invalid(key, "finite"));
    Ok(value)
}

/// A section whose keys are regular expressions. One covers a module if it matches the whole name, or all
/// that follows one of its dots, and the first that does so wins.
struct Patterns {
    section: Config,
    keys: Vec<Key>,
}

/// Where a value is stated, so that an error can name the place.
struct ConfigKey<'a> {
    section: &'a Config,
    key: &'a str,
}

struct Key {
    text: String,
    /// A plain name has none. Some adapters list every module, which is too many to compile.
    regex: Option<Regex>,
}

impl Patterns {
    fn new(config: &Config, name: &str) -> Result<Self> {
        let section = config.section(name)?.unwrap_or_default();
        let parse = |text| {
            Key::new(text).with_context(|| format!("the key `{text}` of `{name}` is no regular expression"))
        };
        let keys = section.keys().map(parse).collect::<Result<_>>()?;
        Ok(Self { section, keys })
    }

    /// The first key that covers `module`.
    fn find(&self, module: &str) -> Result<Option<ConfigKey<'_>>> {
        for key in &self.keys {
            if key.covers(module).with_context(|| format!("can't match `{}` with `{module}`", key.text))? {
                return Ok(Some(ConfigKey { section: &self.section, key: &key.text }));
            }
        }
        Ok(None)
    }
}

impl Key {
    fn new(text: &str) -> Result<Self> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._".contains(&byte));
        let regex = if is_plain { None } else { Some(Regex::new(&format!(r"^(.*\.)?({text})$"))?) };
        Ok(Self { text: text.into(), regex })
    }

    fn covers(&self, module: &str) -> Result<bool> {
        if let Some(regex) = &self.regex {
            return Ok(regex.is_match(module)?);
        }
        let Some(start) = module.len().checked_sub(self.text.len()) else { return Ok(false) };
        let (before, tail) = module.as_bytes().split_at(start);
        // Even in a plain name, a dot stands for any character.
        let fits = |(wanted, found): (u8, &u8)| wanted == b'.' || wanted == *found;
        let starts_a_part = before.last().is_none_or(|&last| last == b'.');
        Ok(starts_a_part && self.text.bytes().zip(tail).all(fits))
    }
}
