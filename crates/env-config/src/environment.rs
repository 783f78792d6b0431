//! The declared variables as one environment sets them, with what was wrong with it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use crate::declarations::{HOME, PREFIXES, VARIABLES};
use crate::parser::{Rejected, reads_as};
use crate::url::Url;
use crate::value::{Secret, Value};
use crate::variable::Variable;

/// A parsed snapshot of an environment. A bad value counts as unset and leaves a warning.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    values: BTreeMap<&'static str, Value>,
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
                environment.warnings.push(unknown(&name));
            }
        }
        environment
    }

    /// One line for each value that was ignored.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The variables that were given a value that they take, by name.
    pub fn given(&self) -> impl Iterator<Item = (&'static str, &Value)> {
        self.values.iter().map(|(&name, value)| (name, value))
    }

    fn set(&mut self, variable: &Variable, raw: &OsStr) {
        let name = variable.name;
        let tag = if name.starts_with("MLX_ROCM_") { "[ROCm] " } else { "" };
        let shown = variable.parser.quote(raw);
        let (values, default) = (variable.values(), variable.default);
        match variable.parser.parse(raw) {
            Ok(None) => {}
            Ok(Some(value)) => {
                let meant = raw.to_str().and_then(|text| reads_as(text.trim()));
                if matches!(value, Value::Switch(on) if meant == Some(!on)) {
                    self.warnings.push(format!(
                        "{tag}{name}={shown} means {value}, the opposite of how it reads: it takes {values}"
                    ));
                }
                if let Err(reason) = variable.field() {
                    self.warnings.push(format!("{tag}{name} has no effect: {reason}"));
                }
                self.values.insert(name, value);
            }
            Err(Rejected) => self
                .warnings
                .push(format!("{tag}{name}={shown} is ignored: it takes {values} (default: {default})")),
        }
    }

    fn report(&self, reported: &mut BTreeSet<String>, out: &mut impl Write) {
        for warning in self.warnings.iter().filter(|&warning| reported.insert(warning.clone())) {
            // A closed stderr is no reason to stop.
            let _ = writeln!(out, "warning: {warning}");
        }
    }

    pub(crate) fn value(&self, variable: &Variable) -> Option<&Value> {
        self.values.get(variable.name)
    }

    /// Its value, or else what its parser takes an unset variable to mean.
    pub(crate) fn in_force(&self, variable: &Variable) -> Option<Value> {
        self.value(variable).cloned().or_else(|| variable.parser.unset())
    }

    pub(crate) fn switch(&self, variable: &Variable) -> Option<bool> {
        let Value::Switch(on) = self.in_force(variable)? else { return None };
        Some(on)
    }

    pub(crate) fn number(&self, variable: &Variable) -> Option<usize> {
        let Value::Number(number) = self.in_force(variable)? else { return None };
        Some(number.try_into().unwrap_or(usize::MAX))
    }

    pub(crate) fn text(&self, variable: &Variable) -> Option<&str> {
        let Value::Text(text) = self.value(variable)? else { return None };
        Some(text)
    }

    pub(crate) fn url(&self, variable: &Variable) -> Option<Url> {
        let Value::Url(url) = self.value(variable)? else { return None };
        Some(url.clone())
    }

    pub(crate) fn secret(&self, variable: &Variable) -> Option<Secret> {
        let Value::Secret(secret) = self.value(variable)? else { return None };
        Some(secret.clone())
    }

    /// Expands a leading `~`, which env files and service units leave as it is.
    pub(crate) fn path(&self, variable: &Variable) -> Option<PathBuf> {
        let Value::Path(path) = self.value(variable)? else { return None };
        match (path.strip_prefix("~"), self.value(&HOME)) {
            (Ok(rest), Some(Value::Path(home))) => Some(home.join(rest)),
            _ => Some(path.clone()),
        }
    }
}

/// The warning for a name that is not declared, with the likeliest one that is.
fn unknown(name: &str) -> String {
    // Comparing takes time in the product of the lengths.
    let start = &name[..name.floor_char_boundary(64)];
    let likeness = |variable: &&Variable| strsim::normalized_damerau_levenshtein(start, variable.name);
    let nearest = VARIABLES.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let guess = nearest.map_or(String::new(), |variable| format!("did you mean {}? ", variable.name));
    format!("{} is not a variable of celer; {guess}`celer env` lists them", name.escape_debug())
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
