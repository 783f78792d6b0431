//! Bad requests: each gets a refusal that names the cause, in its API's shape.

use celer::{ChatTemplate, Model};
use serde_json::{Value, json};

use crate::client::{Answer, with};
use crate::fixture::*;

/// Checks the shape of an error, and gives its message.
#[track_caller]
fn message(path: &str, answer: &Answer, status: u16) -> String {
    let body = answer.json(status);
    match path {
        MESSAGES => assert_eq!(body["type"], "error"),
        LLAMA => assert_eq!(body["error"]["code"], status),
        _ => assert!(body["error"].get("param").is_some()),
    }
    assert!(body["error"]["type"].is_string());
    body["error"]["message"].as_str().unwrap().into()
}

#[track_caller]
fn refuses(server: &Running, path: &str, fault: &Value, words: &str) {
    for streams in [false, true] {
        let body = with(&with(&asking_at(path, "Hi", 2), json!({"stream": streams})), fault.clone());
        let answer = server.call(path, &body).answer();
        assert_eq!(answer.status, 400, "{path} took a bad {words}");
        let message = message(path, &answer, 400);
        assert!(message.contains(words), "{path}: {words} in {message}");
    }
}

#[test]
fn bad_shared_fields_are_refused_on_every_route() {
    let server = Running::tiny();
    let faults = [
        (json!({"stream": "yes"}), "`stream` must be true or false, not \"yes\""),
        (json!({"temperature": -1}), "temperature must be zero or more"),
        (json!({"temperature": 1e300}), "temperature"),
        (json!({"top_p": 1.5}), "top_p"),
        (json!({"top_k": 0.5}), "`top_k` must be a whole number"),
        (json!({"presence_penalty": 3}), "from -2 to 2"),
        (json!({"seed": 1e30}), "seed"),
        (json!({"max_tokens": -2, "max_output_tokens": -2}), "zero or more, not -2"),
        (json!({"logit_bias": {"320": 1}}), "320"),
        (json!({"logit_bias": {"a": 1}}), "token ids"),
        (json!({"logit_bias": vec![[1, 1]; 4097]}), "limit of 4096"),
        (json!({"stop": [1]}), "`stop[0]` must be a string"),
        (json!({"stop": vec!["a"; 65]}), "limit of 64"),
        (json!({"stop": "a".repeat(1025)}), "limit of 1024"),
        (json!({"mirostat": 2}), "not supported"),
    ];
    for path in GENERATING {
        faults.iter().for_each(|(fault, words)| refuses(&server, path, fault, words));
    }
}

#[test]
fn each_routes_own_fields_are_honoured_or_refused() {
    let server = Running::tiny();
    let schema = |schema: Value| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    let image = json!([{"role": "user", "content": [{"type": "image"}]}]);
    let ban_all = Vec::from_iter((0..320).map(|id| json!([id, false])));
    let results = vec![json!({"type": "tool_result", "tool_use_id": "a"}); 6000];
    let two_turns = vec![json!({"role": "user", "content": results}); 2];
    let faults = [
        (CHAT, json!({"messages": []}), "`messages` is empty"),
        (CHAT, json!({"messages": null}), "`messages` is missing"),
        (CHAT, json!({"messages": ["Hi"]}), "`messages[0]` must be an object"),
        (CHAT, json!({"messages": [{"role": "robot", "content": ""}]}), "`messages[0].role`"),
        (
            CHAT,
            json!({"messages": image}),
            "(`messages[0].content[0]`) can't be used: this model reads only text",
        ),
        (CHAT, json!({"messages": vec![json!({}); 10_001]}), "limit of 10000"),
        (CHAT, json!({"n": 0}), "from 1 to 128"),
        (CHAT, json!({"n": 129}), "from 1 to 128"),
        (CHAT, json!({"top_logprobs": 2}), "`logprobs`"),
        (CHAT, json!({"logprobs": true, "top_logprobs": 21}), "from 0 to 20"),
        (CHAT, json!({"stream_options": true}), "`stream_options` must be an object"),
        (CHAT, json!({"tool_choice": "required"}), "no tools"),
        (CHAT, json!({"tools": [{"type": "custom"}]}), "`tools[0].type`"),
        (CHAT, json!({"tools": vec![json!({}); 1025]}), "limit of 1024"),
        (CHAT, json!({"functions": [{"name": "f"}]}), "use `tools`"),
        (CHAT, json!({"modalities": ["audio"]}), "only text"),
        (CHAT, schema(json!({"type": "colour"})), "colour"),
        (CHAT, schema(json!({"type": "integer", "minimum": 2, "maximum": 1})), "schema"),
        (CHAT, schema(json!({"title": "a".repeat(128 << 10)})), "limit of 131072"),
        (CHAT, with(&schema(json!({})), json!({"ignore_eos": true})), "ignore_eos"),
        (COMPLETIONS, json!({"prompt": ""}), "empty"),
        (COMPLETIONS, json!({"prompt": []}), "empty"),
        (COMPLETIONS, json!({"prompt": [5, 320]}), "`prompt[1]` must be a token id"),
        (COMPLETIONS, json!({"prompt": [[-1]]}), "`prompt[0][0]`"),
        (COMPLETIONS, json!({"prompt": ["a", "b", "c"], "n": 128}), "not 384"),
        (COMPLETIONS, json!({"suffix": "end"}), "suffix"),
        (COMPLETIONS, json!({"best_of": 3}), "best_of"),
        (COMPLETIONS, json!({"prompt_logprobs": 21}), "prompt_logprobs"),
        (CHAT, json!({"prompt_logprobs": 1}), "/v1/completions scores a prompt"),
        (RESPONSES, json!({"input": 3}), "`input`"),
        (RESPONSES, json!({"previous_response_id": "resp_1"}), "with `store` set to false"),
        (RESPONSES, json!({"truncation": "auto"}), "truncation"),
        (RESPONSES, json!({"tools": [{"type": "web_search"}]}), "web_search"),
        (RESPONSES, json!({"text": "plain"}), "`text` must be an object"),
        (MESSAGES, json!({"messages": two_turns}), "12000 messages and tool results"),
        (LLAMA, json!({"logit_bias": [["a".repeat(1025), 1]]}), "limit of 1024"),
        (MESSAGES, json!({"max_tokens": null}), "`max_tokens` is missing"),
        (MESSAGES, json!({"messages": image}), "this model reads only text"),
        (MESSAGES, json!({"tools": [{"type": "bash_20250124", "name": "bash"}]}), "input_schema"),
        (MESSAGES, json!({"tool_choice": {"type": "tool", "name": "absent"}}), "absent"),
        (LLAMA, json!({"grammar": "root ::= a"}), "does not define the rule a"),
        (LLAMA, json!({"repeat_penalty": 1.1, "repeat_last_n": 64}), "whole context"),
        (LLAMA, json!({"logit_bias": ban_all}), "every token"),
    ];
    faults.iter().for_each(|(path, fault, words)| refuses(&server, path, fault, words));
}

#[test]
fn biases_that_ban_all_that_a_schema_allows_are_the_requests_fault() {
    let server = Running::tiny();
    let banned = Vec::from_iter((1..320).map(|id| json!([id, false])));
    let fault = json!({"json_schema": {"type": "boolean"}, "logit_bias": banned});
    let answer = server.call(LLAMA, &with(&asking_at(LLAMA, "Hi", 2), fault)).answer();
    assert!(message(LLAMA, &answer, 400).contains("allow no token"));
}

#[test]
fn a_token_limit_of_minus_one_means_none() {
    let (server, script) = Running::scripted();
    for path in [CHAT, COMPLETIONS] {
        script.say(&"7".repeat(20));
        let reply = server.post(path, &with(&asking_at(path, "Hi", 2), json!({"max_tokens": -1})));
        assert_eq!(reply["choices"][0]["finish_reason"], "stop", "{path}");
    }
}

#[test]
fn a_body_that_is_not_a_fit_json_object_is_refused() {
    let server = Running::tiny();
    let nested = |depth| format!("{{\"messages\": {}{}}}", "[".repeat(depth), "]".repeat(depth));
    let bodies = [
        (Vec::new(), 400, "not valid JSON"),
        (b"{\"prompt\": \"\xff\"}".into(), 400, "not valid JSON"),
        (b"[]".into(), 400, "JSON object"),
        (nested(127).into(), 400, "127 levels"),
        (nested(100_000).into(), 400, "127 levels"),
        (vec![b' '; (8 << 20) + 1], 413, "8388608 bytes"),
    ];
    for path in GENERATING {
        for (body, status, words) in &bodies {
            assert!(
                message(path, &server.request(&format!("POST {path}"), &[], body), *status).contains(words)
            );
        }
        assert!(message(path, &server.get(path), 405).contains("GET"));
    }
    let line = &format!("POST {CHAT}");
    assert!(message(CHAT, &server.request(line, &[], nested(126)), 400).contains("messages[0]"));
    server.request(line, &["content-length: 99999999999"], "").json(413);
    let endless = format!("100000\r\n{}\r\n", " ".repeat(1 << 20)).repeat(9);
    server.request(line, &["transfer-encoding: chunked"], endless).json(413);
    server.request(line, &[], format!("\u{FEFF}{}\r\n", asking("Hi", 1))).json(200);
    server.get("/v1/moderations").json(404);
}

#[test]
fn a_prompt_past_the_context_is_refused_with_both_numbers() {
    let server = Running::tiny();
    let reply = server.post(COMPLETIONS, &json!({"prompt": vec![9; 255], "ignore_eos": true}));
    assert_eq!(
        (&reply["choices"][0]["finish_reason"], &reply["usage"]["total_tokens"]),
        (&json!("length"), &json!(256))
    );
    let words = |count: usize| format!("prompt is too long: {count} tokens > {} maximum", 256.min(count - 1));
    for count in [256, 257] {
        refuses(&server, COMPLETIONS, &json!({"prompt": vec![9; count]}), &words(count));
    }
    let frame =
        server.post("/v1/messages/count_tokens", &asking("", 1))["input_tokens"].as_u64().unwrap() as usize;
    // A stream of the Responses API reports it as an event.
    for path in [CHAT, COMPLETIONS, MESSAGES, LLAMA] {
        refuses(&server, path, &asking_at(path, &"7".repeat(300), 1), &words(300 + frame));
    }
    let huge = server.call(CHAT, &asking(&"7 ".repeat(1 << 20), 1)).answer().json(400);
    assert_eq!(huge["error"]["code"], "context_length_exceeded");
    assert!(
        huge["error"]["message"]
            .as_str()
            .unwrap()
            .contains(&format!("{}, by an estimate; the maximum context length is 256", words(2 << 20))),
        "{huge}"
    );
}

#[test]
fn a_missing_or_refusing_template_is_a_400_and_completions_still_work() {
    let refusing = ChatTemplate::new("{{ raise_exception('Roles must rhyme') }}");
    for (template, words) in [(None, "no chat template"), (Some(refusing), "Roles must rhyme")] {
        let loader = load("llama", |_| {});
        let mut prompter = loader.prompter().unwrap();
        prompter.template = template;
        let server = Running::start(Model::start(prompter, loader.engine().unwrap()).unwrap(), |_| {});
        [CHAT, RESPONSES, MESSAGES].iter().for_each(|path| refuses(&server, path, &json!({}), words));
        server.post(COMPLETIONS, &json!({"prompt": "Hi"}));
    }
}

/// The pointers to every value inside this one.
fn places(value: &Value, here: &str) -> Vec<String> {
    let inside: Vec<_> = match value {
        Value::Array(items) => {
            items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect()
        }
        Value::Object(fields) => fields.iter().map(|(name, item)| (name.clone(), item)).collect(),
        _ => Vec::new(),
    };
    let below =
        |(name, item)| [vec![format!("{here}/{name}")], places(item, &format!("{here}/{name}"))].concat();
    inside.into_iter().flat_map(below).collect()
}

#[test]
fn no_value_in_any_place_is_a_server_error() {
    let (server, _) = Running::scripted();
    let schema = json!({"properties": {"a": {"type": "null"}}});
    let text = json!([{"type": "text", "text": "a"}]);
    let function = json!({"name": "f", "description": "", "parameters": schema, "arguments": "{}"});
    let call = json!({"id": "c", "type": "function", "function": function});
    let bodies = [
        (
            CHAT,
            json!({"tools": [call], "tool_choice": {"type": "function", "function": {"name": "f"}}, "messages": [
            {"role": "user", "content": text},
            {"role": "assistant", "reasoning_content": "a", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "a"},
        ], "chat_template_kwargs": {"enable_thinking": true}, "n": 1, "logit_bias": {"1": 1}}),
        ),
        (
            RESPONSES,
            json!({"tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}], "input": [
            {"type": "reasoning", "summary": text},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": text},
        ], "text": {"format": {"type": "json_schema", "schema": schema}}, "include": ["a"]}),
        ),
        (
            MESSAGES,
            json!({"system": text, "tools": [{"name": "f", "input_schema": schema}], "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": text}]},
        ], "thinking": {"type": "enabled", "budget_tokens": 1}, "tool_choice": {"type": "any"}}),
        ),
        (
            LLAMA,
            json!({"prompt": [[1, "a"]], "json_schema": schema, "logit_bias": [["a", 1]], "response_fields": ["a"]}),
        ),
    ];
    let oddities =
        [Value::Null, json!(true), json!(-1), json!(1e30), json!(""), json!([]), json!([[]]), json!({})];
    for (path, body) in bodies {
        let limit = json!({"max_tokens": 1, "max_output_tokens": 1});
        server.post(path, &with(&body, limit.clone()));
        for (place, oddity) in
            places(&body, "").iter().flat_map(|place| oddities.iter().map(move |odd| (place, odd)))
        {
            let mut body = with(&body, limit.clone());
            *body.pointer_mut(place).unwrap() = oddity.clone();
            let answer = server.call(path, &body).answer();
            assert!([200, 400].contains(&answer.status), "{path} with {oddity} at {place}: {}", answer.body);
        }
    }
}
