//! A conversation, with the tools that the model may call and the rules for its next turn.

use serde_json::{Value, json};

use super::turn::AssistantTurn;
use crate::{ChatRequest, Format, Image, Message, ToolChoice};

/// What [`Model::chat`](crate::Model::chat) answers.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Conversation {
    /// The messages, the tools and the template's other variables.
    pub request: ChatRequest,
    /// Whether the model may, must or must not call a tool.
    pub tool_choice: ToolChoice,
    /// Allows no more than one tool call in the reply.
    pub single_call: bool,
    /// The form that the answer must have, if the model answers instead of calling a tool.
    pub format: Option<Format>,
}

impl From<ChatRequest> for Conversation {
    fn from(request: ChatRequest) -> Self {
        Self { request, ..Self::default() }
    }
}

impl Conversation {
    /// A conversation that starts with one message from the user.
    pub fn user(text: impl Into<String>) -> Self {
        ChatRequest::user(text).into()
    }

    /// Offers the model a tool. `parameters` is a JSON Schema, and every call's arguments will fit it.
    ///
    /// To offer a tool whose schema is only a hint, add its definition to [`ChatRequest::tools`] without `strict`.
    pub fn add_tool(&mut self, name: &str, description: &str, parameters: Value) {
        let function =
            json!({"name": name, "description": description, "parameters": parameters, "strict": true});
        self.request.tools.get_or_insert_default().push(json!({"type": "function", "function": function}));
    }

    /// Appends a message of plain text from `system`, `user`, `assistant` or `tool`.
    ///
    /// Each `tool` message is the result of the first call that has no result yet.
    pub fn push(&mut self, role: &str, text: impl Into<String>) {
        self.request.messages.push(Message::new(role, text));
    }

    /// Appends a message that shows some pictures, and then has this text unless it is empty.
    pub fn push_with_images(&mut self, role: &str, text: impl Into<String>, images: &[Image]) {
        let mut message = Message::new(role, text);
        if !images.is_empty() {
            let pictures = images.iter().map(|image| celer_image::part::new(image.to_data_url()));
            let text = Some(message.text()).filter(|text| !text.is_empty());
            let parts =
                Value::from_iter(pictures.chain(text.map(|text| json!({"type": "text", "text": text}))));
            message.set("content", parts);
        }
        self.request.messages.push(message);
    }

    /// Appends what the model said, with its reasoning and its tool calls.
    pub fn push_turn(&mut self, turn: &AssistantTurn) {
        self.request.messages.push(turn.to_message());
    }

    /// Sets a template variable, unless it already has a value.
    pub fn suggest(&mut self, name: &str, value: impl Into<Value>) {
        self.request.chat_template_kwargs.entry(name).or_insert(value.into());
    }

    /// Suggests both whether to reason and how hard, because some templates read one and some the other. The effort is
    /// `none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`.
    pub fn suggest_reasoning(&mut self, effort: &str) {
        self.suggest("enable_thinking", effort != "none");
        self.suggest_effort(effort);
    }

    /// Suggests how hard to reason, without turning reasoning on or off.
    pub fn suggest_effort(&mut self, effort: &str) {
        // Templates that take an effort know only low, medium and high.
        let known = match effort {
            "none" | "minimal" => "low",
            "xhigh" | "max" => "high",
            other => other,
        };
        self.suggest("reasoning_effort", known);
        self.suggest("reasoning_strength", known);
    }

    /// The texts that every template puts in the prompt, which leaves out the reasoning of earlier turns. Their tokens
    /// give an estimate of the prompt's length without rendering it.
    pub fn visible_texts(&self) -> Vec<&str> {
        let ChatRequest { messages, tools, .. } = &self.request;
        let mut texts = Vec::from_iter(messages.iter().map(text_without_reasoning));
        texts.extend(messages.iter().flat_map(Message::parts).filter_map(|part| part["text"].as_str()));

        let mut pending: Vec<&Value> = Vec::new();
        if self.tool_choice != ToolChoice::None {
            pending.extend(tools.iter().flatten());
        }
        pending.extend(messages.iter().filter_map(|message| message.0.get("tool_calls")));
        while let Some(value) = pending.pop() {
            match value {
                Value::String(text) => texts.push(text),
                Value::Array(items) => pending.extend(items),
                Value::Object(members) => pending.extend(members.values()),
                _ => {}
            }
        }
        texts
    }
}

fn text_without_reasoning(message: &Message) -> &str {
    match message.text().rsplit_once("</think>") {
        Some((_, answer)) if message.role() == "assistant" => answer,
        _ => message.text(),
    }
}
