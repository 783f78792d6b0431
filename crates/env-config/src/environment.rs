//! The declared variables as one environment sets them, with what was wrong with it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::Write;
use std::sync::{Mutex, PoisonError};

use crate::parser::reads_as;
use crate::registry::{self, PREFIXES, VARIABLES};
use crate::shared::HOME;
use crate::value::{Rejected, Value};
use crate::values::Values;
use crate::variable::{Effect, Variable};

/// A parsed snapshot of an environment. A bad value counts as unset and leaves a warning.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    values: Values,
    warnings: Vec<String>,
}

impl Environment {
    /// Reads the process's environment, and prints to stderr each warning that it has not yet printed.
    pub fn current() -> Self {
        // With `HOME` unset, as under some service managers, the system still knows the home folder.
        let home = std::env::home_dir().map(|home| (HOME.name.into(), home.into_os_string()));
        let environment = Self::from_pairs(home.into_iter().chain(std::env::vars_os()));

        // Not through `tracing`: the log level is itself a setting, so no subscriber exists yet.
        static REPORTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        let mut reported = REPORTED.lock().unwrap_or_else(PoisonError::into_inner);
        environment.report(&mut reported, &mut std::io::stderr());
        environment
    }

    /// Parses names and values, printing nothing. Of two values for one name, the later holds.
    pub fn from_pairs(pairs: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>) -> Self {
        let mut environment = Self::default();
        for (name, raw) in pairs {
            let name = name.as_ref().to_string_lossy();
            if let Some(variable) = VARIABLES.iter().find(|variable| variable.name == name) {
                environment.set(variable, raw.as_ref());
            } else if PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
                environment.warnings.push(unknown_name_warning(&name));
            }
        }
        environment
    }

    /// One line for each value that was ignored.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub fn values(&self) -> &Values {
        &self.values
    }

    /// `NAME=value` for each variable that is set and that a backend wants in the benchmark log. The value is
    /// shown as it was understood.
    pub fn benchmark_entries(&self) -> Vec<String> {
        let mut entries = Vec::new();
        for variable in registry::benchmark_variables() {
            if let Some(value) = self.values.given(variable) {
                entries.push(format!("{}={value}", variable.name));
            }
        }
        entries
    }

    fn set(&mut self, variable: &Variable, raw: &OsStr) {
        let name = variable.name;
        let shown = variable.parser.quote(raw);
        let accepted = variable.values();
        let mut warn = |warning: String| {
            self.warnings.push(format!("{}{warning}", registry::warning_tag(variable)));
        };
        match variable.parser.parse(raw) {
            Ok(None) => {}
            Ok(Some(value)) => {
                if reads_as_its_opposite(raw, &value) {
                    warn(format!(
                        "{name}={shown} means {value}, the opposite of how it reads: it takes {accepted}"
                    ));
                }
                if let Effect::None(reason) = variable.effect {
                    warn(format!("{name} has no effect: {reason}"));
                }
                self.values.insert(variable, value);
            }
            Err(Rejected) => {
                let default = variable.default;
                warn(format!("{name}={shown} is ignored: it takes {accepted} (default: {default})"));
            }
        }
    }

    fn report(&self, reported: &mut BTreeSet<String>, out: &mut impl Write) {
        for warning in &self.warnings {
            if reported.insert(warning.clone()) {
                // A closed stderr is no reason to stop.
                let _ = writeln!(out, "warning: {warning}");
            }
        }
    }
}

/// Whether a switch was turned on by a word such as `off`, or off by a word such as `true`.
fn reads_as_its_opposite(raw: &OsStr, value: &Value) -> bool {
    let Value::Switch(on) = value else { return false };
    let Some(text) = raw.to_str() else { return false };
    reads_as(text.trim()) == Some(!on)
}

/// The warning for a name that is not declared, with the likeliest one that is.
fn unknown_name_warning(name: &str) -> String {
    // Comparing takes time in the product of the lengths.
    let start = &name[..name.floor_char_boundary(64)];
    let likeness = |variable: &Variable| strsim::normalized_damerau_levenshtein(start, variable.name);
    let suggestion = match VARIABLES.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) => format!("did you mean {}? ", nearest.name),
        None => String::new(),
    };
    format!("{} is not a variable of celer; {suggestion}`celer env` lists them", name.escape_debug())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_is_printed_once_however_often_the_environment_is_read() {
        let (mut reported, mut out) = (BTreeSet::new(), Vec::new());
        for level in ["loud", "loud", "louder"] {
            Environment::from_pairs([("CELER_LOG", level)]).report(&mut reported, &mut out);
        }
        let out = String::from_utf8(out).unwrap();
        let starts: Vec<_> = out.lines().map(|line| line.split(" is ").next().unwrap()).collect();
        assert_eq!(starts, [r#"warning: CELER_LOG="loud""#, r#"warning: CELER_LOG="louder""#]);
    }
}
