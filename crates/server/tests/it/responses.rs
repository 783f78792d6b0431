//! `/v1/responses`.

use serde_json::{Value, json};

use crate::client::{each, joined, list, parsed, with};
use crate::fixture::*;

fn weather() -> Value {
    json!({"type": "function", "name": "weather", "parameters": city_schema()})
}

#[test]
fn events_are_numbered_and_build_the_items() {
    let (server, script) = Running::scripted();
    script.say(BUSY_REPLY);
    let events = server.stream(RESPONSES, &json!({"input": "Weather?", "tools": [weather()]}));
    assert_eq!(each(&events, "/sequence_number"), Vec::from_iter(0..events.len()));
    let mut names = each(&events, "/type");
    names.dedup();
    let item = |inner: &str| format!("output_item.added {inner} output_item.done");
    let text = |kind| item(&format!("content_part.added {kind}.delta {kind}.done content_part.done"));
    let call = item("function_call_arguments.delta function_call_arguments.done");
    let order = format!(
        "created in_progress {} {} {call} {call} completed",
        text("reasoning_text"),
        text("output_text")
    );
    assert_eq!(names, order.split(' ').map(|name| format!("response.{name}")).collect::<Vec<_>>());

    let response = &events.last().unwrap()["response"];
    assert_eq!((&response["status"], &response["id"]), (&json!("completed"), &events[0]["response"]["id"]));
    let texts = ["Hmm, 社区.", "Looking.", r#"{"city":"Paris"}"#, r#"{"city":"Oslo"}"#];
    assert_eq!(list(&response["output"]).len(), texts.len());
    for (index, (item, text)) in list(&response["output"]).iter().zip(texts).enumerate() {
        let own: Vec<_> = events.iter().filter(|event| event["output_index"] == index).cloned().collect();
        assert_eq!(joined(&own, "/delta"), text);
        assert_eq!(joined([item], "/content/0/text") + &joined([item], "/arguments"), text);
        assert!(each(&own, "/item_id").iter().all(|id| *id == item["id"]));
        assert_eq!(own.last().unwrap()["item"], *item);
    }
}

#[test]
fn output_goes_back_in_as_one_turn() {
    let (server, script) = Running::scripted();
    script.say(&BUSY_REPLY.replace("weather", "sky.weather"));
    let tools = json!([{"type": "namespace", "name": "sky", "description": "", "tools": [weather()]}]);
    let body = json!({"instructions": "Be brief.", "input": "Weather?", "tools": tools, "store": false});
    let output = server.post(RESPONSES, &body)["output"].clone();
    assert_eq!((&output[2]["namespace"], &output[2]["name"]), (&json!("sky"), &json!("weather")));

    let mut input = vec![
        json!({"role": "developer", "content": "Be kind."}),
        json!({"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}),
    ];
    input.extend_from_slice(list(&output));
    let result = |id| json!({"type": "function_call_output", "call_id": id, "output": "Wet"});
    input.extend(each(list(&output), "/call_id").into_iter().map(result));
    let body = with(&body, json!({"input": input}));
    let usage = &server.post(RESPONSES, &body)["usage"];
    let (ids, prompt) = script.heard();
    assert!(prompt.starts_with("<|im_start|>system\nBe brief.\n\nBe kind."), "{prompt}");
    assert!(prompt.contains("assistant\n<think>Hmm, 社区.</think>Looking.\n\n<tool_call>"), "{prompt}");
    assert_eq!(["|>assistant", "sky.weather", "Wet"].map(|part| prompt.matches(part).count()), [2, 3, 2]);
    assert_eq!(usage["input_tokens"], ids.len());
    assert_eq!(server.post("/v1/responses/input_tokens", &body)["input_tokens"], ids.len());
}

#[test]
fn a_reply_that_is_cut_short_is_incomplete() {
    let (server, script) = Running::scripted();
    let body = json!({"input": "Count", "max_output_tokens": 3, "top_logprobs": 1, "temperature": 0.1});
    script.say("12345 12345");
    let last = server.stream(RESPONSES, &body).pop().unwrap();
    assert_eq!(last["type"], "response.incomplete");
    for response in [&last["response"], &server.post(RESPONSES, &body)] {
        assert_eq!([&response["status"], &response["output"][0]["status"]], ["incomplete"; 2]);
        assert_eq!(response["incomplete_details"], json!({"reason": "max_output_tokens"}));
        assert_eq!((&response["usage"]["output_tokens"], &response["temperature"]), (&json!(3), &json!(0.1)));
        assert_eq!(list(&response["output"][0]["content"][0]["logprobs"]).len(), 3);
    }
}

#[test]
fn a_format_and_a_forced_call_are_enforced() {
    let server = Running::of(load("llama", |options| options.context = Some(1024)));
    let format = json!({"type": "json_schema", "name": "place", "schema": city_schema()});
    let reply = server.post(RESPONSES, &json!({"input": "Where?", "text": {"format": format}}));
    assert!(parsed(&reply["output"][0]["content"][0]["text"])["city"].is_string(), "{reply}");
    let choice = json!({"type": "function", "name": "weather"});
    let reply =
        server.post(RESPONSES, &json!({"input": "Where?", "tools": [weather()], "tool_choice": choice}));
    assert_eq!(each(list(&reply["output"]), "/name"), ["weather"]);
}

#[test]
fn a_long_namespace_is_refused_before_each_function_copies_it() {
    let functions = vec![json!({"type": "function", "name": "f"}); 1000];
    let tools = json!([{"type": "namespace", "name": "n".repeat(257), "tools": functions}]);
    let error =
        Running::scripted().0.call(RESPONSES, &json!({"input": "Hi", "tools": tools})).answer().json(400);
    assert_eq!(error["error"]["message"], "`tools` has a namespace whose name is over 256 bytes");
}
