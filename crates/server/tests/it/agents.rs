//! What coding agents send, and what they need back, on each of the three APIs.

use serde_json::{Value, json};

use crate::client::{each, joined, list, with};
use crate::fixture::*;

const LONG_NUMBER: &str = "123456789012345678901234567890123456789012345";

fn call(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

/// A question with a tool, in the form that this route takes.
fn with_tool(path: &str, schema: &Value, strict: bool) -> Value {
    let tool = match path {
        CHAT => {
            json!({"type": "function", "function": {"name": "weather", "parameters": schema, "strict": strict}})
        }
        RESPONSES => json!({"type": "function", "name": "weather", "parameters": schema, "strict": strict}),
        _ => json!({"name": "weather", "input_schema": schema, "strict": strict}),
    };
    with(&asking("Weather?", 400), json!({"tools": [tool]}))
}

fn streamed_arguments(events: &[Value]) -> Vec<Value> {
    let deltas = events.iter().filter(|event| event["type"] == "response.function_call_arguments.delta");
    [
        each(events, "/choices/0/delta/tool_calls/0/function/arguments"),
        each(events, "/delta/partial_json"),
        each(deltas, "/delta"),
    ]
    .concat()
}

/// Sends a reply back as its client would, with a result for each call and then one more turn.
fn continued(path: &str, body: &Value, reply: &Value, next: Option<&str>) -> Value {
    let mut turns = vec![json!({"role": "user", "content": "Weather?"})];
    match path {
        CHAT => {
            let message = &reply["choices"][0]["message"];
            turns.push(message.clone());
            let ids = each(message["tool_calls"].as_array().into_iter().flatten(), "/id");
            turns.extend(ids.iter().map(|id| json!({"role": "tool", "tool_call_id": id, "content": "Wet"})));
        }
        RESPONSES => {
            turns.extend_from_slice(list(&reply["output"]));
            let ids = each(list(&reply["output"]), "/call_id");
            turns.extend(
                ids.iter().map(|id| json!({"type": "function_call_output", "call_id": id, "output": "Wet"})),
            );
        }
        _ => {
            turns.push(json!({"role": "assistant", "content": reply["content"]}));
            let results = each(list(&reply["content"]), "/id").into_iter();
            let results = Vec::from_iter(
                results.map(|id| json!({"type": "tool_result", "tool_use_id": id, "content": "Wet"})),
            );
            turns.extend((!results.is_empty()).then(|| json!({"role": "user", "content": results})));
        }
    }
    turns.extend(next.map(|role| json!({"role": role, "content": "Go on."})));
    with(body, json!({"messages": turns, "input": turns}))
}

#[test]
fn whatever_was_returned_can_be_sent_back() {
    let (server, script) = Running::scripted();
    let broken = call("weather", r#"{"city": "Paris" oops}"#);
    let replies = [
        BUSY_REPLY,
        "",
        "<think>Only this.",
        &call("unknown", "{}"),
        &broken,
        "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"ci",
    ];
    for (path, text) in
        [CHAT, RESPONSES, MESSAGES].into_iter().flat_map(|path| replies.map(|text| (path, text)))
    {
        let body = with_tool(path, &city_schema(), false);
        script.say(text);
        let reply = server.post(path, &body);
        for next in [None, Some("user"), Some("system")] {
            server.post(path, &continued(path, &body, &reply, next));
            let prompt = script.heard().1;
            let kept = ["Hmm, 社区.", "Looking.", "Oslo", "Only this.", "oops"]
                .into_iter()
                .filter(|word| text.contains(word));
            assert!(
                kept.chain(next.map(|_| "Go on.")).all(|word| prompt.contains(word)),
                "{path} {text:?}: {prompt}"
            );
        }
    }
}

#[test]
fn arguments_stream_as_they_are_written_with_every_digit() {
    let (server, script) = Running::scripted();
    let arguments = format!(r#"{{"n":{LONG_NUMBER},"text":"a \"long\" story, 社区"}}"#);
    for path in [CHAT, RESPONSES, MESSAGES] {
        let body = with_tool(path, &json!({"type": "object"}), false);
        script.say(&call("weather", &arguments));
        let pieces = streamed_arguments(&server.stream(path, &body));
        assert!(pieces.len() > 10, "{path}: {pieces:?}");
        assert_eq!(joined(&pieces, ""), arguments);
        script.say(&call("weather", &arguments));
        assert!(server.call(path, &body).answer().body.contains(LONG_NUMBER), "{path}");
    }
    let turn = r#"{"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"n": N}}]}"#;
    let body = format!(r#"{{"max_tokens": 1, "messages": [{}]}}"#, turn.replace('N', LONG_NUMBER));
    server.request(&format!("POST {MESSAGES}"), &[], body).json(200);
    assert!(script.heard().1.contains(LONG_NUMBER));
}

#[test]
fn a_call_that_is_cut_short_is_never_whole() {
    let (server, script) = Running::scripted();
    let text = call("weather", r#"{"city": "Paris", "more": "and more and more and more"}"#);
    for path in [CHAT, RESPONSES, MESSAGES] {
        let body =
            with(&with_tool(path, &city_schema(), false), json!({"max_tokens": 60, "max_output_tokens": 60}));
        script.say(&text);
        let whole = server.post(path, &body).to_string();
        assert!(
            whole.contains("<tool_call>") && !whole.contains("call_id") && !whole.contains("tool_use"),
            "{whole}"
        );
        script.say(&text);
        let events = server.stream(path, &body);
        let arguments = joined(&streamed_arguments(&events), "");
        assert!(
            arguments.contains("Paris") && serde_json::from_str::<Value>(&arguments).is_err(),
            "{arguments}"
        );
        let reasons = [
            each(&events, "/choices/0/finish_reason"),
            each(&events, "/delta/stop_reason"),
            each(&events, "/response/incomplete_details/reason"),
        ];
        assert!(["length", "max_tokens", "max_output_tokens"].contains(&&*joined(&reasons.concat(), "")));
    }
}

#[test]
fn a_strict_call_that_does_not_fit_is_an_error() {
    let (server, script) = Running::scripted();
    let schema = json!({"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": true}}});
    for path in [CHAT, RESPONSES, MESSAGES] {
        script.say(&call("weather", r#"{"tags": [1, 2]}"#));
        server.post(path, &with_tool(path, &schema, true));
        let repeated = call("weather", r#"{"tags": [1, 1]}"#);
        script.say(&repeated);
        server.post(path, &with_tool(path, &schema, false));
        script.say(&repeated);
        let error = server.call(path, &with_tool(path, &schema, true)).answer().json(400);
        assert!(
            joined([&error], "/error/message").contains(r#"does not fit the tool's schema: at "/tags""#),
            "{error}"
        );
        script.say(&repeated);
        let events = server.stream(path, &with_tool(path, &schema, true));
        assert_eq!(joined(&streamed_arguments(&events), ""), r#"{"tags":[1,1]"#);
        assert!(events.last().unwrap().to_string().contains("does not fit"));
    }
}

#[test]
fn what_the_model_cannot_read_in_a_result_is_named() {
    let (server, script) = Running::scripted();
    let text = json!({"type": "text", "text": "Here."});
    let found = json!({"type": "search_result", "title": "Rain", "source": "a.txt", "content": [text]});
    let parts = json!([text, {"type": "image"}, {"type": "input_file"}, {"type": "tool_reference", "tool_name": "look"}, found]);
    let bodies = [
        (CHAT, json!({"messages": [{"role": "tool", "content": parts}]})),
        (RESPONSES, json!({"input": [{"type": "custom_tool_call_output", "call_id": "a", "output": parts}]})),
        (
            MESSAGES,
            json!({"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": parts}]}]}),
        ),
    ];
    for (path, body) in bodies {
        server.post(path, &with(&asking("", 1), body.clone()));
        let expected = "Here.\n[image left out: this model reads only text.]\n[file left out: this model can't read it.]\n\
            [The tool look is available.]\nRain (a.txt)\nHere.";
        assert!(script.heard().1.contains(expected), "{}", script.heard().1);

        let mut turns = list(body.as_object().unwrap().values().next().unwrap()).to_vec();
        turns.push(json!({"role": "user", "content": [{"type": "audio"}]}));
        server.post(path, &with(&asking("", 1), json!({"messages": turns, "input": turns})));
        assert!(script.heard().1.contains("[audio left out"));
    }
}

#[test]
fn hints_are_taken() {
    let (server, script) = Running::scripted();
    for (path, hint) in [
        (CHAT, json!({"verbosity": "high"})),
        (RESPONSES, json!({"text": {"verbosity": "low"}, "reasoning": {"summary": "auto"}})),
        (MESSAGES, json!({"thinking": {"type": "adaptive", "display": "titles"}})),
        (MESSAGES, json!({"thinking": {"type": "between_tools"}})),
    ] {
        server.post(path, &with(&asking("Hi", 1), hint));
    }
    assert!(script.heard().1.ends_with("<think></think>"));

    let definition = json!({"name": "look", "description": "Looks.", "input_schema": {"type": "object"}});
    let changes = json!([
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    ]);
    let turns = json!([
        {"role": "user", "content": "Hi"},
        {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"},
        {"role": "system", "output_config": {"effort": "low"}},
        {"role": "user", "content": "Look."},
        {"role": "system", "content": changes},
    ]);
    script.say(&call("look", "{}"));
    let reply = server.post(MESSAGES, &json!({"messages": turns, "max_tokens": 99}));
    assert_eq!(reply["content"][0]["name"], "look");
    let prompt = script.heard().1;
    assert!(
        prompt.contains("Looks.")
            && prompt.contains("weather is no longer available")
            && !prompt.contains("Hurry.")
    );

    let added = json!({"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "look"}]});
    script.say(&call("look", r#"{"input": "up"}"#));
    let reply = server.post(RESPONSES, &json!({"input": [added, {"role": "user", "content": "Look."}]}));
    assert_eq!(reply["output"][0]["input"], "up");
}

#[test]
fn reasoning_that_a_client_does_not_keep_as_text_still_comes_back() {
    let (server, script) = Running::scripted();
    let body = with(&asking("Weather?", 99), json!({"thinking": {"type": "adaptive", "display": "omitted"}}));
    script.say("Hmm, 社区.</think>Wet.");
    let reply = server.post(MESSAGES, &body);
    assert_eq!(reply["content"][0]["thinking"], "");
    script.say("Hmm, 社区.</think>Wet.");
    assert_eq!(joined(&server.stream(MESSAGES, &body), "/delta/signature"), reply["content"][0]["signature"]);
    server.post(MESSAGES, &continued(MESSAGES, &body, &reply, Some("user")));
    assert!(script.heard().1.contains("<think>Hmm, 社区.</think>Wet."));

    let body = json!({"input": "Weather?", "store": false, "include": ["reasoning.encrypted_content"]});
    script.say("<think>Hmm, 社区.</think>Wet.");
    let mut reply = server.post(RESPONSES, &body);
    reply["output"][0]["content"] = json!([]);
    server.post(RESPONSES, &continued(RESPONSES, &body, &reply, Some("user")));
    assert!(script.heard().1.contains("<think>Hmm, 社区.</think>Wet."));
}

#[test]
fn a_custom_tool_takes_free_text() {
    let (server, script) = Running::scripted();
    let format = json!({"type": "grammar", "syntax": "lark", "definition": "start: PATCH"});
    let body = json!({"input": "Edit.", "tools": [{"type": "custom", "name": "patch", "format": format}]});
    let input = "*** Begin\n\"社区\"\\\n*** End";
    for key in ["input", "patch"] {
        script.say(&call("patch", &json!({key: input}).to_string()));
        let events = server.stream(RESPONSES, &body);
        assert!(script.heard().1.contains("start: PATCH"));
        let deltas = each(
            events.iter().filter(|event| event["type"] == "response.custom_tool_call_input.delta"),
            "/delta",
        );
        assert_eq!((joined(&deltas, ""), deltas.len() > 5), (input.into(), key == "input"));
        let item = &events.last().unwrap()["response"]["output"][0];
        assert_eq!((&item["type"], &item["input"]), (&json!("custom_tool_call"), &json!(input)));

        let result =
            json!({"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Done."});
        server.post(RESPONSES, &with(&body, json!({"input": [item, result]})));
        assert!(script.heard().1.contains(&format!(r#"{{"input": {}}}"#, json!(input))));
    }
}

#[test]
fn a_streamed_response_past_the_context_fails_as_codex_expects() {
    let server = Running::tiny();
    let body = json!({"input": "7".repeat(300)});
    let events = server.stream(RESPONSES, &body);
    assert_eq!(each(&events, "/type"), ["response.created", "response.in_progress", "response.failed"]);
    assert_eq!(events[2]["response"]["error"]["code"], "context_length_exceeded");
    assert_eq!(server.call(RESPONSES, &body).answer().json(400)["error"]["code"], "context_length_exceeded");
}
