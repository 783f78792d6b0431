//! A small `tekken.json` in each of its versions, and what mistral-common does with it.
//!
//! `data/record_tekken.py` writes both.

use celer_template::ChatRequest;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::families::request;
use crate::{path, read_json};

pub struct Recording {
    pub version: u64,
    /// The content of `tekken.json`.
    pub file: Value,
    pub vocab_size: usize,
    pub special_tokens: Vec<String>,
    /// Each with its ids, which start with the BOS.
    pub texts: Vec<(String, Vec<u32>)>,
    pub chats: Vec<RecordedChat>,
}

pub struct RecordedChat {
    pub name: String,
    pub request: ChatRequest,
    pub ids: Vec<u32>,
}

pub fn recordings() -> Vec<Recording> {
    let oldest_file = read_json(&path("crates/text-fixtures/data/tekken.json"));
    let recorded = read_json(&path("crates/text-fixtures/data/tekken_recorded.json"));
    let recording = |outputs: &Value| {
        let version = outputs["version"].as_u64().unwrap();
        let mut file = oldest_file.clone();
        file["config"]["version"] = format!("v{version}").into();
        file.as_object_mut().unwrap().extend(outputs["added_fields"].as_object().unwrap().clone());
        let chats = outputs["chats"].as_object().unwrap().iter().map(|(name, chat_ids)| RecordedChat {
            name: name.clone(),
            request: chat_request(&recorded["chats"][name]),
            ids: ids(chat_ids),
        });
        let text_ids = outputs["texts"].as_array().unwrap().iter().map(ids);
        Recording {
            version,
            file,
            vocab_size: outputs["vocab_size"].as_u64().unwrap() as usize,
            special_tokens: strings(&outputs["special_tokens"]),
            texts: strings(&recorded["texts"]).into_iter().zip(text_ids).collect(),
            chats: chats.collect(),
        }
    };
    recorded["versions"].as_array().unwrap().iter().map(recording).collect()
}

/// The content of a `tekken.json` of this version.
pub fn file(version: u64) -> Value {
    recordings().into_iter().find(|recording| recording.version == version).unwrap().file
}

/// A model's folder that has only this `tekken.json`.
pub fn folder(file: &Value) -> TempDir {
    crate::folder(&[("tekken.json", &file.to_string())])
}

/// What OpenAI's request has beside its messages and tools is a template's variable here.
fn chat_request(openai: &Value) -> ChatRequest {
    let mut variables = openai.as_object().unwrap().clone();
    let messages = variables.remove("messages");
    let tools = variables.remove("tools");
    request(json!({"messages": messages, "tools": tools, "chat_template_kwargs": variables}))
}

fn ids(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

fn strings(list: &Value) -> Vec<String> {
    serde_json::from_value(list.clone()).unwrap()
}
