//! llama-server's routes.

use serde_json::json;

use crate::client::{each, joined, list, parsed, with};
use crate::fixture::*;
use crate::script::CONTEXT;

#[test]
fn a_completion_says_how_it_stopped() {
    let (server, script) = Running::scripted();
    let cases = [
        (json!({"n_predict": -1}), json!(["975310", "eos", "", false])),
        (json!({"n_predict": 2}), json!(["97", "limit", "", false])),
        (json!({"stop": ["31"]}), json!(["975", "word", "31", false])),
        (json!({"stop": ["108"]}), json!(["975310", "eos", "", false])),
        (json!({"prompt": vec![9; CONTEXT - 1]}), json!(["9", "limit", "", true])),
    ];
    for (more, expected) in cases {
        let body = with(&json!({"prompt": "Count", "mirostat": 0, "typical_p": 1.0, "seed": -1}), more);
        script.say("975310");
        let reply = server.post(LLAMA, &body);
        assert_eq!(
            json!([reply["content"], reply["stop_type"], reply["stopping_word"], reply["truncated"]]),
            expected
        );
        assert_eq!(reply["tokens_evaluated"], script.heard().0.len());

        server.wait_for_load(0);
        script.say("975310");
        let mut events = server.stream(LLAMA, &body);
        let last = events.pop().unwrap();
        assert_eq!((&last["stop"], &last["stop_type"]), (&json!(true), &reply["stop_type"]));
        assert_eq!(joined(&events, "/content"), reply["content"]);
        assert_eq!(last["timings"]["predicted_n"], each(&events, "/tokens/0").len());
        server.wait_for_load(0);
    }
}

#[test]
fn a_completion_takes_mixed_and_several_prompts_and_a_schema() {
    let server = Running::tiny();
    let body = json!({"prompt": [[1, "user"], "<|im_start|>user"], "n_predict": 3, "n_probs": 2, "return_tokens": true});
    let replies = server.post(LLAMA, &body);
    assert_eq!(each(list(&replies), "/prompt"), ["<|im_start|>user"; 2]);
    assert_eq!(
        each(list(&replies[0]["completion_probabilities"]), "/top_logprobs/0/id"),
        list(&replies[1]["tokens"])
    );

    let body = json!({"prompt": "Is it?", "json_schema": {"const": [true]}, "response_fields": ["content", "timings/cache_n"]});
    let mut reply = server.post(LLAMA, &body);
    reply["content"] = parsed(&reply["content"]);
    assert_eq!(reply, json!({"content": [true], "timings/cache_n": 0}));
}

#[test]
fn text_survives_tokenizing() {
    let server = Running::tiny();
    let text = "<|im_start|> é 社区\r\n";
    for parses in [true, false] {
        let tokens = server.post("/tokenize", &json!({"content": text, "parse_special": parses}));
        assert_eq!(tokens["tokens"][0] == 1, parses);
        assert_eq!(server.post("/detokenize", &tokens), json!({"content": text}));
    }
    let pieces = server.post("/tokenize", &json!({"content": "!é", "with_pieces": true}));
    assert_eq!(each(list(&pieces["tokens"]), "/piece"), [json!("!"), json!([0xc3]), json!([0xa9])]);
    server.call("/detokenize", &json!({"tokens": [320]})).answer().json(400);
}

#[test]
fn props_describe_the_server() {
    let props = Running::tiny().get("/props").json(200);
    assert_eq!([&props["total_slots"], &props["default_generation_settings"]["n_ctx"]], [64, 256]);
    assert_eq!(props["chat_template"], std::fs::read_to_string(tiny("llama/chat_template.jinja")).unwrap());
}
