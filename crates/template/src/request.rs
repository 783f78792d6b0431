//! A conversation, as chat templates and request files see it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use celer_tokenizer::files::read_text;

/// The names under which clients send the reasoning of a turn.
pub const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// One turn. It is an open JSON object, since each template reads fields of its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Message(pub Map<String, Value>);

impl Message {
    /// A turn of plain text from `system`, `user`, `assistant` or `tool`.
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self(Map::from_iter([("role".into(), role.into()), ("content".into(), content.into().into())]))
    }

    /// Who speaks; empty if the message does not say.
    pub fn role(&self) -> &str {
        self.0.get("role").and_then(Value::as_str).unwrap_or_default()
    }

    /// The content if it is a string, and otherwise nothing.
    pub fn text(&self) -> &str {
        self.0.get("content").and_then(Value::as_str).unwrap_or_default()
    }

    /// Its content if that is a list of parts, and otherwise none.
    pub fn parts(&self) -> &[Value] {
        self.0.get("content").and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    pub fn parts_mut(&mut self) -> &mut [Value] {
        self.0.get_mut("content").and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice)
    }

    /// Adds a field, or replaces it.
    pub fn set(&mut self, field: &str, value: impl Into<Value>) {
        self.0.insert(field.into(), value.into());
    }

    /// The reasoning that led to the turn, under any of the names that clients give it.
    pub fn reasoning(&self) -> Option<&str> {
        REASONING_FIELDS.iter().find_map(|name| self.0.get(*name)?.as_str()).filter(|text| !text.is_empty())
    }

    /// The tool calls of the turn.
    pub fn calls(&self) -> &[Value] {
        self.0.get("tool_calls").and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    /// The tool calls of the turn, to change in place.
    pub fn calls_mut(&mut self) -> &mut [Value] {
        self.0.get_mut("tool_calls").and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice)
    }
}

/// Everything that a chat template renders.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ChatRequest {
    pub messages: Vec<Message>,
    /// Tool definitions in OpenAI's form. Templates tell an empty list from none.
    #[serde(default)]
    pub tools: Option<Vec<Value>>,
    /// More template variables, such as `enable_thinking`. As in transformers, `add_generation_prompt`
    /// (on by default) and `continue_final_message` may be set here too.
    #[serde(default, deserialize_with = "null_as_empty")]
    pub chat_template_kwargs: Map<String, Value>,
}

fn null_as_empty<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Map<String, Value>, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

impl ChatRequest {
    /// A conversation with no tools.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// A conversation of one user message.
    pub fn user(text: impl Into<String>) -> Self {
        Self::new(vec![Message::new("user", text)])
    }

    /// Reads `{"messages", "tools", "chat_template_kwargs"}`. Other keys are ignored.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text =
            read_text(path)?.with_context(|| format!("there is no request file {}", path.display()))?;
        let expected = || {
            let example = r#"{"messages": [{"role": "user", "content": "Hello"}]}"#;
            format!("{} is not a request like {example}", path.display())
        };
        // serde would also take the fields from a list, by position.
        ensure!(text.trim_start().starts_with('{'), expected());
        serde_json::from_str(&text).with_context(expected)
    }

    /// Whether the model is to go on with the last message, not to start a turn.
    pub fn continues(&self) -> bool {
        self.chat_template_kwargs.get("continue_final_message").is_some_and(|value| value == true)
    }

    /// Checks that there is a message, that each has a role, and that each tool is an object.
    pub fn validate(&self) -> Result<()> {
        ensure!(!self.messages.is_empty(), "the conversation has no messages; give at least one");
        for (index, message) in self.messages.iter().enumerate() {
            ensure!(!message.role().is_empty(), "messages[{index}] needs a \"role\", such as \"user\"");
        }
        for (index, tool) in self.tools.iter().flatten().enumerate() {
            ensure!(tool.is_object(), "tools[{index}] must be a JSON object");
        }
        Ok(())
    }
}
