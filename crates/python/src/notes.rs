//! Keeps the library's `tracing` events until Python hands them to `logging`.

use std::fmt::{self, Write};
use std::sync::LazyLock;

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

/// Python takes them whenever it waits for a job. If it never does again, later ones are dropped.
const MOST_KEPT: usize = 4096;

/// A level of `logging`, and a message.
type Note = (u8, String);

static NOTES: LazyLock<(flume::Sender<Note>, flume::Receiver<Note>)> =
    LazyLock::new(|| flume::bounded(MOST_KEPT));

/// Importing the module must not do this, since the command installs a subscriber of its own.
pub(crate) fn start_keeping() {
    let ours = Targets::new().with_target("celer", Level::DEBUG);
    _ = tracing_subscriber::registry().with(Keeper).with(ours).try_init();
}

/// The notes since the last call.
#[pyfunction]
pub(crate) fn take_notes() -> Vec<Note> {
    NOTES.1.try_iter().collect()
}

struct Keeper;

impl<S: Subscriber> Layer<S> for Keeper {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            Level::INFO => 20,
            Level::DEBUG | Level::TRACE => 10,
        };
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            }
        });
        _ = NOTES.0.try_send((level, message));
    }
}
