//! Prints the workspace's `tracing` events as plain lines on stderr, such as `note: using cpu`.

use std::{fmt, io};

use celer_env_config::LogLevel;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{self, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::Registry;

pub(crate) fn install(level: LogLevel) {
    let level = level.name().parse().unwrap_or(LevelFilter::INFO);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        // It would report a closed stderr on stderr, which panics.
        .log_internal_errors(false)
        .fmt_fields(format::debug_fn(write_field))
        .event_format(Labelled);
    // A program that offers this command may have installed a subscriber of its own, which then stays.
    _ = tracing_subscriber::registry()
        .with(lines)
        .with(Targets::new().with_target("celer", level))
        .try_init();
}

fn write_field(line: &mut Writer, field: &Field, value: &dyn fmt::Debug) -> fmt::Result {
    match field.name() {
        "message" => write!(line, " {value:?}"),
        name => write!(line, " {name}={value:?}"),
    }
}

/// Starts each line with its level, in the words that compilers use.
struct Labelled;

impl<N: for<'a> FormatFields<'a> + 'static> FormatEvent<Registry, N> for Labelled {
    fn format_event(
        &self,
        context: &FmtContext<Registry, N>,
        mut line: Writer,
        event: &Event,
    ) -> fmt::Result {
        line.write_str(match *event.metadata().level() {
            Level::ERROR => "error:",
            Level::WARN => "warning:",
            Level::INFO => "note:",
            Level::DEBUG => "debug:",
            Level::TRACE => "trace:",
        })?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
