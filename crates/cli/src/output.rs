//! Printing that never panics, and the errors that have an exit status of their own.

use std::fmt;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};

/// Prints a result at once.
macro_rules! out {
    ($($arg:tt)*) => { $crate::output::write(format_args!($($arg)*)) };
}

macro_rules! outln {
    ($($arg:tt)*) => { out!("{}\n", format_args!($($arg)*)) };
}

/// Prints a line on stderr, if that is still open.
macro_rules! notice {
    ($($arg:tt)*) => {
        _ = std::io::Write::write_all(&mut std::io::stderr(), (format!($($arg)*) + "\n").as_bytes())
    };
}

pub(crate) fn write(text: fmt::Arguments) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_fmt(text).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(anyhow::Error::msg(ClosedPipe)),
        result => result.context("cannot write to stdout"),
    }
}

/// The reader of stdout has had enough, which is no failure.
#[derive(Debug)]
pub(crate) struct ClosedPipe;

impl fmt::Display for ClosedPipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("stdout is closed")
    }
}

/// Arguments that can't go together, which gives exit status 2.
#[derive(Debug)]
pub(crate) struct BadUsage(String);

impl fmt::Display for BadUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub(crate) fn bad_usage(message: impl fmt::Display) -> anyhow::Error {
    anyhow::Error::msg(BadUsage(format!("{message:#}")))
}
