//! How replies are worded, and how a response that is not streamed is sent.

use std::io;

use axum::body::Bytes;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::Value;

use crate::budget::{Account, Footprint, Reservation, Workers};
use crate::delta::Delta;
use crate::error::{Error, Result};
use crate::generation::Generation;

/// Words a reply for one API.
pub(crate) trait Writer: Send {
    /// The JSON for a request that does not stream, from one delta for each reply.
    fn whole(&mut self, replies: Vec<Delta>) -> serde_json::Result<String>;

    /// The id that the reply has, if the log may show it.
    fn id(&self) -> Option<&str> {
        None
    }

    fn framing(&self) -> Framing {
        Framing::Events
    }

    fn streams_by_default(&self) -> bool {
        false
    }

    /// Takes the first prompt as it will run.
    fn note_prompt(&mut self, _prompt: &[u32]) {}

    /// What it keeps of the request and the replies.
    fn footprint(&self, streams: bool) -> Footprint {
        Footprint::usual(streams)
    }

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

/// How a stream is cut into events.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framing {
    /// Server-sent events.
    Events,
    /// A line of JSON for each.
    Lines,
}

impl Framing {
    /// The last asks a proxy not to hold events back.
    pub(crate) fn headers(self) -> [(&'static str, &'static str); 3] {
        let content_type = if self == Self::Events { "text/event-stream" } else { "application/x-ndjson" };
        [("content-type", content_type), ("cache-control", "no-cache"), ("x-accel-buffering", "no")]
    }
}

/// The events of a stream. Compact JSON has no line break, so no text can end one early.
#[derive(Default)]
pub(crate) struct Events(pub(crate) Vec<u8>);

impl Events {
    pub(crate) fn data(&mut self, value: &impl Serialize) {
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

    pub(crate) fn line(&mut self, value: &impl Serialize) {
        _ = serde_json::to_writer(&mut self.0, value);
        self.0.push(b'\n');
    }

    pub(crate) fn done(&mut self) {
        self.0.extend_from_slice(b"data: [DONE]\n\n");
    }
}

/// A small response.
pub(crate) struct Json(pub(crate) Value);

impl IntoResponse for Json {
    fn into_response(self) -> Response {
        (JSON_HEADERS, self.0.to_string()).into_response()
    }
}

pub(crate) const JSON_HEADERS: [(header::HeaderName, &str); 1] = [(header::CONTENT_TYPE, "application/json")];

/// A body that keeps its reservation until its client has read it, or has gone.
pub(crate) fn reserved(bytes: Vec<u8>, mut reservation: Reservation) -> Result<Bytes> {
    struct Reserved(Vec<u8>, #[expect(dead_code, reason = "it is held to be dropped")] Reservation);

    impl AsRef<[u8]> for Reserved {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    if !reservation.grow(bytes.len()) {
        return Err(Error::out_of_memory());
    }
    Ok(Bytes::from_owner(Reserved(bytes, reservation)))
}

/// Writes JSON whose size the request decides, within the allowance of the thread.
pub(crate) fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    struct Paying(Vec<u8>);

    impl io::Write for Paying {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            celer_allowance::spend(bytes.len()).map_err(io::Error::other)?;
            self.0.write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let mut out = Paying(Vec::new());
    serde_json::to_writer(&mut out, value).map_err(Error::internal)?;
    Ok(out.0)
}

pub(crate) async fn whole(
    mut generation: Generation,
    mut writer: Box<dyn Writer>,
    workers: &Workers,
) -> Result<Response> {
    let mut replies: Vec<_> = (0..generation.count).map(|_| Delta::default()).collect();
    while let Some(delta) = generation.next(0).await? {
        replies[delta.index].absorb(delta);
    }
    written(generation.account, workers, move || writer.whole(replies)).await
}

/// The response that `write` makes of what `account` pays for, off the thread that serves the connections.
pub(crate) async fn written(
    account: Account,
    workers: &Workers,
    write: impl FnOnce() -> serde_json::Result<String> + Send + 'static,
) -> Result<Response> {
    // Writing a byte takes far less time than preparing one.
    let lane = workers.lane_for(account.held() / 64);
    let write = move || {
        let json = write().map_err(Error::internal)?.into_bytes();
        let reservation = account.close(json.len());
        reserved(json, reservation)
    };
    Ok((JSON_HEADERS, lane.run(write).await?).into_response())
}
