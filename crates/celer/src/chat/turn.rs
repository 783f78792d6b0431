//! A whole reply, gathered from its events.

use serde_json::{Value, json};

use super::event::{ChatEvent, ReplyEnd};
use crate::{Message, ToolCall};

/// Everything that the model said in one turn.
///
/// [`ChatReply::into_turn`](crate::ChatReply::into_turn) waits for one. A program that streams can start from the
/// default and [`add`](Self::add) each event.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct AssistantTurn {
    pub text: String,
    pub reasoning: String,
    pub tool_calls: Vec<ToolCall>,
    /// How the reply ended, once it has.
    pub end: Option<ReplyEnd>,
}

impl AssistantTurn {
    /// Adds the reply's next event. The text of a broken call counts as text.
    pub fn add(&mut self, event: ChatEvent) {
        match event {
            ChatEvent::Text(text) | ChatEvent::BrokenCall(text) => self.text += &text,
            ChatEvent::Reasoning(text) => self.reasoning += &text,
            ChatEvent::ToolCall(call) => self.tool_calls.push(call),
            ChatEvent::Finished(end) => self.end = Some(end),
            ChatEvent::CallStarted { .. } | ChatEvent::CallArguments(_) => {}
        }
    }

    /// The turn as a message in OpenAI's form, for the conversation to go on from.
    pub fn to_message(&self) -> Message {
        let mut message = Message::new("assistant", &self.text);
        if !self.reasoning.is_empty() {
            message.0.insert("reasoning_content".into(), self.reasoning.as_str().into());
        }
        if !self.tool_calls.is_empty() {
            message.0.insert("tool_calls".into(), self.tool_calls.iter().map(call_to_json).collect());
        }
        message
    }
}

fn call_to_json(call: &ToolCall) -> Value {
    json!({"type": "function", "function": {"name": call.name, "arguments": call.arguments}})
}
