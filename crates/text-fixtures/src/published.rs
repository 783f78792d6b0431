//! Published templates, which are third-party data and so live outside the repository.
//!
//! Each folder of `../shared/templates` holds a `chat_template.jinja`, and a `cases.json` of requests with
//! the prompt or the error that transformers gives.

use std::path::PathBuf;

use celer_template::ChatTemplate;
use serde_json::Value;

use crate::{path, read_json};

pub struct Published {
    pub name: String,
    pub template: ChatTemplate,
    pub cases: Vec<Value>,
}

pub fn templates() -> Vec<Published> {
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
        Published { name, template, cases: cases["cases"].as_array().unwrap().clone() }
    };
    let mut folders: Vec<_> =
        entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    folders.sort();
    assert!(!folders.is_empty());
    folders.into_iter().map(load).collect()
}

/// `cargo xtask verify --only templates-all` puts them there.
pub fn llama_cpp_templates() -> Vec<(String, ChatTemplate)> {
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
