//! One command of a check.

use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::inputs::Inputs;
use crate::outcome::Outcome;
use crate::process;

pub(crate) struct Job {
    /// Its pass is remembered under this name.
    pub(super) name: String,
    pub(crate) command: Command,
    /// `None` if they are not known, so that the job always runs.
    pub(super) inputs: Option<Inputs>,
    /// What it must print, to show that it tested what it was meant to.
    expected: Vec<String>,
}

impl Job {
    pub(crate) fn new(name: impl Into<String>, command: Command, inputs: Inputs) -> Self {
        Self { inputs: Some(inputs), ..Self::always(name, command) }
    }

    /// A job that is never left out.
    pub(crate) fn always(name: impl Into<String>, command: Command) -> Self {
        Self { name: name.into(), command, inputs: None, expected: Vec::new() }
    }

    pub(crate) fn must_print(mut self, text: impl Into<String>) -> Self {
        self.expected.push(text.into());
        self
    }

    /// Its output is shown only if it fails, since other jobs run beside it.
    pub(super) fn run(mut self) -> Result<Outcome> {
        let start = Instant::now();
        let output = process::read(&mut self.command)?;
        for text in &self.expected {
            ensure!(output.contains(text), "it did not print {text:?}:\n{output}");
        }
        let tests = match passed_tests(&output) {
            0 => String::new(),
            count => format!("{count} passed in "),
        };
        eprintln!("ok        {} ({tests}{:.1} s)", self.name, start.elapsed().as_secs_f32());
        Ok(Outcome::Passed)
    }
}

/// Adds up the summaries that Rust's test harness prints.
fn passed_tests(output: &str) -> usize {
    let summaries = output.lines().filter_map(|line| line.strip_prefix("test result: ok. "));
    summaries.filter_map(|summary| summary.split(' ').next()?.parse::<usize>().ok()).sum()
}
