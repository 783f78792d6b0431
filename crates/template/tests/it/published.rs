//! Published templates, against what transformers renders with them.

use celer_template::ChatRequest;
use celer_text_fixtures::published::{Published, templates};
use serde_json::{Value, json};

fn request(case: &Value) -> ChatRequest {
    let request =
        json!({"messages": case["messages"], "tools": case["tools"], "chat_template_kwargs": case["kwargs"]});
    serde_json::from_value(request).unwrap()
}

#[test]
#[ignore = "needs ../shared/templates"]
fn published_templates_render_as_in_transformers() {
    let mut wrong = Vec::new();
    for Published { name, template, cases } in templates() {
        for case in cases {
            let rendered = template.render(&request(&case));
            let refusal = case["error"].as_str().and_then(|error| error.strip_prefix("TemplateError: "));
            let right = match &rendered {
                Ok(prompt) => case["prompt"] == **prompt,
                Err(error) => case["error"].is_string() && error.to_string().contains(refusal.unwrap_or("")),
            };
            if !right {
                let expected = case.get("prompt").or(case.get("error"));
                wrong.push(format!("{name}/{}\n  ours   {rendered:?}\n  theirs {expected:?}", case["name"]));
            }
        }
    }
    assert!(wrong.is_empty(), "{} cases differ:\n{}", wrong.len(), wrong.join("\n"));
}
