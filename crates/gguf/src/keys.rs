//! The keys that take the place of a config. All of a model's start with its architecture's name.

use anyhow::{Context, Result, anyhow};
use celer_core::Config;
use celer_gguf_file::Metadata;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::ollama;

#[derive(Clone, Copy)]
pub(crate) struct Keys<'a> {
    pub(crate) metadata: &'a Metadata,
    pub(crate) prefix: &'a str,
}

/// A setting that may be given once for all layers.
#[derive(Deserialize)]
#[serde(untagged)]
pub(crate) enum PerLayer<One, Each> {
    All(One),
    Each(Vec<Each>),
}

impl Keys<'_> {
    /// The whole key, as the file spells it.
    fn spelled(&self, key: &str) -> String {
        let whole = |key| format!("{}.{key}", self.prefix);
        let usual = whole(key);
        let other = ollama::spelling_of(key).map(whole);
        other.filter(|other| !self.metadata.has(&usual) && self.metadata.has(other)).unwrap_or(usual)
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.metadata.has(&self.spelled(key))
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.metadata.get(&self.spelled(key))
    }

    pub(crate) fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.optional(&self.spelled(key))
    }

    /// A number of layers, heads or the like.
    pub(crate) fn count(&self, key: &str) -> Result<usize> {
        self.optional_count(key)?.with_context(|| format!("the file has no `{}`", self.spelled(key)))
    }

    pub(crate) fn optional_count(&self, key: &str) -> Result<Option<usize>> {
        match self.of_some_layers::<usize>(key)? {
            Some(0) => Err(self.invalid(key, "above zero")),
            Some(count) if count > Config::MAX_COUNT => {
                Err(self.invalid(key, &format!("at most {}, not {count}", Config::MAX_COUNT)))
            }
            count => Ok(count),
        }
    }

    /// A setting that may be listed for each layer, with zero for the layers that have no use for it.
    pub(crate) fn of_some_layers<T>(&self, key: &str) -> Result<Option<T>>
    where
        T: DeserializeOwned + Default + PartialEq,
    {
        let mut values = match self.optional::<PerLayer<T, T>>(key)? {
            None => return Ok(None),
            Some(PerLayer::All(value)) => return Ok(Some(value)),
            Some(PerLayer::Each(values)) => values,
        };
        values.retain(|value| *value != T::default());
        values.dedup();
        if values.len() > 1 {
            return Err(self.invalid(key, "the same for every layer"));
        }
        Ok(Some(values.pop().unwrap_or_default()))
    }

    /// States each of transformers' keys in `config` for which the file has GGUF's.
    pub(crate) fn copy(&self, config: &mut Value, keys: &[(&str, &str)]) -> Result<()> {
        for &(key, source) in keys {
            match self.optional::<Value>(source)? {
                Some(Value::Null) => return Err(self.invalid(source, "a finite number")),
                Some(value) => config[key] = value,
                None => {}
            }
        }
        Ok(())
    }

    pub(crate) fn invalid(&self, key: &str, expected: &str) -> anyhow::Error {
        anyhow!("the file's `{}` must be {expected}", self.spelled(key))
    }
}
