//! Sends a generation to its client, whole or as server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, StreamExt, stream};
use serde_json::Value;
use tokio::time::timeout;

use crate::delta::Delta;
use crate::error::{Error, Result};
use crate::generation::Generation;

/// Deltas that are ready go out together, up to about this size.
const WRITE_BYTES: usize = 32 << 10;

/// The last asks a proxy not to hold events back.
const STREAM_HEADERS: [(&str, &str); 3] =
    [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];

/// Words a reply for one API.
pub(crate) trait Writer: Send {
    /// The JSON for a request that does not stream, from one delta for each reply.
    fn whole(&mut self, replies: Vec<Delta>) -> String;

    /// What a stream starts with, before the model has run.
    fn open(&mut self, _prompt_tokens: usize, _out: &mut Events) {}

    fn delta(&mut self, delta: Delta, out: &mut Events);

    /// An event that says nothing, for clients whose timers take no notice of comments.
    fn heartbeat(&mut self, _out: &mut Events) {}

    /// What follows the end of the last reply.
    fn close(&mut self, _out: &mut Events) {}

    /// Ends a stream that can't go on.
    fn fail(&mut self, error: &Error, out: &mut Events);

    /// Whether this API's clients expect the refusal of a stream as its event, and not as a status.
    fn streams_refusal(&self, _error: &Error) -> bool {
        false
    }
}

/// Server-sent events. Compact JSON has no line break, so no text can end one early.
#[derive(Default)]
pub(crate) struct Events(Vec<u8>);

impl Events {
    pub(crate) fn data(&mut self, value: &Value) {
        self.0.extend_from_slice(b"data: ");
        _ = serde_json::to_writer(&mut self.0, value);
        self.0.extend_from_slice(b"\n\n");
    }

    /// An event that is named after its `type`.
    pub(crate) fn typed(&mut self, value: &Value) {
        self.0
            .extend_from_slice(format!("event: {}\n", value["type"].as_str().unwrap_or_default()).as_bytes());
        self.data(value);
    }

    pub(crate) fn done(&mut self) {
        self.0.extend_from_slice(b"data: [DONE]\n\n");
    }
}

pub(crate) struct Json(pub(crate) Value);

impl IntoResponse for Json {
    fn into_response(self) -> Response {
        json_text(self.0.to_string())
    }
}

pub(crate) fn json_text(json: String) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json).into_response()
}

pub(crate) async fn whole(mut generation: Generation, mut writer: Box<dyn Writer>) -> Result<Response> {
    let mut replies: Vec<_> = (0..generation.count).map(|_| Delta::default()).collect();
    while let Some(delta) = generation.next().await.transpose()? {
        replies[delta.index].absorb(delta);
    }
    // With log-probabilities it can be megabytes.
    let write = move || json_text(writer.whole(replies));
    tokio::task::spawn_blocking(write).await.map_err(Error::internal)
}

/// Nothing runs apart from the body, so dropping that cancels the replies.
pub(crate) fn stream(generation: Generation, mut writer: Box<dyn Writer>, keep_alive: Duration) -> Response {
    let mut opening = Events::default();
    writer.open(generation.prompt_tokens, &mut opening);
    let sender = Sender { generation: Some(generation), writer, keep_alive };
    let rest = stream::unfold(sender, |mut sender| async { Some((sender.next().await?, sender)) });
    let chunks = stream::iter([opening]).chain(rest).map(|events| Ok::<_, Infallible>(events.0));
    (STREAM_HEADERS, Body::from_stream(chunks)).into_response()
}

/// A stream that fails as soon as it has begun.
pub(crate) fn refusal(error: &Error, mut writer: Box<dyn Writer>) -> Response {
    let mut events = Events::default();
    writer.open(0, &mut events);
    writer.fail(error, &mut events);
    (STREAM_HEADERS, events.0).into_response()
}

struct Sender {
    /// Gone once the stream has ended.
    generation: Option<Generation>,
    writer: Box<dyn Writer>,
    keep_alive: Duration,
}

impl Sender {
    async fn next(&mut self) -> Option<Events> {
        let mut out = Events::default();
        self.generation.as_ref()?;
        if timeout(self.keep_alive, self.fill(&mut out)).await.is_err() {
            out.0.extend_from_slice(b": keep-alive\n\n");
            self.writer.heartbeat(&mut out);
        }
        Some(out)
    }

    /// Waits until there is something to send, and adds whatever else is ready.
    async fn fill(&mut self, out: &mut Events) {
        while let Some(generation) = self.generation.as_mut().filter(|_| out.0.len() < WRITE_BYTES) {
            let next = if out.0.is_empty() {
                Some(generation.next().await)
            } else {
                generation.next().now_or_never()
            };
            match next {
                None => return,
                Some(Some(Ok(delta))) => self.writer.delta(delta, out),
                Some(Some(Err(error))) => {
                    self.generation = None;
                    self.writer.fail(&error, out);
                }
                Some(None) => {
                    self.generation = None;
                    self.writer.close(out);
                }
            }
        }
    }
}
