//! A model's `config.json`, read key by key so that every error names its key.

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// The text model's configuration. A key whose value is null counts as absent.
#[derive(Clone, Debug, Default)]
pub struct Config(Map<String, Value>);

impl Config {
    pub fn new(keys: Map<String, Value>) -> Self {
        Self(keys)
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.0.get(key).filter(|value| !value.is_null());
        value.map(T::deserialize).transpose().with_context(|| format!("the config's `{key}` is not valid"))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.with_context(|| format!("the config has no `{key}`"))
    }
}
