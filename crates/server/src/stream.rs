//! Sends a generation to its client as a stream of events.
//!
//! A task of its own writes the events as the tokens come, however slowly the client reads. So all that waits for a
//! slow reader is in one queue, where it is counted.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, stream};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::timeout;

use crate::budget::Reservation;
use crate::connection::Working;
use crate::error::Error;
use crate::generation::Generation;
use crate::respond::{Events, Framing, Writer};

/// Deltas that are ready go out together, up to about this size.
const WRITE_BYTES: usize = 32 << 10;
/// What a write takes in the queue beside its own bytes.
const ENTRY_BYTES: usize = 64;

/// Dropping the response's body cancels the replies.
pub(crate) fn respond(
    generation: Generation,
    writer: Box<dyn Writer>,
    keep_alive: Duration,
    working: Working,
) -> Response {
    let headers = writer.framing().headers();
    let (queue, writes) = unbounded_channel();
    let backlog = Arc::<Backlog>::default();
    let sender =
        Sender { generation, writer, keep_alive, queue, backlog: backlog.clone(), _working: working };
    let outbox = Outbox { writes, backlog, sender: tokio::spawn(sender.run()) };
    let body = stream::unfold(outbox, |mut outbox| async {
        Some((Ok::<_, Infallible>(outbox.next().await?), outbox))
    });
    (headers, Body::from_stream(body)).into_response()
}

/// The events of a stream that fails as soon as it has begun.
pub(crate) fn refusal(error: &Error, mut writer: Box<dyn Writer>) -> Vec<u8> {
    let mut events = Events::default();
    writer.open(0, &mut events);
    writer.fail(error, &mut events);
    events.0
}

#[derive(Default)]
struct Backlog {
    bytes: AtomicUsize,
    /// What covers those bytes once the generation is over.
    reservation: OnceLock<Reservation>,
}

/// The connection's end of the queue.
struct Outbox {
    writes: UnboundedReceiver<Box<[u8]>>,
    backlog: Arc<Backlog>,
    sender: JoinHandle<()>,
}

impl Outbox {
    async fn next(&mut self) -> Option<Vec<u8>> {
        let write = self.writes.recv().await?;
        self.backlog.bytes.fetch_sub(write.len() + ENTRY_BYTES, Ordering::Relaxed);
        Some(write.into())
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.sender.abort();
    }
}

struct Sender {
    generation: Generation,
    writer: Box<dyn Writer>,
    keep_alive: Duration,
    queue: UnboundedSender<Box<[u8]>>,
    backlog: Arc<Backlog>,
    _working: Working,
}

impl Sender {
    async fn run(mut self) {
        let mut out = Events::default();
        self.writer.open(self.generation.prompt_tokens, &mut out);
        let mut goes_on = true;
        while goes_on {
            self.send(std::mem::take(&mut out));
            // Tokens may always be ready, and the other connections need the thread too.
            yield_now().await;
            match timeout(self.keep_alive, self.fill(&mut out)).await {
                Ok(more) => goes_on = more,
                Err(_) if self.backlog_bytes() > 0 => {}
                Err(_) => {
                    if self.writer.framing() == Framing::Events {
                        out.0.extend_from_slice(b": keep-alive\n\n");
                    }
                    self.writer.heartbeat(&mut out);
                }
            }
        }
        self.send(out);
        let unsent = self.backlog_bytes();
        _ = self.backlog.reservation.set(self.generation.account.close(unsent));
    }

    fn backlog_bytes(&self) -> usize {
        self.backlog.bytes.load(Ordering::Relaxed)
    }

    fn send(&self, Events(write): Events) {
        if !write.is_empty() {
            self.backlog.bytes.fetch_add(write.len() + ENTRY_BYTES, Ordering::Relaxed);
            _ = self.queue.send(write.into());
        }
    }

    /// Waits until there is something to send, adds whatever else is ready, and says whether the stream goes on.
    async fn fill(&mut self, out: &mut Events) -> bool {
        while out.0.len() < WRITE_BYTES {
            let next = self.generation.next(self.backlog_bytes());
            let next = if out.0.is_empty() { Some(next.await) } else { next.now_or_never() };
            match next {
                None => break,
                Some(Ok(Some(delta))) => self.writer.delta(delta, out),
                Some(Ok(None)) => {
                    self.writer.close(out);
                    return false;
                }
                Some(Err(error)) => {
                    self.writer.fail(&error, out);
                    return false;
                }
            }
        }
        true
    }
}
