//! Takes in a request's body, within the limits of size, time and memory.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use celer_allowance::JsonSize;
use futures_util::StreamExt;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::task::yield_now;
use tokio::time::{Instant, timeout, timeout_at};

use crate::budget::Reservation;
use crate::error::{Error, Result};
use crate::limits::BODY_TIME;

/// About how many copies of a body's values are made as it is prepared.
const PREPARING_COPIES: usize = 12;

pub(crate) struct Upload {
    pub(crate) bytes: Vec<u8>,
    size: JsonSize,
}

impl Upload {
    /// The memory that preparing it is likely to take.
    pub(crate) fn expected_cost(&self) -> usize {
        PREPARING_COPIES * self.size.copied()
    }

    pub(crate) fn parse(&self) -> Result<Value> {
        spend_on_parsing(&self.size)?;
        match serde_json::from_slice(without_mark(&self.bytes)) {
            Ok(object @ Value::Object(_)) => Ok(object),
            Ok(_) => Err(Error::invalid("the body must be a JSON object")),
            Err(error) if error.to_string().starts_with("recursion limit") => {
                Err(Error::invalid("the body is nested over the limit of 127 levels"))
            }
            Err(error) => Err(Error::invalid(format!("the body is not valid JSON: {error}"))),
        }
    }
}

/// The reservation grows as the bytes come, so a client that only promises them holds nothing.
pub(crate) async fn read(
    body: Body,
    max_bytes: usize,
    reservation: &mut Reservation,
    stall_timeout: Duration,
) -> Result<Upload> {
    let declared = body.size_hint().lower();
    let deadline = Instant::now() + BODY_TIME;
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    let mut size = JsonSize::default();
    let late = |_| {
        let message = format!("the body stalled for {stall_timeout:?}, or took over {BODY_TIME:?} to arrive");
        Error::new(StatusCode::REQUEST_TIMEOUT, message)
    };
    let refusal = loop {
        if declared.max(bytes.len() as u64) > max_bytes as u64 {
            let message = format!("the body is over the limit of {max_bytes} bytes; send less");
            break Error::new(StatusCode::PAYLOAD_TOO_LARGE, message);
        }
        let next = timeout_at(deadline.min(Instant::now() + stall_timeout), chunks.next());
        let Some(chunk) = next.await.map_err(late)? else { return Ok(Upload { bytes, size }) };
        let chunk = chunk.map_err(|error| Error::invalid(format!("the body is cut off: {error}")))?;
        if !reservation.admit(bytes.len() + chunk.len()) {
            break Error::out_of_memory();
        }
        bytes.extend_from_slice(&chunk);
        size.scan(&chunk);
        if bytes.len() as u64 != declared {
            take_turn().await;
        }
    };
    discard(Body::from_stream(chunks));
    Err(refusal)
}

/// A fast client always has more to send. So of all the uploads, only one goes on each time that the thread looks at
/// its other connections.
async fn take_turn() {
    static TURN: Semaphore = Semaphore::const_new(1);
    let _turn = TURN.acquire().await;
    yield_now().await;
}

/// Reads on behind a refusal. Many clients send everything before they listen, and would see only a reset.
pub(crate) fn discard(body: Body) {
    let mut chunks = body.into_data_stream();
    tokio::spawn(timeout(BODY_TIME, async move {
        while let Some(Ok(_)) = chunks.next().await {
            take_turn().await;
        }
    }));
}

/// Without its byte-order mark.
pub(crate) fn without_mark(bytes: &[u8]) -> &[u8] {
    encoding_rs::Encoding::for_bom(bytes).map_or(bytes, |(_, length)| &bytes[length..])
}

/// Pays for JSON as values, and for the copy that a translation makes of them.
pub(crate) fn spend_on_parsing(size: &JsonSize) -> Result<()> {
    Ok(celer_allowance::spend(size.parsed() + size.copied())?)
}
