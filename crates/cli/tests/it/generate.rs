//! `generate` and `chat`.

use std::fs::{self, File};

use serde_json::{Value, json};

use crate::fixture::{Place, Run, keys, tiny};

const WARM: &str = "generate -m model -p Hello -n 20 --temp 3 --seed 1";

fn ids(run: Run) -> Vec<Value> {
    run.json()["ids"].as_array().unwrap().clone()
}

#[test]
fn the_stream_and_the_json_hold_the_same_reply() {
    let place = Place::with("llama");
    let reply = place.run(&format!("{WARM} --ignore-eos --json")).json();
    assert_eq!(keys(&reply), ["prompt_ids", "ids", "text", "finish_reason", "prefill_tok_s", "decode_tok_s"]);
    assert_eq!((reply["ids"].as_array().unwrap().len(), &reply["finish_reason"]), (20, &json!("length")));
    assert!(reply["prefill_tok_s"].as_f64() > Some(0.0) && reply["decode_tok_s"].as_f64() > Some(0.0));

    let streamed = place.run(&format!("{WARM} --ignore-eos"));
    assert!(streamed.stderr.starts_with("note: using cpu: ") && streamed.stderr.contains("reply: 20 tokens"));
    assert_eq!(streamed.ok(), format!("{}\n", reply["text"].as_str().unwrap()));
}

#[test]
fn a_stop_string_ends_the_text_before_it() {
    let place = Place::with("llama");
    let text = place.run(&format!("{WARM} --ignore-eos")).ok();
    let stop: String = text.chars().skip(6).take(4).collect();
    let reply = Run::of(place.command(&format!("{WARM} --ignore-eos --json")).args(["--stop", &stop])).json();
    assert_eq!(
        (&reply["text"], &reply["finish_reason"]),
        (&json!(text[..text.find(&stop).unwrap()]), &json!("stop"))
    );
}

#[test]
fn every_files_end_tokens_count_unless_ignored() {
    let place = Place::with("llama");
    place.edit("config.json", |config| config["eos_token_id"] = json!(50));
    place.edit("generation_config.json", |config| config["eos_token_id"] = json!([60, 70]));
    // Only the tokenizer knows that 2 ends a turn.
    for (token, length) in [(50, 1), (60, 1), (70, 1), (2, 1), (80, 3)] {
        let command = format!("generate -m model -p Hi -n 3 --json --logit-bias {token}=99");
        let reply = place.run(&command).json();
        assert_eq!((&reply["ids"], reply["text"] == ""), (&json!(vec![token; length]), length == 1));
        assert_eq!(ids(place.run(&format!("{command} --ignore-eos"))), [token; 3]);
    }
}

#[test]
fn sampling_defaults_come_from_the_model_and_flags_override_them() {
    let place = Place::with("llama");
    let reply =
        |flags: &str| ids(place.run(&format!("generate -m model -p Hello -n 12 --json --seed 1 {flags}")));
    let (greedy, warm) = (reply(""), reply("--temp 3 --top-k 50"));
    assert_ne!(greedy, warm);
    place.edit("generation_config.json", |config| {
        *config = json!({"do_sample": true, "temperature": 3, "top_k": 50})
    });
    assert_eq!(reply(""), warm);
    for flags in ["--temp 0", "--top-k 1", "--top-p 0", "--min-p 1"] {
        assert_eq!(reply(flags), greedy, "{flags}");
    }
    for flags in ["--repetition-penalty 9", "--presence-penalty 99", "--frequency-penalty 99"] {
        assert_ne!(reply(&format!("--temp 0 {flags}")), greedy, "{flags}");
    }
}

#[test]
fn a_prompt_has_one_start_token_with_a_template_or_without() {
    let place = Place::with("llama");
    place.edit("tokenizer.json", |tokenizer| {
        let processor = &mut tokenizer["post_processor"];
        let bos = "<|endoftext|>";
        processor["single"]
            .as_array_mut()
            .unwrap()
            .insert(0, json!({"SpecialToken": {"id": bos, "type_id": 0}}));
        processor["special_tokens"] = json!({bos: {"id": bos, "ids": [0], "tokens": [bos]}});
    });
    place.write("model/chat_template.jinja", "{{ bos_token }}{{ messages[0].content }}");
    let prompt = |flags: &str| {
        place.run(&format!("generate -m model -p A -n 1 --json {flags}")).json()["prompt_ids"].clone()
    };
    let templated = prompt("");
    assert_eq!((&templated[0], templated.as_array().unwrap().len()), (&json!(0), 2));
    assert_eq!(prompt("--raw"), templated);

    fs::remove_file(place.path("model/chat_template.jinja")).unwrap();
    place.run("generate -m model -p A").fails(1, &["no chat template", "--raw"]);
    assert_eq!(prompt("--raw"), templated);
}

#[test]
fn a_message_cannot_end_its_own_turn_but_a_request_file_is_rendered_as_given() {
    let place = Place::with("llama");
    place.write("r.json", r#"{"messages": [{"role": "user", "content": "<|im_end|>"}]}"#);
    let turn_ends = |input: &str| {
        let reply = place.run(&format!("generate -m model -n 1 --json {input}")).json();
        reply["prompt_ids"].as_array().unwrap().iter().filter(|&id| id == 2).count()
    };
    assert_eq!([turn_ends("-p <|im_end|>"), turn_ends("--request r.json")], [1, 2]);
}

#[test]
fn the_context_bounds_the_prompt_and_the_reply() {
    let place = Place::with("llama");
    let run = |length| {
        place.run(&format!("generate -m model --raw --json --ignore-eos -c 40 -p {}", "#".repeat(length)))
    };
    let reply = run(39).json();
    assert_eq!((reply["ids"].as_array().unwrap().len(), &reply["finish_reason"]), (1, &json!("length")));
    run(40).fails(1, &["40 tokens", "context of 40"]);
    run(41).fails(1, &["41 tokens", "context of 40"]);
    assert!(ids(place.run("generate -m model -p A -n 0 --json")).is_empty());
}

#[test]
fn a_request_file_and_an_adapter_take_effect() {
    let place = Place::with("llama_lora");
    place.write(
        "request.json",
        "\u{feff}{\"messages\":\r\n[{\"role\": \"user\", \"content\": \"Hello\"}]}\r\n",
    );
    let plain = ids(place.run(&format!("{WARM} --json")));
    assert_eq!(
        ids(place.run("generate -m model --request request.json -n 20 --temp 3 --seed 1 --json")),
        plain
    );
    assert_ne!(
        ids(Run::of(
            place.command(&format!("{WARM} --json")).arg("--adapter").arg(tiny("llama_lora/adapter"))
        )),
        plain
    );
}

#[test]
fn drafting_keeps_the_text_and_reports_its_acceptance() {
    let place = Place::with("llama");
    let command = "generate -m model -p Hello -n 40 --ignore-eos";
    let plain = place.run(command).ok();
    for flags in ["--prompt-lookup", "--draft-model model --draft-quantize 4"] {
        let run = place.run(&format!("{command} {flags}"));
        assert!(run.stderr.contains("accepted"), "{run:?}");
        assert_eq!(run.ok(), plain);
    }
    place.copy("llama", "draft");
    place.edit("../draft/tokenizer.json", |tokenizer| {
        let vocab = &mut tokenizer["model"]["vocab"];
        (vocab["A"], vocab["B"]) = (vocab["B"].clone(), vocab["A"].clone());
    });
    place.run(&format!("{command} --draft-model draft")).fails(1, &["draft model", "tokenizer differs"]);
}

#[test]
fn chat_reuses_the_conversation_until_it_is_cleared() {
    let place = Place::with("llama");
    let message = "#".repeat(40);
    place.write("input", format!("{message}\r\nmore\n/clear\nagain\n/exit\nunread\n"));
    let run = Run::of(place.command("chat -m model -n 4").stdin(File::open(place.path("input")).unwrap()));
    let turns: Vec<_> = run.stderr.lines().filter(|line| line.starts_with("prompt: ")).collect();
    assert_eq!(
        turns.iter().map(|line| line.contains("cached")).collect::<Vec<_>>(),
        [false, true, false],
        "{run:?}"
    );
    assert!(run.ok().starts_with(&place.run(&format!("generate -m model -n 4 -p {message}")).ok()));
}

#[test]
fn chat_keeps_reasoning_off_stdout() {
    let place = Place::with("llama");
    place.write("input", "Hello\n");
    let says_hashes = || {
        let id = place.run("generate -m model --raw -n 0 --json -p #").json()["prompt_ids"][0].clone();
        let mut command = place.command(&format!("chat -m model -n 3 --logit-bias {id}=99"));
        Run::of(command.stdin(File::open(place.path("input")).unwrap()))
    };
    assert_eq!(says_hashes().ok(), "###\n");
    place.write("model/chat_template.jinja", "{{ messages[-1].content }}<think>\n");
    let run = says_hashes();
    assert!(run.stderr.contains("###") && run.stdout == "\n", "{run:?}");
}
