//! `celer serve`: its flags, its log and its signals. The server's own crate tests the routes.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, ChildStderr, Command, Stdio};

use celer_env_config::{Section, VARIABLES, Variable};
use serde_json::{Value, json};

use crate::fixture::{Place, Run};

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
        let port = |line: String| {
            line.split_once("listening on http://127.0.0.1:")?.1.trim_end_matches(['"', '}']).parse().ok()
        };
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
fn variables_stand_for_flags_and_flags_outrank_them() {
    let place = Place::with("llama");
    place.copy("qwen2", "other");
    let variables = [
        ("CELER_MODEL", "model, other\r"),
        ("CELER_ALIAS", "one,two"),
        ("CELER_PARALLEL", "3"),
        ("CELER_CTX_SIZE", "128"),
        ("CELER_PORT", "1"),
        ("CELER_NO_DRAFT", "on"),
    ];
    let shown = |flags| {
        let server = Serving::start(place.command(flags).envs(variables));
        let (models, props) =
            (server.json("GET /v1/models", "", &json!({})), server.json("GET /props", "", &json!({})));
        json!([
            models["first_id"],
            models["last_id"],
            props["total_slots"],
            props["default_generation_settings"]["n_ctx"]
        ])
    };
    assert_eq!(shown("serve"), json!(["one", "other", 3, 128]));
    assert_eq!(shown("serve other -np 2 -a three --prompt-lookup"), json!(["three", "three", 2, 128]));
    for (name, value) in [("CELER_PORT", "http"), ("CELER_KV_MEMORY", "lots"), ("CELER_DRAFT_QUANTIZE", "4")]
    {
        Run::of(place.command("serve model").env(name, value))
            .fails(2, &[if value == "4" { "--draft-model" } else { name }]);
    }
}

#[test]
fn every_flag_has_its_variable_and_env_shows_those_that_are_set() {
    let place = Place::with("llama");
    let help = place.run("serve --help").stdout;
    let flags = help.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --"));
    let flags =
        flags.filter_map(|line| line.split_once("--")?.1.split(' ').next()).filter(|&flag| flag != "help");
    let names =
        BTreeSet::from_iter(flags.map(|flag| format!("CELER_{}", flag.to_uppercase().replace('-', "_"))));
    let is_servers =
        |variable: &&Variable| variable.section == Section::SERVER || variable.name == "CELER_API_KEY";
    assert_eq!(
        names,
        BTreeSet::from_iter(VARIABLES.iter().filter(is_servers).map(|variable| variable.name.to_owned()))
    );

    let [set, all] =
        ["env", "env --all"].map(|args| Run::of(place.command(args).env("CELER_PORT", "9000")).stdout);
    assert!(set.contains("CELER_PORT = 9000") && !set.contains("CELER_HOST"), "{set}");
    assert!(all.contains("CELER_PORT = 9000") && all.contains("CELER_HOST is unset"));
}

#[test]
fn alone_it_serves_what_the_cache_has_and_downloads_nothing() {
    let place = Place::with("llama");
    let cache = |case, repository: &str| {
        let (folder, commit) =
            (format!("home/hub/models--{}", repository.replace('/', "--")), "a".repeat(40));
        place.copy(case, &format!("{folder}/snapshots/{commit}"));
        place.write(&format!("{folder}/refs/main"), &commit);
        format!("{folder}/snapshots/{commit}")
    };
    cache("llama", "owner/first");
    place.write(&(cache("llama", "owner/unknown") + "/config.json"), r#"{"model_type": "unknown"}"#);
    let damaged = cache("llama", "owner/damaged") + "/model.safetensors";
    let hub = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", hub.local_addr().unwrap());
    let server =
        Serving::start(place.command("serve").env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", endpoint));
    let ask =
        |name| server.json("POST /completion", "", &json!({"model": name, "prompt": "Hi", "n_predict": 1}));

    place.write(&damaged, &place.read(&damaged)[..5000]);
    let error = ask("damaged")["error"].take();
    assert!(
        error["code"] == 503
            && error.to_string().contains("model.safetensors")
            && !error.to_string().contains("snapshots"),
        "{error}"
    );
    assert_eq!(ask("FIRST")["model"], "owner/first");
    for name in ["owner/second", "owner/unknown", "any"] {
        assert!(ask(name)["error"]["message"].to_string().contains("celer pull"));
    }
    cache("qwen2", "owner/second");
    assert_eq!(ask("owner/second")["model"], "owner/second");
    hub.set_nonblocking(true).unwrap();
    assert!(hub.accept().is_err());
    place.run("serve --port 0 --alias one").fails(1, &["--alias"]);
}

#[test]
fn each_request_has_one_line_which_may_be_json() {
    let place = Place::with("llama");
    let mut server = Serving::start(&mut place.command("serve model --log-format json -c 128"));
    let body =
        json!({"messages": [{"role": "user", "content": "secret"}], "max_tokens": 3, "ignore_eos": true});
    let reply = server.json("POST /v1/chat/completions", "", &body);
    server.json("GET /health", "", &json!({}));
    server.json("POST /v1/chat/completions", "", &json!({"model": "secret/name"}));
    let [served, refused] = [(); 2].map(|()| {
        let line = server.log.by_ref().lines().next().unwrap().unwrap();
        assert!(!line.contains("secret"));
        serde_json::from_str::<Value>(&line).unwrap()
    });
    let facts = ["id", "route", "status", "model", "prompt_tokens", "generated_tokens", "finish"]
        .map(|name| &served[name]);
    assert_eq!(
        json!(facts),
        json!([
            reply["id"],
            "/v1/chat/completions",
            200,
            "model",
            reply["usage"]["prompt_tokens"],
            3,
            "length"
        ])
    );
    assert!(served["total_ms"].as_f64() >= served["first_token_ms"].as_f64() && refused["status"] == 404);
}

#[test]
fn a_log_that_nobody_reads_stops_no_request() {
    let place = Place::with("llama");
    let server = Serving::start(&mut place.command("serve model"));
    // These lines are twice what a pipe holds.
    for _ in 0..1000 {
        assert_eq!(server.json(&format!("GET /{}", "x".repeat(64)), "", &json!({}))["error"]["code"], 404);
    }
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
