//! Reads the input's lines into requests, or into what is wrong with them.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use axum::body::Bytes;
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use serde_json::value::RawValue;

use super::lines::{Line, Lines};
use super::row::{Hash, Label};
use crate::limits;

const ROUTES: [&str; 5] =
    ["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/rerank"];
/// A line may hold the largest body that any server takes, and the fields around it.
const MAX_LINE_BYTES: usize = limits::BODY_BYTES_WITH_PICTURES + (1 << 20);

/// A file that can be read more than once.
pub(super) struct Input {
    pub(super) path: PathBuf,
    file: File,
}

pub(super) struct Entries {
    path: PathBuf,
    lines: Lines<BufReader<DecodeReaderBytes<File, Vec<u8>>>>,
    /// The hashes of the `custom_id`s so far.
    ids: HashSet<Hash>,
}

pub(super) struct Entry {
    pub(super) label: Label,
    pub(super) request: Result<Request, Fault>,
}

#[derive(Clone)]
pub(super) struct Request {
    pub(super) route: &'static str,
    pub(super) body: Bytes,
}

/// Why a line is no request.
pub(super) struct Fault {
    pub(super) code: &'static str,
    pub(super) message: String,
}

type Fields<'a> = HashMap<String, &'a RawValue>;

impl Input {
    /// A pipe is copied to a temporary file.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let open = || {
            let mut file = File::open(path)?;
            if file.metadata()?.is_file() {
                return Ok(file);
            }
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut file, &mut copy).map(|_| copy)
        };
        Ok(Self { path: path.into(), file: open().with_context(|| cannot_read(path))? })
    }

    /// Starts from the first line. Any earlier `Entries` must not be read again.
    pub(super) fn entries(&self) -> Result<Entries> {
        let rewound = self.file.try_clone().and_then(|mut file| file.rewind().map(|()| file));
        let file = rewound.with_context(|| cannot_read(&self.path))?;
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        Ok(Entries {
            path: self.path.clone(),
            lines: Lines::new(BufReader::new(text), MAX_LINE_BYTES),
            ids: HashSet::new(),
        })
    }
}

impl Entries {
    pub(super) fn next(&mut self) -> Result<Option<Entry>> {
        let Some(line) = self.lines.next().with_context(|| cannot_read(&self.path))? else { return Ok(None) };
        let named = fields_of(&line).and_then(|fields| Ok((self.new_id(&fields)?, fields)));
        Ok(Some(match named {
            Ok((custom_id, fields)) => {
                Entry { label: Label::new(&line, Some(custom_id)), request: request_of(&fields) }
            }
            Err(fault) => Entry { label: Label::new(&line, None), request: Err(fault) },
        }))
    }

    /// A second line with the same id gets a row without one, so that each id has just one row.
    fn new_id(&mut self, fields: &Fields) -> Result<String, Fault> {
        let id = text_of(fields, "custom_id").filter(|id| !id.is_empty());
        let id = id.ok_or_else(|| {
            Fault::new("invalid_custom_id", "`custom_id` must be a string that is not empty")
        })?;
        if !self.ids.insert(Hash::of_custom_id(&id)) {
            return Err(Fault::new(
                "duplicate_custom_id",
                format!("an earlier line has the `custom_id` {id:.200}"),
            ));
        }
        Ok(id)
    }
}

impl Fault {
    fn new(code: &'static str, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}

fn fields_of(line: &Line) -> Result<Fields<'_>, Fault> {
    if line.is_too_long {
        let limit = celer::Bytes(MAX_LINE_BYTES as u64);
        return Err(Fault::new("line_too_long", format!("the line is over the limit of {limit}")));
    }
    let invalid = |message: &str| Fault::new("invalid_json_line", message);
    let text =
        str::from_utf8(&line.bytes).map_err(|_| invalid("the line is not valid text; save it as UTF-8"))?;
    serde_json::from_str(text).map_err(|error| {
        // serde's own line number would always be 1.
        let reason = error.to_string().replace(" at line 1 column ", " at column ");
        invalid(&format!("the line is not a JSON object: {reason:.200}"))
    })
}

fn request_of(fields: &Fields) -> Result<Request, Fault> {
    if fields.contains_key("method")
        && !text_of(fields, "method").is_some_and(|name| name.eq_ignore_ascii_case("POST"))
    {
        return Err(Fault::new("invalid_method", "`method` must be POST"));
    }
    let url = text_of(fields, "url");
    let route = ROUTES.into_iter().find(|&route| url.as_deref() == Some(route));
    let route = route
        .ok_or_else(|| Fault::new("invalid_url", format!("`url` must be one of {}", ROUTES.join(", "))))?;
    let body = fields.get("body").map_or("", |body| body.get());
    let asked: Fields =
        serde_json::from_str(body).map_err(|_| Fault::new("invalid_body", "`body` must be a JSON object"))?;
    if asked.get("stream").is_some_and(|stream| stream.get() == "true") {
        return Err(Fault::new("invalid_body", "a batch can't stream; leave `stream` out"));
    }
    Ok(Request { route, body: Bytes::copy_from_slice(body.as_bytes()) })
}

fn text_of(fields: &Fields, name: &str) -> Option<String> {
    serde_json::from_str(fields.get(name)?.get()).ok()
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}
