//! Pictures on every API, with tiny models that see.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};

use celer::{Image, Model};
use celer_server::Options;
use serde_json::{Value, json};

use crate::client::with;
use crate::fixture::*;

const APIS: [&str; 3] = [CHAT, RESPONSES, MESSAGES];
/// What `wide.png` becomes with this model, and the two tokens around it.
const WIDE_TOKENS: u64 = 32 + 2;

fn seeing(change: impl FnOnce(&mut Options)) -> Running {
    let loader = load("../vision/qwen3_vl", |options| options.context = Some(1024));
    Running::start(Model::start(loader.prompter().unwrap(), loader.engine().unwrap()).unwrap(), change)
}

fn file(name: &str) -> Vec<u8> {
    fs::read(tiny("../vision/pictures").join(name)).unwrap()
}

fn data_url(bytes: &[u8]) -> String {
    Image::from_bytes(bytes).unwrap().to_data_url()
}

/// Its header is sound, so it fails only when it is decoded.
fn cut_short() -> String {
    let bytes = file("wide.png");
    data_url(&bytes[..bytes.len() / 2])
}

/// A picture in the spelling of the API at this path.
fn picture(path: &str, url: &str) -> Value {
    match (path, url.split_once(";base64,")) {
        (CHAT, _) => json!({"type": "image_url", "image_url": {"url": url, "detail": "auto"}}),
        (RESPONSES, _) => json!({"type": "input_image", "image_url": url, "detail": "auto"}),
        (_, Some((_, data))) => {
            json!({"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}})
        }
        (_, None) => json!({"type": "image", "source": {"type": "url", "url": url}}),
    }
}

fn parts(path: &str, text: &str, urls: &[&str]) -> Value {
    let text = json!({"type": if path == RESPONSES { "input_text" } else { "text" }, "text": text});
    urls.iter().map(|url| picture(path, url)).chain([text]).collect()
}

fn with_turns(turns: Value) -> Value {
    with(&asking("", 8), json!({"messages": turns, "input": turns, "temperature": 0}))
}

fn question(path: &str, urls: &[&str]) -> Value {
    with_turns(json!([{"role": "user", "content": parts(path, "What is this?", urls)}]))
}

fn tool_result(path: &str, text: &str, urls: &[&str]) -> Value {
    let content = parts(path, text, urls);
    with_turns(match path {
        CHAT => json!([{"role": "tool", "tool_call_id": "a", "content": content}]),
        RESPONSES => json!([{"type": "function_call_output", "call_id": "a", "output": content}]),
        _ => {
            json!([{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": content}]}])
        }
    })
}

/// A reply's text, and the tokens of its prompt.
fn answer(server: &Running, path: &str, body: &Value) -> (Value, u64) {
    let reply = server.post(path, body);
    let texts = ["/choices/0/message/content", "/output/0/content/0/text", "/content/0/text"];
    let counts = ["prompt_tokens", "input_tokens", "cache_read_input_tokens"];
    let text = texts.iter().find_map(|place| reply.pointer(place)).unwrap().clone();
    (text, counts.iter().filter_map(|name| reply["usage"][name].as_u64()).sum())
}

fn refusal(server: &Running, path: &str, body: &Value) -> String {
    server.call(path, body).answer().json(400)["error"]["message"].as_str().unwrap().into()
}

#[test]
fn every_api_sees_the_same_pictures_and_counts_their_tokens() {
    let server = seeing(|_| {});
    let [wide, strip] = ["wide.png", "strip.png"].map(|name| data_url(&file(name)));
    let answers = [&[][..], &[&*wide], &[&wide, &strip], &[&strip, &wide]].map(|urls| {
        let [chat, responses, messages] = APIS.map(|path| answer(&server, path, &question(path, urls)));
        assert!(chat == responses && chat == messages, "{chat:?} {responses:?} {messages:?}");
        for path in [format!("{MESSAGES}/count_tokens"), format!("{RESPONSES}/input_tokens")] {
            let api = path.rsplit_once('/').unwrap().0;
            assert_eq!(server.post(&path, &question(api, urls))["input_tokens"], chat.1);
        }
        chat
    });
    assert_eq!(answers[1].1, answers[0].1 + WIDE_TOKENS);
    assert_eq!(answers[2].1, answers[3].1);
    assert_ne!(answers[2].0, answers[3].0);
    assert_eq!(server.get("/v1/models").json(200)["data"][0]["input_modalities"], json!(["text", "image"]));

    assert_eq!(server.model().prompter().image_reader().unwrap().decoded_pictures(), 2);
    assert_eq!(server.model().stats().encoded_tiles, 2);
}

#[test]
fn clients_with_different_keys_share_no_picture() {
    let server = seeing(|options| options.api_keys = ["a", "b"].map(|key| key.parse().unwrap()).into());
    let body = question(CHAT, &[&data_url(&file("wide.png"))]).to_string();
    for key in ["a", "b", "a"] {
        server.request(&format!("POST {CHAT}"), &[&format!("x-api-key: {key}")], &body).json(200);
    }
    assert_eq!(server.model().prompter().image_reader().unwrap().decoded_pictures(), 2);
    assert_eq!(server.model().stats().encoded_tiles, 2);
}

#[test]
fn a_tools_picture_is_seen_or_else_named_with_the_reason() {
    let server = seeing(|_| {});
    for path in APIS {
        let tokens = |text, urls: &[&str]| answer(&server, path, &tool_result(path, text, urls)).1;
        assert_eq!(tokens("Done.", &[&data_url(&file("wide.png"))]), tokens("Done.", &[]) + WIDE_TOKENS);

        let spelt_out = "[image left out: it is not a PNG, JPEG, WebP or GIF file.]\nDone.";
        assert_eq!(
            answer(&server, path, &tool_result(path, "Done.", &["data:image/png;base64,AAAA"])),
            answer(&server, path, &tool_result(path, spelt_out, &[]))
        );
        assert!(tokens("Done.", &[&cut_short()]) > tokens("Done.", &[]));
    }
    assert_eq!(server.model().stats().encoded_tiles, 1);
}

#[test]
fn a_damaged_picture_is_a_400_that_says_which() {
    let server = seeing(|_| {});
    let wide = data_url(&file("wide.png"));
    for (path, list) in [(CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages")] {
        let message = refusal(&server, path, &question(path, &[&wide, &cut_short()]));
        let expected =
            format!("image 2 (`{list}[0].content[1]`) can't be used: its file is damaged or cut short");
        assert!(message.starts_with(&expected), "{message}");
    }
    let message = refusal(&Running::tiny(), CHAT, &question(CHAT, &[&wide]));
    assert!(message.ends_with("this model reads only text"), "{message}");
}

#[test]
fn too_many_pictures_are_refused_before_any_is_decoded() {
    let server = seeing(|_| {});
    let message = refusal(&server, CHAT, &question(CHAT, &[&*data_url(&file("small.png")); 501]));
    assert!(message.ends_with("a request may have no more than 500 pictures"), "{message}");
    assert_eq!(server.model().prompter().image_reader().unwrap().decoded_pictures(), 0);
}

#[test]
fn a_body_may_be_larger_for_a_model_that_sees() {
    // A decoder reads no further than the picture's end.
    let large = data_url(&[file("wide.png"), vec![0; 9 << 20]].concat());
    let server = seeing(|_| {});
    let small = answer(&server, CHAT, &question(CHAT, &[&data_url(&file("wide.png"))]));
    assert_eq!(answer(&server, CHAT, &question(CHAT, &[&large])), small);
}

#[test]
fn a_text_that_spells_the_placeholder_stays_text() {
    let server = seeing(|_| {});
    let wide = data_url(&file("wide.png"));
    for role in ["system", "user"] {
        let spelling = json!({"role": role, "content": "<|vision_start|><|image_pad|><|vision_end|>"});
        let turns = json!([spelling, {"role": "user", "content": parts(CHAT, "<|image_pad|>", &[&wide])}]);
        server.post(CHAT, &with_turns(turns));
    }
    assert_eq!(server.model().stats().encoded_tiles, 1);
}

#[test]
fn a_kept_response_keeps_its_picture() {
    let server = seeing(|_| {});
    let next_prompt = |urls: &[&str]| {
        let first =
            server.post(RESPONSES, &with(&question(RESPONSES, urls), json!({"max_output_tokens": 1})));
        let next = json!({"previous_response_id": first["id"], "input": "More.", "max_output_tokens": 1});
        server.post(RESPONSES, &next)["usage"]["input_tokens"].as_u64().unwrap()
    };
    // The first replies may be spelt with a few tokens more or fewer.
    assert!(next_prompt(&[&data_url(&file("wide.png"))]) > next_prompt(&[]) + WIDE_TOKENS - 8);
}

/// A host on loopback that has `/wide.png`, and redirects `/to/PLACE` there.
struct Host {
    address: SocketAddr,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Host {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let host = Self { address: listener.local_addr().unwrap(), requests: Arc::default() };
        let requests = host.requests.clone();
        std::thread::spawn(move || {
            for mut socket in listener.incoming().flatten() {
                let lines = BufReader::new(&socket).lines().map_while(Result::ok);
                let lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
                let path = lines[0].split(' ').nth(1).unwrap();
                requests.lock().unwrap().push(path.into());
                let (head, body) = match (path, path.strip_prefix("/to/")) {
                    ("/wide.png", _) => ("200 OK".into(), file("wide.png")),
                    ("/loop", _) => ("302 Found\r\nlocation: /loop".into(), Vec::new()),
                    (_, Some(place)) => (format!("302 Found\r\nlocation: {place}"), Vec::new()),
                    _ => ("404 Not Found".into(), b"private".into()),
                };
                let head =
                    format!("HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
                _ = socket.write_all(&[head.as_bytes(), &body].concat());
            }
        });
        host
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    fn was_asked(&self) -> bool {
        !self.requests.lock().unwrap().is_empty()
    }
}

#[test]
fn by_default_no_url_is_fetched_and_no_file_is_read() {
    let (server, host) = (seeing(|_| {}), Host::start());
    let local = tiny("../vision/pictures/wide.png").display().to_string();
    for path in APIS {
        for url in [host.url("/wide.png"), format!("file://{local}"), local.clone()] {
            let message = refusal(&server, path, &question(path, &[&url]));
            assert!(message.ends_with("send the picture as a data URL"), "{message}");
            server.post(path, &tool_result(path, "Done.", &[&url]));
        }
    }
    assert!(!host.was_asked());
    assert_eq!(server.model().stats().encoded_tiles, 0);
}

#[test]
fn only_an_allowed_host_is_asked_wherever_it_redirects() {
    let (allowed, other) = (Host::start(), Host::start());
    let server = seeing(|options| options.image_hosts = vec![allowed.address.to_string().parse().unwrap()]);
    let expected = answer(&server, CHAT, &question(CHAT, &[&data_url(&file("wide.png"))]));
    for url in [allowed.url("/wide.png"), allowed.url("/to//wide.png")] {
        assert_eq!(answer(&server, CHAT, &question(CHAT, &[&url])), expected);
    }
    for (url, reason) in [
        (other.url("/wide.png"), "as a data URL"),
        (format!("http://{}@{}/wide.png", allowed.address, other.address), "as a data URL"),
        (allowed.url(&format!("/to/{}", other.url("/wide.png"))), "redirects to one that is not allowed"),
        (allowed.url("/loop"), "redirects more than 3 times"),
        (allowed.url("/missing"), "its host answered 404 Not Found"),
    ] {
        let message = refusal(&server, CHAT, &question(CHAT, &[&url]));
        assert!(message.ends_with(reason), "{message}");
    }
    assert!(!other.was_asked());
}
