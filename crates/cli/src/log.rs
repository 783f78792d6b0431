//! Prints the workspace's `tracing` events as plain lines on stderr.

use std::fmt::{Debug, Write};

use celer_env_config::LogLevel;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

struct Lines(LevelFilter);

pub(crate) fn install(level: LogLevel) {
    _ = tracing::subscriber::set_global_default(Lines(level.name().parse().unwrap_or(LevelFilter::INFO)));
}

impl Subscriber for Lines {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && *metadata.level() <= self.0 && metadata.target().starts_with("celer")
    }

    fn event(&self, event: &Event) {
        let mut line = String::from(match *event.metadata().level() {
            Level::ERROR => "error:",
            Level::WARN => "warning:",
            Level::INFO => "note:",
            Level::DEBUG => "debug:",
            Level::TRACE => "trace:",
        });
        event.record(&mut |field: &Field, value: &dyn Debug| {
            _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        notice!("{line}");
    }

    // No span is ever enabled.
    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
