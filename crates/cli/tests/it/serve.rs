//! `celer serve`: its flags, its log and its signals. The server's own crate tests the routes.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, ChildStderr, Command, Stdio};

use serde_json::{Value, json};

use crate::fixture::Place;

struct Serving {
    child: Child,
    log: BufReader<ChildStderr>,
    port: u16,
}

impl Serving {
    fn start(command: &mut Command) -> Self {
        let mut child =
            command.args(["--backend", "cpu", "--port", "0"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap());
        let port = |line: String| line.strip_prefix("note: listening on http://127.0.0.1:")?.parse().ok();
        let port = log.by_ref().lines().map(Result::unwrap).find_map(port).unwrap();
        Self { child, log, port }
    }

    /// In HTTP/1.0, whose body is simply the rest of the connection.
    fn send(&self, line: &str, key: &str, body: &Value) -> BufReader<TcpStream> {
        let mut socket = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        let body = body.to_string();
        let head = format!("{line} HTTP/1.0\r\nx-api-key: {key}\r\ncontent-length: {}\r\n\r\n", body.len());
        socket.write_all((head + &body).as_bytes()).unwrap();
        BufReader::new(socket)
    }

    fn json(&self, line: &str, key: &str, body: &Value) -> Value {
        let answer = std::io::read_to_string(self.send(line, key, body)).unwrap();
        serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap()
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

#[test]
fn llama_servers_flags_take_effect() {
    let place = Place::with("llama");
    place.write("keys", "\u{FEFF}# The team\r\nthird\r\n\r\n");
    let flags =
        "serve -m model -np 3 -c 128 -n 5 --alias tiny --temp 0.5 --api-key first,second --api-key-file keys";
    // Kubernetes sets this beside a service that is named celer.
    let server = Serving::start(place.command(flags).env("CELER_PORT", "tcp://127.0.0.1:0"));
    for key in ["first", "second", "third"] {
        let props = server.json("GET /props", key, &json!({}));
        let settings = &props["default_generation_settings"];
        let shown = json!([
            props["total_slots"],
            props["model_alias"],
            settings["n_ctx"],
            settings["params"]["temperature"]
        ]);
        assert_eq!(shown, json!([3, "tiny", 128, 0.5]));
    }
    assert_eq!(server.json("GET /props", "# The team", &json!({}))["error"]["code"], 401);
    let reply = server.json("POST /completion", "first", &json!({"prompt": "Hi", "ignore_eos": true}));
    assert_eq!(reply["tokens_predicted"], 5);
}

#[test]
fn keys_come_from_the_environment_and_from_lines_with_comments() {
    let place = Place::with("llama");
    place.write("keys", "key-a  # alice\n\tkey#b\t#bob\n");
    let server =
        Serving::start(place.command("serve -m model --api-key-file keys").env("CELER_API_KEY", "c, d"));
    let is_taken = |key| server.json("GET /version", key, &json!({}))["version"].is_string();
    assert_eq!(["key-a", "key#b", "c", "d"].map(is_taken), [true; 4]);
    assert_eq!(["key-a  # alice", "key", ""].map(is_taken), [false; 3]);
}

#[test]
fn a_key_that_could_be_misread_is_refused_and_not_printed() {
    let place = Place::with("llama");
    for line in ["secret alice", "secret,other", "\"secret\"", "CELER_API_KEY=secret", "secreté"] {
        place.write("keys", format!("first\n{line}\n"));
        let run = place.run("serve -m model --api-key-file keys");
        run.fails(1, &["line 2"]);
        assert!(!run.stderr.contains("secret"), "{run:?}");
    }
    let run = place.run("serve -m model --api-key secreté");
    assert!(run.code == Some(2) && !run.stderr.contains("secret"), "{run:?}");
}

#[test]
fn a_folder_answers_to_its_repository_and_to_each_alias() {
    let place = Place::with("llama");
    place.copy("llama", "models--owner--tiny/snapshots/abc");
    let server =
        Serving::start(&mut place.command("serve -m models--owner--tiny/snapshots/abc -a one -a team/two"));
    let answerer = |name| {
        server.json("POST /completion", "", &json!({"model": name, "prompt": "Hi", "n_predict": 1}))["model"]
            .take()
    };
    assert_eq!(
        ["owner/tiny", "team/two", "team/three"].map(answerer),
        [json!("one"), json!("one"), Value::Null]
    );
}

#[cfg(unix)]
#[test]
fn sigterm_drains_and_no_prompt_is_logged() {
    let place = Place::with("llama");
    let mut server = Serving::start(place.command("serve -m model -np 1").env("CELER_LOG", "trace"));
    let refused = server.json("POST /v1/chat/completions", "", &json!({"messages": [{"role": "secret"}]}));
    assert!(refused.to_string().contains("secret"));
    let body = json!({"prompt": "secret", "stream": true, "n": 8, "max_tokens": 200, "ignore_eos": true});
    let mut stream = server.send("POST /v1/completions", "", &body);
    stream.read_line(&mut String::new()).unwrap();

    let kill = format!("kill -TERM {}", server.child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    let events = std::io::read_to_string(stream).unwrap();
    assert_eq!(events.matches(r#""finish_reason":"length""#).count(), 8);
    assert!(events.contains(r#""model":"model""#) && events.ends_with("data: [DONE]\n\n"));
    let log = std::io::read_to_string(&mut server.log).unwrap();
    assert!(log.contains("POST /v1/completions 200") && !log.contains("secret"), "{log}");
    assert_eq!(server.child.wait().unwrap().code(), Some(0));
}

#[test]
fn what_stops_it_from_starting_is_named() {
    let place = Place::with("llama");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let serve = |flags: &str| place.run(&format!("serve -m model --backend cpu --port {port} {flags}"));
    serve("").fails(1, &[&port, "--port"]);
    serve("--api-key=").fails(2, &["empty"]);
    serve("--allow-origin example.com").fails(2, &["https://"]);
    serve("-np 0").fails(2, &["--parallel"]);
    serve("-np 4097").fails(2, &["--parallel", "4096"]);
    place.write("keys", "\n");
    serve("--api-key-file keys").fails(1, &["keys", "none"]);
}
