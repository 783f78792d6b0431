//! Responses that the server keeps.

use serde_json::{Value, json};

use crate::client::{each, joined, list};
use crate::fixture::*;

#[test]
fn a_kept_response_gives_the_prompt_that_its_items_would() {
    let (server, script) = Running::scripted();
    let tools = json!([{"type": "function", "name": "weather", "parameters": city_schema()}]);
    let question = json!({"role": "user", "content": "Weather?"});
    script.say(BUSY_REPLY);
    let events =
        server.stream(RESPONSES, &json!({"instructions": "Be brief.", "input": [question], "tools": tools}));
    let first = &events.last().unwrap()["response"];
    assert_eq!(server.get(&format!("{RESPONSES}/{}", joined([first], "/id"))).json(200), *first);

    let result = |id| json!({"type": "function_call_output", "call_id": id, "output": "Wet"});
    let results = Vec::from_iter(each(list(&first["output"]), "/call_id").into_iter().map(result));
    let prompt = |previous: &Value, input: Vec<Value>| {
        script.say("Both wet.");
        let reply = server
            .post(RESPONSES, &json!({"previous_response_id": previous, "input": input, "tools": tools}));
        (script.heard().1, reply)
    };
    let after = |items: Vec<Value>| [vec![question.clone()], items, results.clone()].concat();
    let (whole, _) = prompt(&Value::Null, after(list(&first["output"]).to_vec()));
    let references =
        each(list(&first["output"]), "/id").into_iter().map(|id| json!({"type": "item_reference", "id": id}));
    assert_eq!(prompt(&Value::Null, after(references.collect())).0, whole);
    let (chained, second) = prompt(&first["id"], results.clone());
    assert_eq!(chained, whole);
    let (third, _) = prompt(&second["id"], vec![question.clone()]);
    assert!(third.starts_with(&(whole + "Both wet.")), "{third}");
}

#[test]
fn a_response_is_kept_only_for_its_key_and_only_if_that_is_wanted() {
    let (server, script) = Running::scripted_with(|options| {
        options.api_keys = ["a", "b"].map(|key| key.parse().unwrap()).into()
    });
    let send = |key: &str, line: &str, body: Value| {
        server.request(line, &[&format!("x-api-key: {key}")], body.to_string())
    };
    let post = |key, body| send(key, &format!("POST {RESPONSES}"), body);
    let is_known = |key, reply: &Value| {
        let by_id = post(key, json!({"previous_response_id": reply["id"], "input": "More."}));
        let by_item = post(key, json!({"input": [{"id": reply["output"][0]["id"]}]}));
        let fetched = send(key, &format!("GET {RESPONSES}/{}", joined([reply], "/id")), json!({}));
        match [by_id.status, by_item.status, fetched.status] {
            [200, 200, 200] => true,
            statuses => {
                assert_eq!(statuses, [400, 400, 404]);
                false
            }
        }
    };
    script.say("Secret.");
    let kept = post("a", json!({"input": "Hi"})).json(200);
    let unkept = post("a", json!({"input": "Hi", "store": false})).json(200);
    assert_eq!([is_known("a", &kept), is_known("b", &kept), is_known("a", &unkept)], [true, false, false]);
    let delete = format!("DELETE {RESPONSES}/{}", joined([&kept], "/id"));
    assert_eq!([send("b", &delete, json!({})).status, send("a", &delete, json!({})).status], [404, 200]);
    assert!(!is_known("a", &kept));
}
