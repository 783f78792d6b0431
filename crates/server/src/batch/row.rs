//! A row of the output, and the hashes that tie it to its line of the input.

use axum::http::StatusCode;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::input::Fault;
use super::lines::Line;

/// How every row starts.
pub(super) const ROW_START: &str = r#"{"id":"batch_req_"#;
/// A line's hash follows it, in hexadecimal.
const ID_PREFIX: &str = "batch_req_line_";

/// The start of a SHA-256. It stands in for a text of any length, so that a line costs a few bytes to remember.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Hash([u8; 12]);

impl Hash {
    fn of(kind: &str, bytes: &[u8]) -> Self {
        let digest = Sha256::new().chain_update(kind).chain_update([0]).chain_update(bytes).finalize();
        Self(std::array::from_fn(|index| digest[index]))
    }

    pub(super) fn of_custom_id(id: &str) -> Self {
        Self::of("custom_id", id.as_bytes())
    }

    /// A row that another program wrote has none.
    pub(super) fn of_row_id(id: &str) -> Option<Self> {
        id.starts_with(ID_PREFIX).then(|| Self::of("id", id.as_bytes()))
    }
}

/// What identifies a line, and its row.
pub(super) struct Label {
    line: u64,
    id: String,
    custom_id: Option<String>,
}

impl Label {
    pub(super) fn new(line: &Line, custom_id: Option<String>) -> Self {
        // A request is the same wherever it moves to, but only their numbers tell two equal bad lines apart.
        let place = if custom_id.is_some() { String::new() } else { line.number.to_string() };
        let hex =
            String::from_iter(Hash::of(&place, line.bytes.trim_ascii()).0.map(|byte| format!("{byte:02x}")));
        Self { line: line.number, id: format!("{ID_PREFIX}{hex}"), custom_id }
    }

    pub(super) fn id_hash(&self) -> Option<Hash> {
        Hash::of_row_id(&self.id)
    }

    pub(super) fn key(&self) -> Hash {
        key_of(&self.id, self.custom_id.as_deref())
    }
}

/// No two rows have the same key.
pub(super) fn key_of(id: &str, custom_id: Option<&str>) -> Hash {
    custom_id.map_or_else(|| Hash::of("id", id.as_bytes()), Hash::of_custom_id)
}

#[derive(Serialize)]
pub(super) struct Row {
    id: String,
    custom_id: Option<String>,
    response: Option<Response>,
    error: Option<RowError>,
}

/// What the server answered.
#[derive(Serialize)]
pub(super) struct Response {
    pub(super) status_code: u16,
    pub(super) request_id: String,
    pub(super) body: Box<RawValue>,
}

#[derive(Serialize)]
struct RowError {
    code: String,
    message: String,
    line: u64,
}

impl Row {
    pub(super) fn of_fault(Label { line, id, custom_id }: Label, fault: &Fault) -> Self {
        let error =
            RowError { code: fault.code.into(), message: format!("line {line}: {}", fault.message), line };
        Self { id, custom_id, response: None, error: Some(error) }
    }

    /// A refusal is in `error` too, so that one field tells a reader whether a line failed.
    pub(super) fn of_response(Label { line, id, custom_id }: Label, response: Response) -> Self {
        let error = (response.status_code != StatusCode::OK).then(|| {
            let (code, message) = response.error();
            RowError { code, message: format!("line {line}: {message}"), line }
        });
        Self { id, custom_id, response: Some(response), error }
    }

    pub(super) fn is_error(&self) -> bool {
        self.error.is_some()
    }
}

impl Response {
    /// The code and the message of the error in its body.
    pub(super) fn error(&self) -> (String, String) {
        let body: Value = serde_json::from_str(self.body.get()).unwrap_or_default();
        let text = |name: &str| body["error"][name].as_str().map(str::to_owned);
        (text("code").or_else(|| text("type")).unwrap_or_default(), text("message").unwrap_or_default())
    }
}
