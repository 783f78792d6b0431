//! The parsed values of an environment's variables, from which settings are resolved.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::secret::Secret;
use crate::shared::HOME;
use crate::url::Url;
use crate::value::Value;
use crate::variable::Variable;

/// The variables that were given a value that they accept. Each getter gives `None` for a value of another type.
#[derive(Clone, Debug, Default)]
pub struct Values(BTreeMap<&'static str, Value>);

impl Values {
    /// Whether no variable was given a value.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn insert(&mut self, variable: &Variable, value: Value) {
        self.0.insert(variable.name, value);
    }

    pub(crate) fn given(&self, variable: &Variable) -> Option<&Value> {
        self.0.get(variable.name)
    }

    /// Its value, or else what its parser takes an unset variable to mean.
    pub(crate) fn in_force(&self, variable: &Variable) -> Option<Value> {
        self.given(variable).cloned().or_else(|| variable.parser.unset())
    }

    /// The setting that was given, or else its parser's default.
    pub fn switch(&self, variable: &Variable) -> Option<bool> {
        let Value::Switch(on) = self.in_force(variable)? else { return None };
        Some(on)
    }

    /// Whether a switch is on. One that is unset and has no default is not.
    pub fn is_on(&self, variable: &Variable) -> bool {
        self.switch(variable) == Some(true)
    }

    /// The number that was given, or else its parser's default.
    pub fn number(&self, variable: &Variable) -> Option<usize> {
        let Value::Number(number) = self.in_force(variable)? else { return None };
        Some(number.try_into().unwrap_or(usize::MAX))
    }

    /// The text that was given.
    pub fn text(&self, variable: &Variable) -> Option<&str> {
        let Value::Text(text) = self.given(variable)? else { return None };
        Some(text)
    }

    pub fn url(&self, variable: &Variable) -> Option<Url> {
        let Value::Url(url) = self.given(variable)? else { return None };
        Some(url.clone())
    }

    pub fn secret(&self, variable: &Variable) -> Option<Secret> {
        let Value::Secret(secret) = self.given(variable)? else { return None };
        Some(secret.clone())
    }

    /// The path that was given. A leading `~` is expanded, because env files and service units leave it as it is.
    pub fn path(&self, variable: &Variable) -> Option<PathBuf> {
        let Value::Path(path) = self.given(variable)? else { return None };
        Some(self.with_home(path))
    }

    pub(crate) fn with_home(&self, path: &Path) -> PathBuf {
        match (path.strip_prefix("~"), self.given(&HOME)) {
            (Ok(rest), Some(Value::Path(home))) => home.join(rest),
            _ => path.into(),
        }
    }
}
