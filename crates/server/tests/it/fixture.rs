//! A running server, on a port of its own.

use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use celer::{Catalog, LoadOptions, Loader, Model, Settings};
use celer_server::{Options, Server};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::client::{Answer, Call, PATIENCE, with};
use crate::script::Script;

pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const COMPLETIONS: &str = "/v1/completions";
pub(crate) const RESPONSES: &str = "/v1/responses";
pub(crate) const MESSAGES: &str = "/v1/messages";
pub(crate) const LLAMA: &str = "/completion";
pub(crate) const GENERATING: [&str; 5] = [CHAT, COMPLETIONS, RESPONSES, MESSAGES, LLAMA];

/// Reasoning, text and two calls, as the scripted model writes them.
pub(crate) const BUSY_REPLY: &str = "<think>Hmm, 社区.</think>Looking.\n\
    <tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Paris\"}}\n</tool_call>\n\
    <tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>";

pub(crate) fn tiny(case: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/oracle/tiny").join(case)
}

pub(crate) fn city_schema() -> Value {
    json!({"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"], "additionalProperties": false})
}

/// A request that every route with a template takes, each reading its own fields.
pub(crate) fn asking(text: &str, tokens: usize) -> Value {
    let messages = json!([{"role": "user", "content": text}]);
    json!({"messages": messages, "input": text, "max_tokens": tokens, "max_output_tokens": tokens})
}

/// The same, with the prompt spelled out for a route that has no template.
pub(crate) fn asking_at(path: &str, text: &str, tokens: usize) -> Value {
    let prompt = format!("<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n");
    let is_raw = [COMPLETIONS, LLAMA].contains(&path);
    with(&asking(text, tokens), json!({"prompt": is_raw.then_some(prompt)}))
}

pub(crate) fn load_options() -> LoadOptions {
    let mut options = LoadOptions::new(Settings::default());
    options.backend = Some("cpu".into());
    options.threads = Some(1);
    options.context = Some(256);
    options
}

pub(crate) fn load(case: &str, change: impl FnOnce(&mut LoadOptions)) -> Loader {
    let mut options = load_options();
    change(&mut options);
    Loader::open(tiny(case), options).unwrap()
}

pub(crate) struct Running {
    pub(crate) address: SocketAddr,
    model: Option<Model>,
    stop: Option<oneshot::Sender<()>>,
    thread: JoinHandle<()>,
}

impl Running {
    pub(crate) fn start(model: Model, change: impl FnOnce(&mut Options)) -> Self {
        let mut options = Options::new("owner/tiny");
        change(&mut options);
        Self::run(Some(model.clone()), |listener| Server::new(model, listener, options))
    }

    pub(crate) fn of_catalog(catalog: Catalog) -> Self {
        Self::run(None, |listener| Server::of_catalog(catalog, listener, Options::new("")))
    }

    pub(crate) fn model(&self) -> &Model {
        self.model.as_ref().unwrap()
    }

    fn run(model: Option<Model>, new: impl FnOnce(TcpListener) -> anyhow::Result<Server>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let server = new(listener).unwrap();
        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(|| server.run_until(async { _ = stopped.await }));
        Self { address, model, stop: Some(stop), thread }
    }

    pub(crate) fn of(loader: Loader) -> Self {
        Self::start(Model::start(loader.prompter().unwrap(), loader.engine().unwrap()).unwrap(), |_| {})
    }

    pub(crate) fn tiny() -> Self {
        Self::of(load("llama", |_| {}))
    }

    pub(crate) fn scripted() -> (Self, Script) {
        Self::scripted_with(|_| {})
    }

    /// It runs one reply at a time.
    pub(crate) fn scripted_with(change: impl FnOnce(&mut Options)) -> (Self, Script) {
        let script = Script::new();
        let server = Self::start(script.model(1), |options| {
            options.parallel = 1;
            change(options);
        });
        (server, script)
    }

    pub(crate) fn request(&self, line: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Answer {
        Call::send(self.address, line, headers, body.as_ref()).answer()
    }

    pub(crate) fn get(&self, path: &str) -> Answer {
        self.request(&format!("GET {path}"), &[], "")
    }

    pub(crate) fn call(&self, path: &str, body: &Value) -> Call {
        Call::send(self.address, &format!("POST {path}"), &[], body.to_string().as_bytes())
    }

    #[track_caller]
    pub(crate) fn post(&self, path: &str, body: &Value) -> Value {
        self.call(path, body).answer().json(200)
    }

    #[track_caller]
    pub(crate) fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        self.call(path, &with(body, json!({"stream": true}))).answer().events()
    }

    pub(crate) fn metric(&self, name: &str) -> f64 {
        self.metrics([name])[0]
    }

    /// Each summed over its labels, and all from one reading, since the engine moves on between two.
    pub(crate) fn metrics<const N: usize>(&self, names: [&str; N]) -> [f64; N] {
        let text = self.get("/metrics").body;
        let samples =
            Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix("celer_")?.rsplit_once(' ')));
        names.map(|name| {
            let of_name = samples.iter().filter(|(series, _)| series.split('{').next() == Some(name));
            of_name.map(|(_, value)| value.parse().unwrap()).reduce(|a: f64, b| a + b).unwrap()
        })
    }

    /// Waits until the engine has this many replies, running or waiting.
    pub(crate) fn wait_for_load(&self, count: usize) {
        until(|| self.metrics(["requests_running", "requests_waiting"]).iter().sum::<f64>() == count as f64);
    }

    pub(crate) fn begin_to_stop(&mut self) {
        self.stop = None;
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.thread.is_finished()
    }
}

pub(crate) fn until(is_ready: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_ready() {
        assert!(start.elapsed() < PATIENCE);
        thread::sleep(Duration::from_millis(2));
    }
}
