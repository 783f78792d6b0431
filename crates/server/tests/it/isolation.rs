//! That clients learn nothing of each other, and get the model that they ask for.

use celer::Model;
use serde_json::json;

use crate::client::with;
use crate::fixture::*;

#[test]
fn prefixes_are_shared_only_under_one_key_and_one_salt() {
    let loader = load("llama", |_| {});
    let model = Model::start(loader.prompter().unwrap(), loader.engine().unwrap()).unwrap();
    let server =
        Running::start(model, |options| options.api_keys = ["a", "b"].map(|key| key.parse().unwrap()).into());
    let is_cached = |key: &str, fields| {
        let body = with(&asking(&"Keep this between us. ".repeat(4), 1), fields).to_string();
        let reply = server.request(&format!("POST {CHAT}"), &[&format!("x-api-key: {key}")], body).json(200);
        reply["usage"]["prompt_tokens_details"]["cached_tokens"] != 0
    };
    assert!(!is_cached("a", json!({"cache_prompt": false})));
    for (key, salt) in [("a", None), ("b", None), ("a", Some("x")), ("b", Some("x")), ("a", Some("y"))] {
        assert_eq!(
            [(); 2].map(|()| is_cached(key, json!({"cache_salt": salt}))),
            [false, true],
            "{key} {salt:?}"
        );
    }
}

#[test]
fn another_repository_gets_a_404_and_any_label_gets_the_model() {
    let (server, _) = Running::scripted_with(|options| options.aliases.push("team/alias".into()));
    for path in GENERATING.into_iter().chain(["/v1/messages/count_tokens"]) {
        let ask =
            |name: &str| server.call(path, &with(&asking_at(path, "Hi", 1), json!({"model": name}))).answer();
        for name in ["owner/tiny", "Owner/Tiny", "team/alias", "any", "claude-opus-4-1", "", "/models/tiny"] {
            let reply = ask(name).json(200);
            assert!(reply["model"] == "owner/tiny" || path.ends_with("count_tokens"), "{path}: {reply}");
        }
        for name in ["owner/other", "someone/tiny", "owner/tiny@refs/pr/1"] {
            assert!(ask(name).json(404)["error"]["message"].as_str().unwrap().contains("owner/tiny"));
        }
    }
    assert_eq!(server.get("/v1/models/team/alias").json(200)["id"], "owner/tiny");
    assert_eq!(server.get("/v1/models/team/other").json(404)["error"]["code"], "model_not_found");
}

#[test]
fn the_replies_to_one_request_take_turns_with_another_request() {
    let (server, script) = Running::scripted();
    script.edit(|state| state.stuck_at = Some(1));
    let _many = server.call(CHAT, &with(&asking("Hi", 5), json!({"n": 100, "ignore_eos": true})));
    server.wait_for_load(100);
    let one = server.call(CHAT, &asking("Hi", 1));
    server.wait_for_load(101);
    script.edit(|state| state.stuck_at = Some(20));
    one.answer().json(200);
    script.edit(|state| state.stuck_at = None);
}
