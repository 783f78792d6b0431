//! A small hub on loopback that answers as the real one does, and can misbehave on request.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use celer_env_config::Url;
use celer_hub::Hub;
use ring::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;
use tempfile::TempDir;

pub(crate) const REPO: &str = "owner/tiny";
pub(crate) const COMMIT: &str = "1111111111111111111111111111111111111111";

#[derive(Default)]
pub(crate) struct State {
    pub(crate) files: BTreeMap<String, Vec<u8>>,
    pub(crate) commit: String,
    /// Each request as `METHOD path`, then ` from N` for a range, ` as TOKEN` and ` with BODY`.
    pub(crate) log: Vec<String>,
    /// Files are served only with this token.
    pub(crate) gate: Option<&'static str>,
    /// Weights break off after this many bytes of each response.
    pub(crate) cut_after: Option<usize>,
    /// Weights break off at this offset, however often they are asked for.
    pub(crate) cut_at: Option<usize>,
    pub(crate) ignore_ranges: bool,
    /// This file is served with a bit flipped.
    pub(crate) corrupt: Option<&'static str>,
    pub(crate) claimed_size: Option<u64>,
    /// Each answers one request whose log line starts so, with a status and any headers, or with [`HANG_UP`].
    pub(crate) mishaps: Vec<(&'static str, &'static str)>,
    /// The answer to a request for a new token.
    pub(crate) oauth: String,
}

pub(crate) const HANG_UP: &str = "";

pub(crate) struct Mock {
    state: Arc<Mutex<State>>,
    pub(crate) settings: celer_env_config::Hub,
    pub(crate) home: TempDir,
    pub(crate) port: u16,
}

fn hex_digest(algorithm: &'static Algorithm, bytes: &[u8]) -> String {
    digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    hex_digest(&SHA256, bytes)
}

fn git_hash(bytes: &[u8]) -> String {
    hex_digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat())
}

/// Stands in for a Xet hash, which is not the file's SHA-256.
pub(crate) fn xet_hash(bytes: &[u8]) -> String {
    sha256(sha256(bytes).as_bytes())
}

impl Mock {
    /// Serves these files, each with content of its own.
    pub(crate) fn new(names: &[&str]) -> Self {
        let files = names.iter().map(|name| (name.to_string(), name.repeat(100).into_bytes())).collect();
        let state = Arc::new(Mutex::new(State { files, commit: COMMIT.into(), ..State::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let shared = Arc::clone(&state);
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                shared.lock().unwrap().serve(&stream, port);
            }
        });
        let home = tempfile::Builder::new().prefix("hub é ").tempdir().unwrap();
        let settings = celer_env_config::Hub {
            cache: Some(home.path().join("hub")),
            home: Some(home.path().to_owned()),
            endpoint: Url::new(format!("http://127.0.0.1:{port}")),
            ..Default::default()
        };
        Self { state, settings, home, port }
    }

    pub(crate) fn hub(&self) -> Hub {
        Hub::new(&self.settings).with_first_retry_delay(Duration::from_millis(1))
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(crate) fn folder(&self) -> PathBuf {
        self.home.path().join("hub/models--owner--tiny")
    }

    pub(crate) fn take_log(&self) -> Vec<String> {
        std::mem::take(&mut self.state().log)
    }
}

impl State {
    fn serve(&mut self, mut stream: &TcpStream, port: u16) {
        let mut reader = BufReader::new(stream);
        let lines = reader.by_ref().lines().map_while(Result::ok);
        let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let Some((request, _)) = lines.first().and_then(|line| line.rsplit_once(' ')) else { return };
        let (method, path) = request.split_once(' ').unwrap();
        let header = |prefix| lines.iter().find_map(|line| line.strip_prefix(prefix));
        let from = header("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap());
        let token = header("authorization: Bearer ");
        let notes = from.map(|n| format!(" from {n}")).into_iter().chain(token.map(|t| format!(" as {t}")));
        let form = header("content-length: ").map(|length| reader.take(length.parse().unwrap()));
        let form = form.map(|body| format!(" with {}", std::io::read_to_string(body).unwrap()));
        self.log.push(request.to_owned() + &notes.chain(form).collect::<String>());

        let mishap = self.mishaps.iter().position(|(start, _)| request.starts_with(start));
        let (head, mut body) = match mishap.map(|index| self.mishaps.remove(index).1) {
            Some(HANG_UP) => return,
            Some(head) => (head.into(), Vec::new()),
            None => self.answer(path, from, token, port),
        };
        let _ =
            write!(stream, "HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
        if path.starts_with("/cdn/") {
            body.truncate(self.cut_after.unwrap_or(usize::MAX));
            body.truncate(self.cut_at.map_or(usize::MAX, |at| at - from.unwrap_or(0)));
        }
        if method != "HEAD" {
            let _ = stream.write_all(&body);
        }
    }

    fn served(&self, name: &str) -> Vec<u8> {
        let mut bytes = self.files[name].clone();
        bytes[0] ^= u8::from(self.corrupt == Some(name));
        bytes
    }

    fn answer(&self, path: &str, from: Option<usize>, token: Option<&str>, port: u16) -> (String, Vec<u8>) {
        let error = |status, code| (format!("{status} Error\r\nx-error-code: {code}"), Vec::new());
        if path == "/oauth/token" {
            return ("200 OK".into(), self.oauth.clone().into());
        }
        if let Some(revision) = path.strip_prefix(&format!("/api/models/{REPO}/revision/")) {
            if !["main", "refs%2Fpr%2F1", &self.commit].contains(&revision) {
                return error(404, "RevisionNotFound");
            }
            let siblings: Vec<_> = self.files.keys().map(|name| json!({"rfilename": name})).collect();
            return ("200 OK".into(), json!({"sha": self.commit, "siblings": siblings}).to_string().into());
        }
        if let Some(name) = path.strip_prefix("/cdn/") {
            let mut bytes = self.served(name);
            return match from.filter(|_| !self.ignore_ranges) {
                Some(from) => ("206 Partial Content".into(), bytes.split_off(from)),
                None => ("200 OK\r\netag: \"cdn\"".into(), bytes),
            };
        }
        let Some(name) = path.strip_prefix(&format!("/{REPO}/resolve/{}/", self.commit)) else {
            return error(401, "RepoNotFound");
        };
        if self.gate.is_some() && token != self.gate {
            return error(401, "GatedRepo");
        }
        let (bytes, hash) = (&self.files[name], sha256(&self.files[name]));
        if !name.ends_with(".safetensors") {
            return (format!("200 OK\r\netag: W/\"{}\"", git_hash(bytes)), self.served(name));
        }
        // The same server under another name stands in for the CDN.
        let size = self.claimed_size.unwrap_or(bytes.len() as u64);
        let linked =
            format!("x-linked-etag: \"{hash}\"\r\nx-linked-size: {size}\r\nx-xet-hash: {}", xet_hash(bytes));
        (format!("302 Found\r\nlocation: http://localhost:{port}/cdn/{name}\r\n{linked}"), Vec::new())
    }
}
