//! The checks that `verify` runs, and what they report.

pub(crate) mod agents;
pub(crate) mod crates;
mod cross;
pub(crate) mod design;
pub(crate) mod env;
pub(crate) mod fuzz;
pub(crate) mod kernels;
pub(crate) mod links;
pub(crate) mod metal;
pub(crate) mod neon;
pub(crate) mod rocm;
pub(crate) mod tidy;
pub(crate) mod tools;

use std::{fmt, panic, thread};

use anyhow::Result;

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

/// Gives each part a thread, and returns their results in order.
pub(crate) fn at_once<T: Send, R: Send>(
    parts: impl IntoIterator<Item = T>,
    run: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let running = Vec::from_iter(parts.into_iter().map(|part| scope.spawn(|| run(part))));
        running.into_iter().map(|part| part.join().unwrap_or_else(|why| panic::resume_unwind(why))).collect()
    })
}

/// Runs the parts of a check at once, and fails if any does.
fn side_by_side<T: Send, const N: usize>(
    parts: [T; N],
    check: impl Fn(T) -> Result<Outcome> + Sync,
) -> Result<Outcome> {
    let mut outcomes = at_once(parts, check).into_iter();
    outcomes.find(|outcome| !matches!(outcome, Ok(Outcome::Passed))).unwrap_or(Ok(Outcome::Passed))
}

/// The runs of letters, digits and underscores in a text.
fn names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|name| !name.is_empty())
}
