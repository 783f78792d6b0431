//! `run`, and the ways to name a model and to build a prompt.

use serde_json::{Value, json};

use crate::fixture::{Place, Run};

/// The tokens of the prompt that `generate` makes of these messages.
fn rendered(place: &Place, messages: Value) -> Value {
    place.write("expected.json", json!({"messages": messages}).to_string());
    prompt_of(place.run("generate -m model --request expected.json -n 0 --json"))
}

fn prompt_of(run: Run) -> Value {
    run.json()["prompt_ids"].clone()
}

#[test]
fn piped_input_and_files_go_before_the_prompt() {
    let place = Place::with("llama");
    place.write("a.txt", "\u{feff}one\r\ntwo\r\n");
    place.write("b.txt", "three");
    for (input, args, text) in [
        ("", "run model Hi there", "Hi there"),
        (" \n", "run -m model Hi", "Hi"),
        ("piped\n", "run model", "piped"),
        ("piped\n", "run model -", "piped"),
        ("piped\n", "run model -p Hi", "piped\n\nHi"),
        ("piped\n", "run model -f a.txt -5 -f b.txt", "piped\n\none\ntwo\n\nthree\n\n-5"),
        ("piped\n", "run model -f b.txt -f - Hi", "three\n\npiped\n\nHi"),
        ("unread\n", "generate model -f b.txt -p Hi", "three\n\nHi"),
        ("unread\n", "generate model -f b.txt", "three"),
    ] {
        let expected = rendered(&place, json!([{"role": "user", "content": text}]));
        assert_eq!(prompt_of(place.pipe(input, &format!("{args} -n 0 --json"))), expected, "{args}");
    }
    let with_system = json!([{"role": "system", "content": "Brief"}, {"role": "user", "content": "Hi"}]);
    assert_eq!(
        prompt_of(place.run("run model Hi --system Brief -n 0 --json")),
        rendered(&place, with_system)
    );
    assert_eq!(place.run("run model Hi -n 8").ok(), place.run("generate -m model -p Hi -n 8").ok());
}

#[test]
fn input_that_is_no_prompt_is_refused() {
    let place = Place::with("llama");
    place.write("empty", "");
    place.write("huge", "word ".repeat(400_000));
    place.run("run model").fails(2, &["no prompt"]);
    place.run("run model Hi -p Hi").fails(2, &["--prompt"]);
    place.run("run model -f empty Hi").fails(1, &["empty is empty"]);
    place.run("run model -f huge").fails(1, &["about", "past the context"]);
    place.pipe(b"a\0b", "run model Hi").fails(1, &["stdin is binary"]);
    place.pipe(b"caf\xe9", "run model Hi").fails(1, &["stdin is not valid text"]);
}

#[test]
fn a_schema_shapes_the_answer() {
    let place = Place::with("llama");
    let schema = r#"{"enum":[{"answer":42}]}"#;
    place.write("schema.json", format!("\u{feff}{schema}\r\n"));
    for args in ["run model Hi --json-schema schema.json", &format!("generate model --raw -p Hi -j {schema}")]
    {
        assert_eq!(place.run(args).json(), json!({"answer": 42}), "{args}");
    }
    assert_eq!(place.pipe("Hi", "chat model --json-schema schema.json").json(), json!({"answer": 42}));
    assert!(place.run("run model Hi --json-schema schema.json -n 2").stderr.contains("JSON is not complete"));
    place.write("list.json", "[]");
    place.run("run model Hi --json-schema list.json").fails(1, &["list.json is not a JSON Schema"]);
}

#[test]
fn every_command_takes_a_model_by_position_or_by_its_cached_name() {
    let place = Place::with("llama");
    let commit = "1".repeat(40);
    place.copy("llama", &format!("home/hub/models--owner--Tiny-Chat/snapshots/{commit}"));
    place.write("home/hub/models--owner--Tiny-Chat/refs/main", commit);
    place.write("request.json", r#"{"messages": [{"role": "user", "content": "Hi"}]}"#);
    for (command, name, flags) in [
        ("generate", "tiny", "-p Hi -n 4 --draft-model tiny-chat"),
        ("inspect", "hf.co/owner/Tiny-Chat", ""),
        ("template", "TINY-CHAT", "--request request.json"),
        ("logit-trace", "tiny-chat", "--ids 1,2,3"),
    ] {
        let rows = |model: &str| {
            let text = place.run(&format!("{command} {model} {flags}")).ok();
            Vec::from_iter(text.lines().filter(|line| !line.starts_with('#')).map(str::to_owned))
        };
        assert_eq!(rows(name), rows("-m model"), "{command}");
    }
    assert_eq!(place.run("run tiny Hi -n 1").stderr.matches("using owner/Tiny-Chat").count(), 1);
    place.run("inspect model -m model").fails(2, &["cannot be used with"]);
    assert!(place.run("rm tiny-chat").ok().starts_with("removed owner/Tiny-Chat,"));
}

#[test]
fn a_loop_is_ended_unless_the_user_or_the_model_has_a_setting() {
    let place = Place::with("llama");
    place.edit("config.json", |config| config["max_position_embeddings"] = json!(1400));
    let loops = "model --logit-bias 80=99";
    let is_ended = |run: Run| run.stderr.contains("repeating itself") && !run.stderr.contains("is full");
    let guarded = place.run(&format!("run {loops} Hi --json"));
    assert!(guarded.stderr.contains("--temp 0.7"), "{guarded:?}");
    let reply = guarded.json();
    assert!(reply["finish_reason"] == "length" && reply["ids"].as_array().unwrap().len() < 1300, "{reply}");
    assert!(is_ended(place.pipe("Hi", &format!("chat {loops}"))));
    assert!(!is_ended(place.pipe("/set temperature 0\nHi", &format!("chat {loops}"))));
    for flags in ["--temp 0", "-n 5000", "--ignore-eos"] {
        assert!(!is_ended(place.run(&format!("run {loops} Hi {flags}"))), "{flags}");
    }
    place.edit("generation_config.json", |config| config["top_p"] = json!(0.9));
    assert!(!is_ended(place.run(&format!("run {loops} Hi"))));
}
