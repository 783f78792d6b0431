//! The checks that `verify` runs, and what they report.

pub(crate) mod crates;
pub(crate) mod design;
pub(crate) mod env;
pub(crate) mod kernels;
pub(crate) mod links;
pub(crate) mod metal;
pub(crate) mod neon;
pub(crate) mod rocm;
pub(crate) mod tidy;
pub(crate) mod tools;

use std::fmt;

use crate::source::Source;

/// How a check that did not fail ended.
pub(crate) enum Outcome {
    Passed,
    /// What is missing, and how to get it.
    Skipped(&'static str),
}

/// One broken rule, and where.
pub(crate) struct Finding {
    place: String,
    message: String,
}

impl Finding {
    fn at(source: &Source, line: usize, message: impl Into<String>) -> Self {
        Self::within(format!("{}:{line}", source.path), message)
    }

    fn within(path: impl Into<String>, message: impl Into<String>) -> Self {
        Self { place: path.into(), message: message.into() }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.place, self.message)
    }
}

/// The runs of letters, digits and underscores in a text.
fn names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|name| !name.is_empty())
}
