//! What `celer env` prints.

use std::fmt;

use serde::Serialize;

use crate::environment::Environment;
use crate::markdown::plain;
use crate::registry::VARIABLES;
use crate::settings::Settings;
use crate::shared as var;
use crate::value::Value;
use crate::values::Values;
use crate::variable::{Effect, Variable};

/// Every variable with its setting in force. It prints as text and serialises as an array.
#[derive(Debug, Serialize)]
pub struct Description(pub Vec<Entry>);

/// One variable of a [`Description`].
#[derive(Debug, Serialize)]
pub struct Entry {
    pub name: &'static str,
    pub values: String,
    pub default: String,
    /// The parsed setting in force; `None` where nothing is set and the choice is made later.
    pub value: Option<Value>,
    /// False for a name that is only recognised.
    pub effective: bool,
    /// Whether the environment gives it a value. `HOME` always has one, which says nothing of celer.
    #[serde(skip)]
    pub is_set: bool,
    #[serde(skip)]
    variable: &'static Variable,
}

impl Environment {
    pub fn describe(&self) -> Description {
        let settings = Settings::resolve(self.values());
        let entry = |variable: &'static Variable| Entry {
            name: variable.name,
            values: plain(&variable.values()),
            default: plain(variable.default),
            value: value_in_force(variable, self.values(), &settings),
            effective: variable.field().is_some(),
            is_set: self.values().given(variable).is_some() && variable.name != var::HOME.name,
            variable,
        };
        Description(VARIABLES.iter().map(entry).collect())
    }
}

/// A variable that falls back on others is shown as the setting that they resolve to.
fn value_in_force(variable: &Variable, values: &Values, settings: &Settings) -> Option<Value> {
    let hub = &settings.hub;
    match variable.name {
        name if name == var::CELER_CACHE_DIR.name => settings.kernel_cache.clone().map(Value::Path),
        name if name == var::HF_HOME.name => hub.home.clone().map(Value::Path),
        name if name == var::HF_HUB_CACHE.name => hub.cache.clone().map(Value::Path),
        name if name == var::HF_ENDPOINT.name => Some(Value::Url(hub.endpoint.clone())),
        name if name == var::HF_TOKEN.name => hub.token.clone().map(Value::Secret),
        name if name == var::HF_TOKEN_PATH.name => hub.token_path.clone().map(Value::Path),
        _ => values.in_force(variable),
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sections = self.0.chunk_by(|a, b| a.variable.section == b.variable.section);
        for (index, entries) in sections.enumerate() {
            if index > 0 {
                writeln!(f)?;
            }
            let section = entries[0].variable.section;
            match section.subtitle {
                Some(subtitle) => writeln!(f, "{}: {subtitle}", section.title)?,
                None => writeln!(f, "{}", section.title)?,
            }
            for entry in entries {
                write_entry(f, entry)?;
            }
        }
        Ok(())
    }
}

fn write_entry(f: &mut fmt::Formatter<'_>, entry: &Entry) -> fmt::Result {
    match &entry.value {
        Some(value) => writeln!(f, "  {} = {value}", entry.name)?,
        None => writeln!(f, "  {} is unset", entry.name)?,
    }
    writeln!(f, "      {}", plain(entry.variable.purpose))?;
    if let Effect::None(reason) = entry.variable.effect {
        writeln!(f, "      No effect: {}.", plain(reason))?;
    }
    writeln!(f, "      Values: {}. Default: {}.", entry.values, entry.default)
}
