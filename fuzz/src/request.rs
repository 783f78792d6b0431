//! Request bodies, sent to a real server in this process, whose model is a stand-in.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::LazyLock;

use anyhow::Result;
use arbitrary::{Arbitrary, Unstructured};
use celer::{LoadOptions, Loader, Model, Settings};
use celer_core::{Batch, Limits, Paged, Program, Sampling, States, StepResult, Values};
use celer_engine::EngineCore;
use celer_server::{Options, Server};
use serde_json::Value;

use crate::edit::Samples;
use crate::fixtures::tiny;

const CONTEXT: usize = 2048;
const REPLY: &str = "<think>é</think>Hi.<tool_call>{\"name\": \"f\"}</tool_call><|im_end|>";

/// A body for one of the routes that take one.
#[derive(Debug)]
pub struct Request {
    route: &'static str,
    body: Value,
}

/// Valid bodies, and in the same order the route of each.
struct Seeds {
    routes: Vec<String>,
    bodies: Samples,
}

impl Seeds {
    /// The file lists each body once, after all the routes that take it.
    fn read() -> Self {
        let entries: Vec<(Vec<String>, Value)> =
            serde_json::from_str(include_str!("../seeds/requests.json")).unwrap();
        let mut routes = Vec::new();
        let mut bodies = Vec::new();
        for (its_routes, body) in entries {
            bodies.extend(std::iter::repeat_n(body, its_routes.len()));
            routes.extend(its_routes);
        }
        Self { routes, bodies: Samples::new(bodies) }
    }
}

impl Arbitrary<'_> for Request {
    fn arbitrary(u: &mut Unstructured) -> arbitrary::Result<Self> {
        static SEEDS: LazyLock<Seeds> = LazyLock::new(Seeds::read);
        let (index, body) = SEEDS.bodies.draw(u)?;
        Ok(Self { route: &SEEDS.routes[index], body })
    }
}

impl Request {
    /// The answer is a 200 of JSON or of JSON events, or a 400 with a message. It is never the server's fault.
    pub fn check(&self) -> bool {
        static ADDRESS: LazyLock<SocketAddr> = LazyLock::new(|| start().unwrap());
        let mut socket = TcpStream::connect(*ADDRESS).unwrap();
        let body = self.body.to_string();
        // Version 1.0 has the answer come in one piece, which ends as the connection does.
        let call = format!("POST {} HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", self.route, body.len());
        socket.write_all(call.as_bytes()).unwrap();
        let mut answer = String::new();
        socket.read_to_string(&mut answer).unwrap();

        let (head, content) = answer.split_once("\r\n\r\n").unwrap();
        let parse = |text| serde_json::from_str::<Value>(text).unwrap_or_else(|_| panic!("{answer}"));
        if head.starts_with("HTTP/1.0 400") {
            assert!(parse(content)["error"]["message"].is_string(), "{answer}");
            return false;
        }
        assert!(head.starts_with("HTTP/1.0 200"), "{answer}");
        let events =
            content.lines().filter_map(|line| line.strip_prefix("data: ")).filter(|data| *data != "[DONE]");
        let values: Vec<_> =
            if head.contains("event-stream") { events.map(parse).collect() } else { vec![parse(content)] };
        assert!(!values.is_empty() && values.iter().all(|value| !value.is_null()), "{answer}");
        let kinds =
            values.iter().flat_map(|value| [&value["error"]["type"], &value["response"]["error"]["code"]]);
        assert!(kinds.into_iter().all(|kind| kind != "server_error" && kind != "api_error"), "{answer}");
        true
    }
}

fn start() -> Result<SocketAddr> {
    let mut options = LoadOptions::new(Settings::default());
    options.backend = Some("cpu".into());
    let loader = Loader::open(tiny("llama"), options)?;
    let (prompter, vocab) = (loader.prompter()?, loader.vocab());
    let mut states = States::default();
    states.add_paged(Paged { heads: 1, key_dim: 1, values: Values::Own(1), window: None });
    let limits =
        Limits { rows: CONTEXT, outputs: 4, spans: 4, context: CONTEXT, blocks: vec![512], slots: 0 };
    let parrot = Parrot { tokens: prompter.tokenizer.encode(REPLY)?, vocab, next: 0, outputs: 0 };
    let options = celer_engine::Options {
        states,
        limits,
        vocab,
        adapters: 0,
        prefix_cache: true,
        uncommitted_bytes: 0,
        pooled: None,
        vision: None,
        asynchronous: false,
        repeatability: celer_engine::Repeatability::Inherent,
    };
    let engine = EngineCore::new(Box::new(parrot), options)?.into();

    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    let mut options = Options::new("parrot");
    options.max_tokens = 64;
    let server = Server::new(Model::start(prompter, engine)?, listener, options)?;
    std::thread::spawn(|| server.run_until(std::future::pending()));
    Ok(address)
}

/// Says [`REPLY`] after any prompt, at no cost.
struct Parrot {
    tokens: Vec<u32>,
    vocab: usize,
    next: usize,
    outputs: usize,
}

impl Program for Parrot {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        let has_prompt = batch.tokens.len() > batch.spans.len();
        self.next = if has_prompt { 0 } else { self.next + 1 };
        self.outputs = batch.outputs.len();
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<StepResult>> {
        let mut logits = vec![0.0; self.vocab];
        logits[self.tokens[self.next % self.tokens.len()] as usize] = 20.0;
        Ok((0..self.outputs).map(|_| StepResult::Logits(logits.clone())).collect())
    }

    fn can_sample(&self, _: &Sampling) -> bool {
        false
    }
}
