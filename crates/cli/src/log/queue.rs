//! Writes to stderr on a thread of its own.
//!
//! A server logs on the thread that serves its connections. If nobody read its stderr, that thread would stop as soon as
//! the pipe was full. `tracing-appender` does this job too, but prints to stderr when it gives up on stderr.

use std::io::{self, Write};
use std::sync::mpsc::{self, Sender, SyncSender};
use std::thread;
use std::time::Duration;

/// Lines that may wait for a slow reader. Any more are lost.
const WAITING_LINES: usize = 16 << 10;
/// How long the process waits for the last lines to be read.
const PATIENCE: Duration = Duration::from_secs(2);

enum Message {
    Line(Vec<u8>),
    /// Its channel closes once the lines before it are written.
    Mark(#[expect(dead_code, reason = "it is held to be dropped")] Sender<()>),
}

#[derive(Clone)]
pub(super) struct Queue(SyncSender<Message>);

/// Dropping it waits until what was logged so far has been written.
pub(crate) struct Flush(pub(super) Queue);

impl Queue {
    pub(super) fn start() -> io::Result<Self> {
        let (sender, messages) = mpsc::sync_channel(WAITING_LINES);
        thread::Builder::new().name("celer-log".into()).spawn(move || {
            for message in messages {
                if let Message::Line(line) = message {
                    _ = io::stderr().write_all(&line);
                }
            }
        })?;
        Ok(Self(sender))
    }
}

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        _ = self.0.try_send(Message::Line(line.into()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let (mark, passed) = mpsc::channel();
        _ = self.0.try_send(Message::Mark(mark));
        _ = passed.recv_timeout(PATIENCE);
        Ok(())
    }
}

impl Drop for Flush {
    fn drop(&mut self) {
        _ = self.0.flush();
    }
}
