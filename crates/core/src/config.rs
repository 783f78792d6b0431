//! A model's `config.json`, read key by key so that every error names its key.

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// A family's own name for a key that the shared blocks read.
#[derive(Clone, Copy, Debug)]
pub struct Alias {
    pub usual: &'static str,
    pub own: &'static str,
}

/// The text model's configuration, over its family's defaults.
#[derive(Clone, Debug, Default)]
pub struct Config {
    keys: Map<String, Value>,
    defaults: Map<String, Value>,
    aliases: &'static [Alias],
    /// Where a section stands in its file, such as `rope_scaling.`.
    path: String,
}

impl Config {
    /// Like the bound on widths, it is far past any real model, and keeps products of sizes from overflowing.
    pub const MAX_COUNT: usize = 1 << 12;
    const MAX_WIDTH: usize = 1 << 22;

    pub fn new(mut keys: Map<String, Value>) -> Self {
        keys.values_mut().for_each(whole_floats_to_integers);
        Self { keys, ..Self::default() }
    }

    pub fn with_defaults(self, defaults: Map<String, Value>) -> Self {
        Self { defaults, ..self }
    }

    pub fn with_aliases(self, aliases: &'static [Alias]) -> Self {
        Self { aliases, ..self }
    }

    /// A copy that states a value which its family derives from other keys, or which holds only for some layers.
    pub fn with(&self, key: &str, value: impl Into<Value>) -> Self {
        let mut copy = self.clone();
        copy.keys.insert(self.spelling(key).to_owned(), value.into());
        copy
    }

    /// Whether the file itself gives `key` a value.
    pub fn states(&self, key: &str) -> bool {
        self.keys.get(self.spelling(key)).is_some_and(|value| !value.is_null())
    }

    /// The keys that the file itself has.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.keys.keys().map(String::as_str)
    }

    /// A setting that null turns off, even where the family has a default.
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let key = self.spelling(key);
        let value = self.keys.get(key).or_else(|| self.defaults.get(key));
        value.filter(|value| !value.is_null()).map(|value| self.parse(key, value)).transpose()
    }

    /// A setting that must have a value. Null stands for the family's default.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        let key = self.spelling(key);
        self.parse(key, self.value(key).with_context(|| format!("the config has no `{}{key}`", self.path))?)
    }

    /// A switch, which is off unless the file or the family says otherwise.
    pub fn flag(&self, key: &str) -> Result<bool> {
        self.value(key).map_or(Ok(false), |value| self.parse(key, value))
    }

    /// A number of layers, heads or experts, or a head's size.
    pub fn count(&self, key: &str) -> Result<usize> {
        self.bounded(key, Self::MAX_COUNT)
    }

    /// The width of a value, or the size of a vocabulary.
    pub fn width(&self, key: &str) -> Result<usize> {
        self.bounded(key, Self::MAX_WIDTH)
    }

    /// A number of tokens.
    pub fn length(&self, key: &str) -> Result<usize> {
        self.bounded(key, i32::MAX as usize)
    }

    /// A finite number above zero.
    pub fn positive(&self, key: &str) -> Result<f32> {
        let value: f32 = self.get(key)?;
        ensure!(value > 0.0 && value.is_finite(), self.invalid(key, "a finite number above zero"));
        Ok(value)
    }

    /// An [optional](Self::optional) setting, checked by `read`: `config.maybe("head_dim", Config::count)`.
    pub fn maybe<T>(&self, key: &str, read: fn(&Self, &str) -> Result<T>) -> Result<Option<T>> {
        self.optional::<Value>(key)?.map(|_| read(self, key)).transpose()
    }

    /// The object at `key`, unless it is absent or empty.
    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        let keys = self.optional::<Map<_, _>>(key)?.filter(|keys| !keys.is_empty());
        Ok(keys.map(|keys| Self { keys, path: format!("{}{key}.", self.path), ..Self::default() }))
    }

    /// Refuses a setting that would change the maths, unless it has the one value that is implemented.
    pub fn only(&self, key: &str, supported: impl Into<Value>) -> Result<()> {
        let supported = supported.into();
        ensure!(self.value(key).is_none_or(|value| *value == supported), self.invalid(key, supported));
        Ok(())
    }

    /// The error for a value that can't be used.
    pub fn invalid(&self, key: &str, expected: impl std::fmt::Display) -> anyhow::Error {
        let key = self.spelling(key);
        let found = self.value(key).unwrap_or(&Value::Null);
        anyhow!("the config's `{}{key}` is {:.80}, but it must be {expected}", self.path, found.to_string())
    }

    /// The family's own name for `key`, if the file or the defaults use that.
    fn spelling<'a>(&self, key: &'a str) -> &'a str {
        let is_used = |own| self.keys.contains_key(own) || self.defaults.contains_key(own);
        self.aliases
            .iter()
            .find(|alias| alias.usual == key && is_used(alias.own))
            .map_or(key, |alias| alias.own)
    }

    fn value(&self, key: &str) -> Option<&Value> {
        let key = self.spelling(key);
        [&self.keys, &self.defaults].into_iter().filter_map(|map| map.get(key)).find(|value| !value.is_null())
    }

    fn parse<T: DeserializeOwned>(&self, key: &str, value: &Value) -> Result<T> {
        let key = self.spelling(key);
        T::deserialize(value).with_context(|| format!("the config's `{}{key}` is not valid", self.path))
    }

    fn bounded(&self, key: &str, max: usize) -> Result<usize> {
        let value = self.get::<Value>(key)?.as_u64().and_then(|value| usize::try_from(value).ok());
        let value = value.filter(|value| (1..=max).contains(value));
        value.ok_or_else(|| self.invalid(key, format_args!("a whole number from 1 to {max}")))
    }
}

/// Lets `4096.0` serve as a size. An integer already serves as a float.
fn whole_floats_to_integers(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(whole_floats_to_integers),
        Value::Object(keys) => keys.values_mut().for_each(whole_floats_to_integers),
        Value::Number(number) => {
            if let Some(whole) = number.as_f64().filter(|float| float.fract() == 0.0 && float.abs() < 1e15) {
                *value = (whole as i64).into();
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn null_turns_an_option_off_but_leaves_a_required_value_to_its_default() {
        let config = Config::new(from_value(json!({"window": null, "eps": null})).unwrap())
            .with_defaults(from_value(json!({"window": 8, "eps": 0.5, "cap": 30})).unwrap());
        assert_eq!(config.maybe("window", Config::length).unwrap(), None);
        assert_eq!(config.maybe("cap", Config::positive).unwrap(), Some(30.0));
        assert_eq!(config.positive("eps").unwrap(), 0.5);
    }

    #[test]
    fn a_familys_own_key_wins_and_is_the_one_that_errors_name() {
        const ALIASES: [Alias; 2] =
            [Alias { usual: "width", own: "ff" }, Alias { usual: "eps", own: "tiny" }];
        let config =
            Config::new(from_value(json!({"width": 8, "ff": 0, "eps": 0.5})).unwrap()).with_aliases(&ALIASES);
        assert!(config.width("width").unwrap_err().to_string().contains("`ff` is 0"));
        assert_eq!(config.with("width", 3).width("width").unwrap(), 3);
        assert_eq!(config.positive("eps").unwrap(), 0.5);
    }

    #[test]
    fn errors_give_the_whole_path_and_the_value() {
        let config = Config::new(from_value(json!({"rope": {"heads": 0}})).unwrap());
        let error = config.section("rope").unwrap().unwrap().count("heads").unwrap_err();
        assert!(error.to_string().contains("`rope.heads` is 0"), "{error}");
    }
}
