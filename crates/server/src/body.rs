//! Takes in a request's body, within the limits of size and time.

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde_json::Value;
use tokio::time::timeout;

use crate::error::{Error, Result};
use crate::limits::{BODY_BYTES, BODY_TIME};

pub(crate) async fn read(body: Body) -> Result<Vec<u8>> {
    let late =
        |_| Error::new(StatusCode::REQUEST_TIMEOUT, format!("the body took over {BODY_TIME:?} to arrive"));
    timeout(BODY_TIME, gather(body)).await.map_err(late)?
}

async fn gather(body: Body) -> Result<Vec<u8>> {
    let declared = body.size_hint().lower();
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while declared <= BODY_BYTES as u64 && bytes.len() <= BODY_BYTES {
        let Some(chunk) = chunks.next().await else { return Ok(bytes) };
        bytes.extend_from_slice(
            &chunk.map_err(|error| Error::invalid(format!("the body is cut off: {error}")))?,
        );
    }
    discard(Body::from_stream(chunks));
    let message = format!("the body is over the limit of {BODY_BYTES} bytes; send less");
    Err(Error::new(StatusCode::PAYLOAD_TOO_LARGE, message))
}

/// Reads on behind a refusal. Many clients send everything before they listen, and would see only a reset.
pub(crate) fn discard(body: Body) {
    let mut chunks = body.into_data_stream();
    tokio::spawn(timeout(BODY_TIME, async move { while let Some(Ok(_)) = chunks.next().await {} }));
}

/// Without its byte-order mark.
pub(crate) fn without_mark(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(bytes)
}

pub(crate) fn parse(bytes: &[u8]) -> Result<Value> {
    match serde_json::from_slice(without_mark(bytes)) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(Error::invalid("the body must be a JSON object")),
        Err(error) if error.to_string().starts_with("recursion limit") => {
            Err(Error::invalid("the body is nested over the limit of 127 levels"))
        }
        Err(error) => Err(Error::invalid(format!("the body is not valid JSON: {error}"))),
    }
}
