//! Prints the workspace's `tracing` events as plain lines on stderr, such as `note: using cpu`.

mod queue;

use std::{fmt, io};

use celer_env_config::LogLevel;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{self, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, MakeWriter};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::Registry;

use self::queue::{Flush, Queue};

/// The fields that start a request's line, which read best without their names.
const BARE_FIELDS: [&str; 4] = ["message", "method", "route", "status"];

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Format {
    /// Plain lines
    Text,
    /// An object on each line
    Json,
}

pub(crate) fn install(level: LogLevel) {
    install_with(level, Format::Text, io::stderr);
}

/// The same for a server, which must never wait for the reader of its log.
pub(crate) fn install_queued(level: LogLevel, format: Format) -> io::Result<Flush> {
    let queue = Queue::start()?;
    let flush = Flush(queue.clone());
    install_with(level, format, move || queue.clone());
    Ok(flush)
}

fn install_with(
    level: LogLevel,
    format: Format,
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) {
    let level = level.name().parse().unwrap_or(LevelFilter::INFO);
    // It would report a closed stderr on stderr, which panics.
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).log_internal_errors(false);
    let lines = match format {
        Format::Text => lines.fmt_fields(format::debug_fn(write_field)).event_format(Labelled).boxed(),
        Format::Json => lines.json().flatten_event(true).with_target(false).boxed(),
    };
    // A program that offers this command may have installed a subscriber of its own, which then stays.
    _ = tracing_subscriber::registry()
        .with(lines)
        .with(Targets::new().with_target("celer", level))
        .try_init();
}

fn write_field(line: &mut Writer, field: &Field, value: &dyn fmt::Debug) -> fmt::Result {
    match field.name() {
        name if BARE_FIELDS.contains(&name) => write!(line, " {value:?}"),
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
