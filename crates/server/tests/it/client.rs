//! An HTTP client that is plain enough to hang up, stall and send nonsense.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use serde_json::Value;

/// Only so that a broken server fails a test rather than hanging it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

/// A request that has been sent.
pub(crate) struct Call(BufReader<TcpStream>);

#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) headers: HashMap<String, String>,
    pub(crate) body: String,
}

impl Call {
    /// `line` is like `GET /health`.
    pub(crate) fn send(address: SocketAddr, line: &str, headers: &[&str], body: &[u8]) -> Self {
        let mut socket = TcpStream::connect(address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut head = format!("{line} HTTP/1.1\r\n");
        for default in [format!("host: {address}"), format!("content-length: {}", body.len())] {
            let is_given = |header: &&str| header[..4] == default[..4] || header.starts_with("transfer-");
            if !headers.iter().any(is_given) {
                head += &format!("{default}\r\n");
            }
        }
        head.extend(headers.iter().flat_map(|header| [header, "\r\n"]));
        socket.write_all(&[head.as_bytes(), b"\r\n", body].concat()).unwrap();
        Self(BufReader::new(socket))
    }

    /// The status and the headers.
    pub(crate) fn head(&mut self) -> Answer {
        let status = self.line()[9..12].parse().unwrap();
        let header = || self.line().split_once(": ").map(|(name, value)| (name.into(), value.into()));
        Answer { status, headers: std::iter::from_fn(header).collect(), body: String::new() }
    }

    /// The next chunk of a stream, which is empty at its end.
    pub(crate) fn chunk(&mut self) -> String {
        let size = usize::from_str_radix(&self.line(), 16).unwrap();
        let chunk = self.text(size);
        self.line();
        chunk
    }

    pub(crate) fn rest(mut self, mut head: Answer) -> Answer {
        head.body = match head.headers.get("content-length") {
            Some(size) => self.text(size.parse().unwrap()),
            None if matches!(head.status, 204 | 304) => String::new(),
            None => std::iter::repeat_with(|| self.chunk()).take_while(|chunk| !chunk.is_empty()).collect(),
        };
        head
    }

    pub(crate) fn answer(mut self) -> Answer {
        let head = self.head();
        self.rest(head)
    }

    /// Leaves, and waits until the server has closed its side too.
    pub(crate) fn hang_up(mut self) {
        self.0.get_ref().shutdown(Shutdown::Write).unwrap();
        self.0.read_to_end(&mut Vec::new()).unwrap();
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        assert!(self.0.read_line(&mut line).unwrap() > 0, "the server hung up");
        line.trim_end().into()
    }

    fn text(&mut self, size: usize) -> String {
        let mut bytes = vec![0; size];
        self.0.read_exact(&mut bytes).unwrap();
        String::from_utf8(bytes).unwrap()
    }
}

impl Answer {
    #[track_caller]
    pub(crate) fn json(&self, status: u16) -> Value {
        assert_eq!(
            (self.status, &*self.headers["content-type"]),
            (status, "application/json"),
            "{}",
            self.body
        );
        serde_json::from_str(&self.body).unwrap()
    }

    /// The data of each event but `[DONE]`. An event that has a name must have it as its `type`.
    #[track_caller]
    pub(crate) fn events(&self) -> Vec<Value> {
        assert_eq!(
            (self.status, &*self.headers["content-type"]),
            (200, "text/event-stream"),
            "{}",
            self.body
        );
        let read = |event: &str| {
            let (name, data) = event.split_once("data: ").unwrap();
            let data: Value = serde_json::from_str(data).unwrap();
            assert_eq!(
                name,
                data["type"].as_str().map(|kind| format!("event: {kind}\n")).unwrap_or_default()
            );
            data
        };
        let events = self.body.split_terminator("\n\n");
        events.filter(|event| !event.starts_with(':') && *event != "data: [DONE]").map(read).collect()
    }
}

/// Whatever lies at a JSON pointer in each of the values.
pub(crate) fn each<'a>(values: impl IntoIterator<Item = &'a Value>, pointer: &str) -> Vec<Value> {
    values
        .into_iter()
        .filter_map(|value| value.pointer(pointer))
        .filter(|value| !value.is_null())
        .cloned()
        .collect()
}

pub(crate) fn joined<'a>(values: impl IntoIterator<Item = &'a Value>, pointer: &str) -> String {
    each(values, pointer).iter().map(|text| text.as_str().unwrap()).collect()
}

pub(crate) fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// The fields of both, with those of `more` winning.
pub(crate) fn with(body: &Value, more: Value) -> Value {
    let fields = [body, &more].into_iter().flat_map(|object| object.as_object().unwrap().clone());
    fields.collect()
}

/// JSON that a model wrote, with whatever spacing.
#[track_caller]
pub(crate) fn parsed(text: &Value) -> Value {
    serde_json::from_str(text.as_str().unwrap()).unwrap()
}
