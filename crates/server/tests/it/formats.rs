//! vLLM's fields, which every generating route takes.

use serde_json::{Value, json};

use crate::client::{joined, parsed, with};
use crate::fixture::*;

const START_TOKEN: &str = "1";
const END_TOKEN: &str = "2";
const LETTER_D: u32 = 70;

/// The text of a reply from any route, and all of the reply.
fn generate(server: &Running, path: &str, fields: Value) -> (String, Value) {
    let reply = server.post(path, &with(&asking_at(path, "Hi", 60), fields));
    let places =
        ["/choices/0/message/content", "/choices/0/text", "/output/0/content/0/text", "/content/0/text"];
    let text = reply["content"]
        .as_str()
        .map_or_else(|| places.map(|place| joined([&reply], place)).concat(), str::to_owned);
    (text, reply)
}

#[test]
fn an_answer_takes_the_format_that_is_asked_for() {
    let server = Running::tiny();
    let gbnf = "# An answer.\nroot ::= Word-1 \"=\" [0-9]{2}\nWord-1 ::= \"ab\" |\n  \"\\x61\"";
    for path in GENERATING {
        for (name, value, allowed) in [
            ("choice", json!(["yes", "yes please", "no"]), &["yes", "yes please", "no"][..]),
            ("regex", json!(r"(?!a)[ab]\.7"), &["b.7"]),
            ("grammar", json!(gbnf.replace("0-9", "7")), &["ab=77", "a=77"]),
            ("grammar", json!("start: WORD \"!\"\nWORD: \"x\" | \"y\""), &["x!", "y!"]),
            ("json", json!({"type": "boolean"}), &["true", "false"]),
            ("json", json!(r#"{"enum": [7]}"#), &["7"]),
        ] {
            for fields in
                [json!({"structured_outputs": {name: value}}), json!({format!("guided_{name}"): value})]
            {
                let (text, _) = generate(&server, path, fields);
                assert!(
                    allowed.contains(&if name == "json" { text.trim() } else { &text }),
                    "{path} {name}: {text:?}"
                );
            }
        }
    }
}

#[test]
fn an_answer_that_does_not_fit_is_an_error_unless_the_schema_is_not_strict() {
    let (server, script) = Running::scripted();
    let asking_for = |strict: Option<bool>| {
        let format = json!({"strict": strict, "schema": {"type": "array", "uniqueItems": true}});
        with(&asking("Hi", 60), json!({"response_format": {"type": "json_schema", "json_schema": format}}))
    };
    for (text, strict, status) in [
        ("[1, 2]", None, 200),
        ("[1, 1]", None, 400),
        ("[1, 1]", Some(true), 400),
        ("[1, 1]", Some(false), 200),
    ] {
        script.say(text);
        server.call(CHAT, &asking_for(strict)).answer().json(status);
    }
    // A prefill is the start of the answer.
    let turns = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "[1,"}]);
    let prefilled = with(&asking_for(None), json!({"messages": turns, "continue_final_message": true}));
    script.say(" 2]");
    assert_eq!(
        parsed(
            &format!("[1,{}", joined([&server.post(CHAT, &prefilled)], "/choices/0/message/content")).into()
        ),
        json!([1, 2])
    );
    script.say(" 1]");
    server.call(CHAT, &prefilled).answer().json(400);
}

#[test]
fn a_reply_ends_where_its_fields_say() {
    let server = Running::tiny();
    let favouring = |token: &str, fields| with(&json!({"logit_bias": {token: 100}}), fields);
    let letter = LETTER_D.to_string();
    for path in GENERATING {
        let text = |token: &str, fields| generate(&server, path, favouring(token, fields)).0;
        assert_eq!(text(&letter, json!({"stop_token_ids": [LETTER_D]})), "");
        assert_eq!(text(&letter, json!({"stop": "dd", "min_tokens": 3})), "ddd");
        assert_eq!(text(&letter, json!({"stop": "dd", "include_stop_str_in_output": true})), "dd");
        assert_eq!(text("", json!({"logit_bias": {END_TOKEN: 100, &letter: 50}, "min_tokens": 4})), "dddd");
        assert!(
            text(START_TOKEN, json!({"skip_special_tokens": false})).starts_with("<|im_start|><|im_start|>")
        );
    }
    for (stop, tokens) in
        [("<|im_start|>", 1), ("<|im_start|><|im_start|>", 2), ("<|im_start|>user", 60), ("|", 60)]
    {
        let (text, reply) = generate(&server, CHAT, favouring(START_TOKEN, json!({"stop": stop})));
        assert_eq!((text.as_str(), &reply["usage"]["completion_tokens"]), ("", &json!(tokens)), "{stop}");
    }
}

#[test]
fn a_field_that_cannot_be_honoured_is_refused_by_name_unless_it_is_off() {
    let server = Running::tiny();
    for (name, on, off) in [
        ("bad_words", json!(["a"]), json!([])),
        ("use_beam_search", json!(true), json!(false)),
        ("truncate_prompt_tokens", json!(5), Value::Null),
        ("structured_outputs", json!({"structural_tag": "{}"}), json!({"json_object": false})),
        ("structured_outputs", json!({"choice": ["a"], "regex": "a"}), json!({})),
        ("guided_choice", json!([]), Value::Null),
        ("stop_token_ids", json!([320]), json!([])),
    ] {
        let error = server.call(CHAT, &with(&asking("Hi", 1), json!({name: on}))).answer().json(400);
        assert!(joined([&error], "/error/param").starts_with(name), "{error}");
        server.post(CHAT, &with(&asking("Hi", 1), json!({name: off})));
    }
}
