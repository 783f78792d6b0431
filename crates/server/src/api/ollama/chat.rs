//! `/api/chat`.

use celer::{ChatEvent, Message};
use serde_json::{Map, Value, json};

use super::options;
use super::replies::{Form, Replies};
use crate::api::conversation::{self, Rules};
use crate::ask::Ask;
use crate::delta::Delta;
use crate::error::Result;
use crate::field::Field;
use crate::job::{Input, Job};
use crate::respond::Writer;
use crate::service::Service;
use crate::{id, limits};

pub(super) fn chat(Ask { body, .. }: &Ask, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    let messages =
        conversation::turns(&body.get("messages"))?.map(|turn| message(&turn)).collect::<Result<Vec<_>>>()?;
    // As in Ollama, the model goes on with a last turn that is its own.
    let continues =
        messages.last().is_some_and(|last| last.role() == "assistant" && !last.0.contains_key("tool_calls"));
    let tools = body
        .get("tools")
        .at_most(limits::TOOLS)?
        .map(|tool| conversation::tool(&tool.get("function"), "parameters"));
    let rules = Rules { format: options::format(body)?, ..Rules::default() };
    let mut conversation = conversation::new(body, messages, tools.collect::<Result<_>>()?, rules)?;
    options::think(body, &mut conversation)?;
    if continues {
        conversation.suggest("continue_final_message", true);
        conversation.suggest("add_generation_prompt", false);
    }
    let job = options::job(body, service, Input::Chat(conversation))?;
    let writer = Replies::writer(Chat { calls: 0 }, &job, service);
    Ok((job, writer))
}

pub(super) fn nothing() -> Value {
    json!({"message": {"role": "assistant", "content": ""}})
}

fn message(turn: &Field) -> Result<Message> {
    let role = turn.get("role").one_of(&["system", "developer", "user", "assistant", "tool"])?;
    let mut message = options::content(&turn.get("images"), &turn.get("content"))?.into_message(role);
    for (theirs, ours) in
        [("thinking", "reasoning_content"), ("tool_name", "name"), ("tool_call_id", "tool_call_id")]
    {
        if let Some(text) = turn.get(theirs).optional::<&str>()?.filter(|text| !text.is_empty()) {
            message.set(ours, text);
        }
    }
    let calls =
        turn.get("tool_calls").items()?.map(|call| earlier_call(&call)).collect::<Result<Vec<_>>>()?;
    if !calls.is_empty() {
        message.set("tool_calls", calls);
    }
    Ok(message)
}

/// Most clients drop a call's id, and the library then makes one up.
fn earlier_call(call: &Field) -> Result<Value> {
    let function = call.get("function");
    let name: &str = function.get("name").required()?;
    let arguments = function.get("arguments").optional::<&Map<_, _>>()?.cloned().unwrap_or_default();
    let id = call.get("id").optional::<&str>()?;
    Ok(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}))
}

struct Chat {
    /// Calls so far.
    calls: usize,
}

impl Form for Chat {
    fn fields(&mut self, delta: &Delta) -> Value {
        let mut message = json!({"role": "assistant", "content": delta.content()});
        let thinking = delta.reasoning();
        if !thinking.is_empty() {
            message["thinking"] = thinking.into();
        }
        let mut calls = Vec::new();
        for event in &delta.events {
            let ChatEvent::ToolCall(call) = event else { continue };
            let arguments: Map<_, _> = serde_json::from_str(&call.arguments).unwrap_or_default();
            let function = json!({"index": self.calls, "name": call.name, "arguments": arguments});
            calls.push(json!({"id": id::fresh("call_"), "function": function}));
            self.calls += 1;
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        json!({"message": message})
    }
}
