//! What a cache-aware router asks of a replica. `checks/replicas.py` runs the router itself.

use serde_json::json;

use crate::client::with;
use crate::fixture::*;

#[test]
fn render_gives_the_tokens_that_its_route_runs_and_runs_nothing() {
    let (server, script) = Running::scripted();
    let tool = json!({"type": "function", "name": "f", "function": {"name": "f"}});
    for path in [CHAT, RESPONSES, COMPLETIONS] {
        let body = with(&asking_at(path, "Hello", 1), json!({"tools": [tool]}));
        let steps = server.metric("steps_total");
        let rendered = server.post(&format!("{path}/render"), &with(&body, json!({"stream": true})));
        assert_eq!(server.metrics(["steps_total", "requests_waiting"]), [steps, 0.0]);
        server.post(path, &body);
        let expected = json!({"token_ids": script.heard().0});
        assert_eq!(rendered, if path == COMPLETIONS { json!([expected]) } else { expected }, "{path}");
        server.call(&format!("{path}/render"), &json!({})).answer().json(400);
    }
    let several = server.post("/v1/completions/render", &json!({"prompt": [[5], [6, 7]], "n": 2}));
    assert_eq!(several, json!([{"token_ids": [5]}, {"token_ids": [6, 7]}]));
}
