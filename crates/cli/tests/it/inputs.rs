//! That `generate` and `chat` use all that they are given, or say what they leave out.

use std::io::{Read, Write};

use serde_json::{Value, json};

use crate::fixture::{Place, Run};

/// Also gives what the command left unread.
fn piping(place: &Place, args: &str, input: &str) -> (Run, String) {
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(input.as_bytes()).unwrap();
    drop(writer);
    let run = Run::of(place.command(args).stdin(reader.try_clone().unwrap()));
    let mut rest = String::new();
    reader.read_to_string(&mut rest).unwrap();
    (run, rest)
}

fn generate(place: &Place, flags: &str) -> Value {
    let reply = place.run(&format!("generate -m model --json {flags}")).json();
    json!([reply["prompt_ids"], reply["ids"]])
}

#[test]
fn only_a_dash_reads_stdin() {
    let place = Place::with("llama");
    let expected = &generate(&place, "-n 1 -p Hello")[0];
    let request = json!({"messages": [{"role": "user", "content": "Hello"}]}).to_string();
    for (flag, input) in [("-p", "\u{feff}Hello\r\n"), ("--request", &request)] {
        let (run, _) = piping(&place, &format!("generate -m model --json -n 1 {flag} -"), input);
        assert_eq!(&run.json()["prompt_ids"], expected);
    }
    piping(&place, "generate -m model -p -", "").0.fails(1, &["stdin"]);
    let (run, unread) = piping(&place, "generate -m model -n 1 -p Hello", "the next line");
    assert!(run.stderr.contains("stdin is a pipe") && unread == "the next line", "{run:?}");
    assert!(!place.run("generate -m model -n 1 -p Hello").stderr.contains("stdin"));
}

#[test]
fn a_request_files_fields_are_used_or_refused() {
    let place = Place::with("llama");
    let write = |fields: Value| {
        let mut request = json!({"messages": [{"role": "user", "content": "Hello"}], "model": "any", "n": 1});
        request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        place.write("r.json", request.to_string());
    };
    write(json!({"max_tokens": 9, "temperature": 3, "seed": 1}));
    assert_eq!(generate(&place, "--request r.json"), generate(&place, "-p Hello -n 9 --temp 3 --seed 1"));
    assert_eq!(generate(&place, "--request r.json -n 4 --temp 0"), generate(&place, "-p Hello -n 4"));
    write(json!({"system": "Be brief."}));
    assert!(
        place.run("template -m model --request r.json").ok().starts_with("<|im_start|>system\nBe brief.")
    );

    place.write(
        "model/chat_template.jinja",
        "{% for m in messages %}.{{ m.content if m.content is string }}{% endfor %}",
    );
    let saying = |part: Value| json!({"messages": [{"role": "user", "content": [part]}]});
    for (fields, named) in [
        (json!({"response_format": {"type": "json_object"}}), "response_format"),
        (json!({"max_tokens": "many"}), "max_tokens"),
        (json!({"tools": [{"type": "function", "function": {"name": "f"}}]}), "tools"),
        (saying(json!({"type": "image_url", "image_url": {"url": "data:,"}})), "reads only text"),
        (saying(json!({"type": "input_audio", "input_audio": {}})), "input_audio"),
        (saying(json!({"type": "text", "text": "Hi"})), "list of parts"),
    ] {
        write(fields);
        place.run("generate -m model --request r.json").fails(1, &[named]);
    }
}

#[test]
fn a_reply_that_the_context_cuts_says_so() {
    let place = Place::with("llama");
    for command in ["generate -p Hi", "generate -p Hi --json", "chat"] {
        let says_so = |flags: &str| {
            let (run, _) =
                piping(&place, &format!("{command} -m model -c 40 --logit-bias 77=100 {flags}"), "Hi\n");
            run.stderr.contains("the context of 40 tokens is full")
        };
        assert_eq!(["", "-n 100", "-n 2"].map(says_so), [true, true, false], "{command}");
    }
}

#[test]
fn what_the_generation_config_bans_is_not_generated() {
    let place = Place::with("llama");
    // The biases rank three tokens above all others.
    let ids = |bans: Value| {
        place.write("model/generation_config.json", bans.to_string());
        generate(&place, "--raw -p Hi -n 4 --logit-bias 70=300 --logit-bias 71=200 --logit-bias 72=100")
    };
    let plain = ids(json!({}));
    assert_eq!(plain[1], json!([70, 70, 70, 70]));
    assert_eq!(ids(json!({"suppress_tokens": [70], "bad_words_ids": [[71]]}))[1], json!([72, 72, 72, 72]));
    assert_eq!(ids(json!({"begin_suppress_tokens": [70]}))[1], json!([71, 70, 70, 70]));
    let last_of_prompt = plain[0].as_array().unwrap().last().unwrap();
    assert_eq!(ids(json!({"bad_words_ids": [[70, 70], [last_of_prompt, 70]]}))[1], json!([71, 70, 71, 70]));
}

#[test]
fn an_adapters_own_template_and_end_token_are_used() {
    let place = Place::with("llama_lora");
    place.copy("llama_lora/adapter", "adapter");
    place.write("adapter/chat_template.jinja", "{{ messages[0].content }}{{ eos_token }}");
    let prompt = || generate(&place, "--adapter adapter -p Hi -n 1")[0].take();
    assert_eq!(prompt(), generate(&place, "--raw -p Hi<|im_end|> -n 1")[0]);
    place.write("adapter/tokenizer_config.json", r#"{"eos_token": "<|im_start|>"}"#);
    assert_eq!(prompt(), generate(&place, "--raw -p Hi<|im_start|> -n 1")[0]);
    assert_eq!(generate(&place, "--adapter adapter -p Hi -n 5 --logit-bias 1=100")[1], json!([1]));
}
