//! Published templates, which are third-party data and so live outside the repository.
//!
//! Each folder of `../shared/templates` holds a `chat_template.jinja`, and a `cases.json` of requests with
//! the prompt or the error that transformers gives.

use std::path::PathBuf;

use celer_chat::{Chat, ChatRequest, ChatTemplate};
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
fn published_templates_carry_an_agents_conversation() {
    let faults = templates().into_iter().flat_map(|(name, template, _)| {
        crate::agents::faults(&template).into_iter().map(move |fault| format!("{name}: {fault}"))
    });
    assert_eq!(Vec::from_iter(faults), [""; 0]);
}

/// `cargo xtask verify --only templates-all` puts them there.
fn llama_cpp_templates() -> Vec<(String, ChatTemplate)> {
    let entries = path("target/llama.cpp-templates").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let sources = entries.filter(|path| path.extension().is_some_and(|extension| extension == "jinja"));
    let mut sources: Vec<_> = sources
        .map(|path| {
            (path.file_stem().unwrap().to_string_lossy().into_owned(), std::fs::read_to_string(path).unwrap())
        })
        .collect();
    sources.retain(|(_, source)| source.contains("tool"));
    sources.sort();
    let with_tokens = |source| {
        ChatTemplate::new(source).with_token("bos_token", "<s>").with_token("eos_token", "<|im_end|>")
    };
    let mut templates = Vec::from_iter(sources.into_iter().map(|(name, source)| (name, with_tokens(source))));
    // One needs variables that no client gives it, and so fails on any conversation.
    templates.retain(|(name, _)| !name.contains("firefunction"));
    templates
}

#[test]
#[ignore = "needs llama.cpp's templates"]
fn llama_cpp_templates_round_trip_their_calls() {
    let (mut rendering, mut passing) = (0, 0);
    for (name, template) in llama_cpp_templates() {
        let outcome = crate::round_trip::check(&template);
        let dialect = Chat::new(byte_level(&[], &[]), template).unwrap().dialect();
        match &outcome {
            None => println!("{name} ({dialect}): renders no call"),
            Some(Ok(())) => println!("{name} ({dialect}): passes"),
            Some(Err(fault)) => println!("{name} ({dialect}): FAILS: {fault}"),
        }
        rendering += usize::from(outcome.is_some());
        passing += usize::from(outcome == Some(Ok(())));
    }
    println!("{passing} of the {rendering} templates that render a call pass");
    assert!(passing >= 60);
}

#[test]
#[ignore = "needs llama.cpp's templates"]
fn llama_cpp_templates_carry_an_agents_conversation() {
    let faults = llama_cpp_templates().into_iter().flat_map(|(name, template)| {
        crate::agents::faults(&template).into_iter().map(move |fault| format!("{name}: {fault}"))
    });
    let faults = Vec::from_iter(faults);
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
