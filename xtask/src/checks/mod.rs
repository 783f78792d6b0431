//! The checks that `verify` runs, and what they report.

pub(crate) mod agents;
pub(crate) mod crates;
mod cross;
pub(crate) mod cuda;
pub(crate) mod design;
pub(crate) mod env;
pub(crate) mod fuzz;
pub(crate) mod kernels;
mod library;
pub(crate) mod links;
pub(crate) mod metal;
pub(crate) mod neon;
pub(crate) mod page;
pub(crate) mod python;
pub(crate) mod retrieval;
pub(crate) mod rocm;
pub(crate) mod suites;
pub(crate) mod tidy;
pub(crate) mod tools;

use std::fmt;
use std::process::Command;

use anyhow::Result;

use crate::outcome::Outcome;
use crate::process;
use crate::source::Source;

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

/// For a check that is one command, which is quick or keeps track of what has changed by itself.
fn passes(command: &mut Command) -> Result<Outcome> {
    process::run(command)?;
    Ok(Outcome::Passed)
}

/// The runs of letters, digits and underscores in a text.
fn names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|name| !name.is_empty())
}
