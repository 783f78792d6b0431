//! Published templates, which are third-party data and so live outside the repository.
//!
//! Each folder of `../shared/templates` holds a `chat_template.jinja`, and a `cases.json` of requests with
//! the prompt or the error that transformers gives.

use std::path::PathBuf;

use celer_chat::{Chat, ChatRequest, ChatTemplate, ReplyRules};
use serde_json::{Value, json};

use crate::fixtures::{byte_level, path, read_json};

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

#[test]
#[ignore = "needs ../shared/templates"]
fn published_templates_show_all_of_an_agents_conversation() {
    let call = |id, city| json!({"id": id, "function": {"name": "weather", "arguments": json!({"city": city}).to_string()}});
    let parameters =
        json!({"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}});
    let conversation = json!({"tools": [{"name": "weather", "description": "DESCRIPTION", "parameters": parameters}], "messages": [
        {"role": "system", "content": "SYSTEM_1"},
        {"role": "developer", "content": "SYSTEM_2"},
        {"role": "user", "content": "USER_1"},
        {"role": "user", "content": [{"type": "text", "text": "USER_2"}]},
        {"role": "assistant", "content": null, "tool_calls": [call("call_a", "CITY_1"), call("call_b", "CITY_2")]},
        {"role": "tool", "tool_call_id": "call_a", "content": "RESULT_1"},
        {"role": "tool", "tool_call_id": "call_b", "content": "RESULT_2"},
        {"role": "assistant", "content": "ANSWER"},
        {"role": "system", "content": "SYSTEM_3"},
        {"role": "user", "content": "USER_3"},
    ]});
    let words =
        "DESCRIPTION SYSTEM_1 SYSTEM_2 SYSTEM_3 USER_1 USER_2 USER_3 CITY_1 CITY_2 RESULT_1 RESULT_2 ANSWER";
    let own_dialects = [
        ("deepseek-r1", "deepseek-v3"),
        ("gpt-oss", "harmony"),
        ("llama-3.1", "llama3"),
        ("llama-3.2", "llama3"),
        ("mistral-nemo", "mistral-list"),
        ("qwen3", "hermes"),
        ("qwen3.5", "qwen-xml"),
    ];
    let (tokenizer, mut wrong) = (byte_level(&[], &[]), Vec::new());
    for (name, template, _) in templates() {
        let chat = Chat::new(tokenizer.clone(), template).unwrap();
        println!("{name}: {}", chat.dialect());
        assert!(own_dialects.iter().all(|&(family, dialect)| family != name || dialect == chat.dialect()));
        match chat.prepare(serde_json::from_value(conversation.clone()).unwrap(), &ReplyRules::default()) {
            Ok(prompt) => {
                wrong.extend(
                    words
                        .split(' ')
                        .filter(|word| !prompt.text.contains(word))
                        .map(|word| format!("{name} drops {word}")),
                );
            }
            Err(error) => wrong.push(format!("{name}: {error}")),
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
