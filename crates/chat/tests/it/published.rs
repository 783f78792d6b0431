//! Published templates, which are third-party data and so live outside the repository.
//!
//! Each folder of `../shared/templates` holds a `chat_template.jinja`, and a `cases.json` of requests with
//! the prompt or the error that transformers gives.

use std::path::PathBuf;

use celer_chat::{ChatRequest, ChatTemplate};
use serde_json::{Value, json};

use crate::fixtures::{path, read_json};

fn templates() -> Vec<(String, ChatTemplate, Vec<Value>)> {
    let root = path("../shared/templates");
    let entries = root.read_dir().unwrap_or_else(|error| panic!("{}: {error}", root.display()));
    let load = |folder: PathBuf| {
        let cases = read_json(&folder.join("cases.json"));
        let date = cases["date"].as_str().unwrap().parse().unwrap();
        let mut template = ChatTemplate::load(&folder).unwrap().unwrap().with_date(Some(date));
        for (name, token) in cases["special_tokens"].as_object().unwrap() {
            if let Some(token) = token.as_str() {
                template = template.with_token(name, token);
            }
        }
        let name = folder.file_name().unwrap().to_string_lossy().into_owned();
        (name, template, cases["cases"].as_array().unwrap().clone())
    };
    let mut folders: Vec<_> =
        entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    folders.sort();
    assert!(!folders.is_empty());
    folders.into_iter().map(load).collect()
}

fn request(case: &Value) -> ChatRequest {
    let request =
        json!({"messages": case["messages"], "tools": case["tools"], "chat_template_kwargs": case["kwargs"]});
    serde_json::from_value(request).unwrap()
}

#[test]
#[ignore = "needs ../shared/templates"]
fn published_templates_render_as_in_transformers() {
    let mut wrong = Vec::new();
    for (name, template, cases) in templates() {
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
