//! A small hub on loopback that answers as the real one does, and can misbehave on request.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use celer_hub::Hub;
use serde_json::json;
use tempfile::TempDir;

pub(crate) const REPO: &str = "owner/tiny";
pub(crate) const COMMIT: &str = "1111111111111111111111111111111111111111";

#[derive(Default)]
pub(crate) struct State {
    pub(crate) files: BTreeMap<String, Vec<u8>>,
    pub(crate) commit: String,
    /// Each request as `METHOD path`, then ` from N` for a range and ` as TOKEN`.
    pub(crate) log: Vec<String>,
    /// Files are served only with this token.
    pub(crate) gate: Option<&'static str>,
    /// Weights break off after this many bytes of each response.
    pub(crate) cut_after: Option<usize>,
    /// Weights break off at this offset, however often they are asked for.
    pub(crate) cut_at: Option<usize>,
    pub(crate) ignore_ranges: bool,
    pub(crate) corrupt: bool,
    pub(crate) claimed_size: Option<u64>,
}

pub(crate) struct Mock {
    state: Arc<Mutex<State>>,
    pub(crate) settings: celer_env_config::Hub,
    pub(crate) home: TempDir,
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().iter().map(|b| format!("{b:02x}")).collect()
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
            endpoint: format!("http://127.0.0.1:{port}"),
            ..Default::default()
        };
        Self { state, settings, home }
    }

    pub(crate) fn hub(&self) -> Hub {
        Hub::new(&self.settings)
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
        let lines = BufReader::new(stream).lines().map_while(Result::ok);
        let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let Some((request, _)) = lines.first().and_then(|line| line.rsplit_once(' ')) else { return };
        let (method, path) = request.split_once(' ').unwrap();
        let header = |prefix| lines.iter().find_map(|line| line.strip_prefix(prefix));
        let from = header("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap());
        let token = header("authorization: Bearer ");
        let notes = from.map(|n| format!(" from {n}")).into_iter().chain(token.map(|t| format!(" as {t}")));
        self.log.push(request.to_owned() + &notes.collect::<String>());

        let (head, mut body) = self.answer(path, from, token, port);
        let _ =
            write!(stream, "HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
        if path.starts_with("/cdn/") {
            body.truncate(self.cut_after.unwrap_or(usize::MAX));
            body.truncate(self.cut_at.map_or(usize::MAX, |at| at - from.unwrap_or(0)));
        }
        if method == "GET" {
            let _ = stream.write_all(&body);
        }
    }

    fn answer(&self, path: &str, from: Option<usize>, token: Option<&str>, port: u16) -> (String, Vec<u8>) {
        let error = |status, code| (format!("{status} Error\r\nx-error-code: {code}"), Vec::new());
        if let Some(revision) = path.strip_prefix(&format!("/api/models/{REPO}/revision/")) {
            if !["main", "refs%2Fpr%2F1", &self.commit].contains(&revision) {
                return error(404, "RevisionNotFound");
            }
            let siblings: Vec<_> = self.files.keys().map(|name| json!({"rfilename": name})).collect();
            return ("200 OK".into(), json!({"sha": self.commit, "siblings": siblings}).to_string().into());
        }
        if let Some(name) = path.strip_prefix("/cdn/") {
            let mut bytes = self.files[name].clone();
            bytes[0] ^= u8::from(self.corrupt);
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
            return (format!("200 OK\r\netag: W/\"{}\"", &hash[..40]), bytes.clone());
        }
        // The same server under another name stands in for the CDN.
        let size = self.claimed_size.unwrap_or(bytes.len() as u64);
        let linked = format!("x-linked-etag: \"{hash}\"\r\nx-linked-size: {size}\r\nx-xet-hash: {hash}");
        (format!("302 Found\r\nlocation: http://localhost:{port}/cdn/{name}\r\n{linked}"), Vec::new())
    }
}
