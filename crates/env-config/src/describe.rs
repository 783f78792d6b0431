//! What `celer env` prints.

use std::fmt;

use serde::Serialize;

use crate::declarations::VARIABLES;
use crate::environment::Environment;
use crate::settings::Settings;
use crate::value::Value;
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
    #[serde(skip)]
    variable: &'static Variable,
}

impl Environment {
    pub fn describe(&self) -> Description {
        let settings = Settings::resolve(self);
        let entry = |variable: &'static Variable| Entry {
            name: variable.name,
            values: plain(&variable.values()),
            default: plain(variable.default),
            value: match variable.effect {
                Effect::Sets { in_force, .. } => in_force(&settings),
                Effect::Informs { .. } | Effect::None { .. } => self.in_force(variable),
            },
            effective: variable.field().is_ok(),
            variable,
        };
        Description(VARIABLES.iter().map(entry).collect())
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, group) in self.0.chunk_by(|a, b| a.variable.group == b.variable.group).enumerate() {
            let gap = if index == 0 { "" } else { "\n" };
            let section = group[0].variable.group;
            let part = section.subtitle().map_or(String::new(), |part| format!(": {part}"));
            writeln!(f, "{gap}{}{part}", section.title())?;
            for entry in group {
                match &entry.value {
                    Some(value) => writeln!(f, "  {} = {value}", entry.name)?,
                    None => writeln!(f, "  {} is unset", entry.name)?,
                }
                writeln!(f, "      {}", plain(entry.variable.purpose))?;
                if let Err(reason) = entry.variable.field() {
                    writeln!(f, "      No effect: {}.", plain(reason))?;
                }
                writeln!(f, "      Values: {}. Default: {}.", entry.values, entry.default)?;
            }
        }
        Ok(())
    }
}

fn plain(markdown: &str) -> String {
    markdown.replace('`', "")
}
