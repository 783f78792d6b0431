//! `/v1/messages`.

use serde_json::{Value, json};

use crate::client::{each, joined, list, parsed, with};
use crate::fixture::*;
use crate::script::CONTEXT;

fn asking_weather() -> Value {
    with(&asking("Weather?", 500), json!({"tools": [{"name": "weather", "input_schema": city_schema()}]}))
}

#[test]
fn events_build_the_blocks() {
    let (server, script) = Running::scripted();
    script.say(BUSY_REPLY);
    let events = server.stream(MESSAGES, &asking_weather());
    let mut names = each(&events, "/type");
    names.dedup();
    let blocks = ["content_block_start", "content_block_delta", "content_block_stop"].repeat(4);
    assert_eq!(names, [&["message_start"], &blocks[..], &["message_delta", "message_stop"]].concat());
    assert_eq!(each(&events, "/content_block/type"), ["thinking", "text", "tool_use", "tool_use"]);
    let of = |index: usize, field| joined(events.iter().filter(|event| event["index"] == index), field);
    assert_eq!([of(0, "/delta/thinking"), of(1, "/delta/text")], ["Hmm, 社区.", "Looking."]);
    assert_eq!(of(3, "/delta/partial_json"), r#"{"city":"Oslo"}"#);
    assert_ne!(of(0, "/delta/signature"), "");
    assert_ne!(of(2, "/content_block/id"), of(3, "/content_block/id"));
    assert_eq!(each(&events, "/delta/stop_reason"), ["tool_use"]);
    assert_eq!(events[0]["message"]["usage"]["input_tokens"], script.heard().0.len());
}

#[test]
fn blocks_go_back_in_with_their_results() {
    let (server, script) = Running::scripted();
    script.say(BUSY_REPLY);
    let content = server.post(MESSAGES, &asking_weather())["content"].clone();
    assert_eq!(each(list(&content), "/input/city"), ["Paris", "Oslo"]);

    let results = json!([
        {"type": "tool_result", "tool_use_id": content[2]["id"], "content": [{"type": "text", "text": "Wet"}]},
        {"type": "tool_result", "tool_use_id": content[3]["id"], "content": "No signal", "is_error": true},
        {"type": "text", "text": "Sum up.", "cache_control": {"type": "ephemeral"}},
    ]);
    let body = with(
        &asking_weather(),
        json!({"messages": [
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "content": content},
            {"role": "user", "content": results},
        ]}),
    );
    assert_eq!(server.post(MESSAGES, &body)["stop_reason"], "end_turn");
    let (ids, prompt) = script.heard();
    let parts =
        ["<think>Hmm, 社区.</think>Looking.", r#"{"city": "Oslo"}"#, "Wet", "Error: No signal", "Sum up."];
    assert!(parts.map(|part| prompt.find(part).unwrap()).is_sorted(), "{prompt}");
    assert_eq!(server.post("/v1/messages/count_tokens", &body), json!({"input_tokens": ids.len()}));
}

#[test]
fn each_way_to_end_has_its_reason() {
    let (server, script) = Running::scripted();
    let stop = |more: Value| {
        server.wait_for_load(0);
        script.say("one, two, three");
        let reply = server.post(MESSAGES, &with(&asking("Count", 5000), more));
        json!([reply["stop_reason"], reply["stop_sequence"], reply["content"][0]["text"]])
    };
    assert_eq!(
        stop(json!({"stop_sequences": ["zzz", ", th"]})),
        json!(["stop_sequence", ", th", "one, two"])
    );
    assert_eq!(stop(json!({"max_tokens": 0})), json!(["max_tokens", null, null]));
    assert_eq!(stop(json!({"ignore_eos": true, "max_tokens": CONTEXT}))[0], "model_context_window_exceeded");
}

#[test]
fn a_last_turn_of_the_model_is_continued() {
    let (server, script) = Running::scripted();
    script.say(" blue");
    let messages = json!([{"role": "user", "content": "Colour?"}, {"role": "assistant", "content": "It is"}]);
    assert_eq!(
        server.post(MESSAGES, &json!({"messages": messages, "max_tokens": 9}))["content"][0]["text"],
        " blue"
    );
    assert!(script.heard().1.ends_with("assistant\nIt is"));
}

#[test]
fn thinking_is_switched_hidden_and_held_to_its_budget() {
    let (server, script) = Running::scripted();
    let run = |thinking: Value| {
        script.say("9753197531</think>4");
        server.post(MESSAGES, &with(&asking("2+2?", 99), json!({"thinking": thinking})))["content"].clone()
    };
    assert_eq!(run(json!({"type": "enabled", "budget_tokens": 50}))[0]["thinking"], "9753197531");
    assert_eq!(run(json!({"type": "enabled", "budget_tokens": 4}))[0]["thinking"], "9753");
    let hidden = run(json!({"type": "adaptive", "display": "omitted"}));
    assert_eq!([&hidden[0]["thinking"], &hidden[1]["text"]], ["", "4"]);
    run(json!({"type": "disabled"}));
    assert!(script.heard().1.ends_with("<think></think>"));
}

#[test]
fn a_budget_cuts_only_reasoning_that_the_model_opens_and_leaves_open() {
    let (server, script) = Running::scripted();
    let thinking = json!({"thinking": {"type": "enabled", "budget_tokens": 2}});
    let body = with(
        &with(&asking("2+2?", 99), thinking),
        json!({"chat_template_kwargs": {"enable_thinking": "auto"}}),
    );
    script.say("<think>9753197531975319</think>");
    assert_eq!(server.post(MESSAGES, &body)["content"][0]["thinking"], "97");
    script.say("The tag <think> starts 9753197531");
    assert_eq!(server.post(MESSAGES, &body)["content"][0]["text"], "The tag <think> starts 9753197531");
}

#[test]
fn a_billing_header_does_not_defeat_the_prefix_cache() {
    let server = Running::tiny();
    let usage = |nonce: u32| {
        let system = json!([
            {"type": "text", "text": format!("x-anthropic-billing-header: cch={nonce};")},
            {"type": "text", "text": "7".repeat(140)},
        ]);
        let usage = &server.post(MESSAGES, &with(&asking("Hi", 1), json!({"system": system})))["usage"];
        ["input_tokens", "cache_read_input_tokens"].map(|name| usage[name].as_u64().unwrap())
    };
    let ([whole, none], [rest, cached]) = (usage(1), usage(22));
    assert!(none == 0 && cached >= 128 && rest + cached == whole);
}

#[test]
fn a_format_and_a_forced_call_are_enforced() {
    let server = Running::of(load("llama", |options| options.context = Some(1024)));
    let config = json!({"output_config": {"format": {"type": "json_schema", "schema": city_schema()}}});
    let reply = server.post(MESSAGES, &with(&asking("Where?", 99), config));
    assert!(parsed(&reply["content"][0]["text"])["city"].is_string(), "{reply}");
    for choice in [
        json!({"type": "tool", "name": "weather"}),
        json!({"type": "any", "disable_parallel_tool_use": true}),
    ] {
        let reply = server.post(MESSAGES, &with(&asking_weather(), json!({"tool_choice": choice})));
        assert_eq!(each(list(&reply["content"]), "/name"), ["weather"]);
    }
}
