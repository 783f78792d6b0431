//! The item of a call that is being written, for a function or for a `custom` tool.

use serde_json::{Value, json};

use super::tools::{self, CUSTOM_INPUT};
use crate::id;

/// An event's name and fields.
type Event = (String, Value);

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
        let is_custom = declared.is_some_and(|(_, tool)| tool["type"] == "custom");
        let (prefix, kind) = if is_custom { ("ctc_", "custom_tool_call") } else { ("fc_", "function_call") };
        let mut item =
            json!({"id": id::fresh(prefix), "type": kind, "call_id": id::fresh("call_"), "name": name});
        if let Some((Some(namespace), tool)) = declared {
            (item["namespace"], item["name"]) = (namespace.into(), tool["name"].clone());
        }
        Self { item, is_custom, arguments: String::new(), text: String::new(), taken: 0 }
    }

    fn text_key(&self) -> &'static str {
        if self.is_custom { "input" } else { "arguments" }
    }

    pub(super) fn item(&self, status: &str) -> Value {
        let mut item = self.item.clone();
        (item["status"], item[self.text_key()]) = (status.into(), self.text.as_str().into());
        item
    }

    fn event(&self, stage: &str, key: &str, text: &str) -> Event {
        let stream = if self.is_custom { "custom_tool_call_input" } else { "function_call_arguments" };
        (format!("{stream}.{stage}"), json!({"item_id": self.item["id"], key: text}))
    }

    fn send(&mut self, more: &str) -> Option<Event> {
        self.text += more;
        (!more.is_empty()).then(|| self.event("delta", "delta", more))
    }

    /// Takes more of the arguments.
    pub(super) fn delta(&mut self, more: &str) -> Option<Event> {
        self.arguments += more;
        if !self.is_custom {
            return self.send(more);
        }
        // The arguments are compact, and no piece of them ends inside an escape. So what is new of the input's
        // string can be read by itself, until the piece that holds its closing quote.
        let opening = format!(r#"{{"{CUSTOM_INPUT}":""#);
        let start = self.arguments.starts_with(&opening).then(|| self.taken.max(opening.len()))?;
        let input: String = serde_json::from_str(&format!("\"{}\"", &self.arguments[start..])).ok()?;
        self.taken = self.arguments.len();
        self.send(&input)
    }

    /// The events that end its text.
    pub(super) fn finish(&mut self) -> Vec<Event> {
        let input = self.is_custom.then(|| custom_input(&self.arguments)).flatten();
        let rest = input.and_then(|input| input.strip_prefix(&self.text).map(str::to_owned));
        let mut events = Vec::from_iter(rest.and_then(|rest| self.send(&rest)));
        let (name, mut done) = self.event("done", self.text_key(), &self.text);
        if !self.is_custom {
            done["name"] = self.item["name"].clone();
        }
        events.push((name, done));
        events
    }
}

/// A model may give the one argument another name. If it gave none that is text, the tool gets what it wrote.
fn custom_input(arguments: &str) -> Option<String> {
    let object = serde_json::from_str::<serde_json::Map<_, _>>(arguments).ok()?;
    let only = object.values().next().filter(|_| object.len() == 1);
    Some(object.get(CUSTOM_INPUT).or(only).and_then(Value::as_str).unwrap_or(arguments).to_owned())
}
