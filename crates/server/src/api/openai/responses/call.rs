//! The item of a call that is being written, for a function or for a `custom` tool.

use serde_json::{Value, json};

use super::tools::{self, CUSTOM_INPUT, Declaration};
use crate::id;

/// An event about the text of the item that is being written.
pub(super) struct TextEvent {
    pub(super) name: String,
    pub(super) fields: Value,
}

pub(super) struct OpenCall {
    /// All of the item but its status and its text.
    item: Value,
    is_custom: bool,
    /// The start of a JSON object.
    arguments: String,
    /// What the client has been sent: the arguments, or a custom tool's input.
    text: String,
    /// How much of `arguments` has gone into `text`.
    taken: usize,
}

impl OpenCall {
    pub(super) fn new(name: &str, declared_tools: &[Value]) -> Self {
        let declared = tools::find(declared_tools, name);
        let is_custom = declared.as_ref().is_some_and(|declared| declared.tool["type"] == "custom");
        let (prefix, kind) = if is_custom { ("ctc_", "custom_tool_call") } else { ("fc_", "function_call") };
        let mut item =
            json!({"id": id::fresh(prefix), "type": kind, "call_id": id::fresh("call_"), "name": name});
        if let Some(Declaration { namespace: Some(namespace), tool }) = declared {
            item["namespace"] = namespace.into();
            item["name"] = tool["name"].clone();
        }
        Self { item, is_custom, arguments: String::new(), text: String::new(), taken: 0 }
    }

    fn text_key(&self) -> &'static str {
        if self.is_custom { "input" } else { "arguments" }
    }

    pub(super) fn item(&self, status: &str) -> Value {
        let mut item = self.item.clone();
        item["status"] = status.into();
        item[self.text_key()] = self.text.as_str().into();
        item
    }

    fn event(&self, stage: &str, key: &str, text: &str) -> TextEvent {
        let stream = if self.is_custom { "custom_tool_call_input" } else { "function_call_arguments" };
        TextEvent {
            name: format!("{stream}.{stage}"),
            fields: json!({"item_id": self.item["id"], key: text}),
        }
    }

    fn send(&mut self, more: &str) -> Option<TextEvent> {
        if more.is_empty() {
            return None;
        }
        self.text += more;
        Some(self.event("delta", "delta", more))
    }

    /// Takes more of the arguments.
    pub(super) fn delta(&mut self, more: &str) -> Option<TextEvent> {
        self.arguments += more;
        if !self.is_custom {
            return self.send(more);
        }
        // The arguments are compact, and no piece of them ends inside an escape. So what is new of the input's
        // string can be read by itself, until the piece that holds its closing quote.
        let opening = format!(r#"{{"{CUSTOM_INPUT}":""#);
        if !self.arguments.starts_with(&opening) {
            return None;
        }
        let start = self.taken.max(opening.len());
        let input: String = serde_json::from_str(&format!("\"{}\"", &self.arguments[start..])).ok()?;
        self.taken = self.arguments.len();
        self.send(&input)
    }

    /// The events that end its text.
    pub(super) fn finish(&mut self) -> Vec<TextEvent> {
        let mut events = Vec::new();
        if self.is_custom
            && let Some(input) = custom_input(&self.arguments)
            && let Some(rest) = input.strip_prefix(&self.text)
        {
            events.extend(self.send(rest));
        }
        let mut done = self.event("done", self.text_key(), &self.text);
        if !self.is_custom {
            done.fields["name"] = self.item["name"].clone();
        }
        events.push(done);
        events
    }
}

/// A model may give the one argument another name. If it gave none that is text, the tool gets what it wrote.
fn custom_input(arguments: &str) -> Option<String> {
    let object = serde_json::from_str::<serde_json::Map<_, _>>(arguments).ok()?;
    let only = object.values().next().filter(|_| object.len() == 1);
    Some(object.get(CUSTOM_INPUT).or(only).and_then(Value::as_str).unwrap_or(arguments).to_owned())
}
