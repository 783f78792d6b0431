//! Reads the items of a request to `/v1/responses`, after those of any earlier response that it continues.

use celer::Message;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::stored::Lookup;
use super::tools::{self, CUSTOM_INPUT};
use crate::api::content::{self, Content};
use crate::api::conversation::{self, Assistant};
use crate::api::openai::rules::qualified_name;
use crate::api::sealed;
use crate::error::Result;
use crate::field::Field;

const KINDS: [&str; 9] = [
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "item_reference",
    "additional_tools",
    "current_time_reminder",
];

#[derive(Default, Serialize, Deserialize)]
pub(super) struct History {
    pub(super) messages: Vec<Message>,
    /// The tools that items declare, as they do.
    pub(super) added_tools: Vec<Value>,
}

impl History {
    pub(super) fn read(body: &Field, stored: &Lookup) -> Result<Self> {
        let previous = body.get("previous_response_id");
        let input = body.get("input");
        let mut history = Self::default();
        if previous.is_set() {
            let output;
            (history, output) = stored.response(&previous)?;
            Field::root(&output).items()?.try_for_each(|item| history.read_item(&item, stored))?;
        }
        match input.value {
            Value::String(text) => history.messages.push(Message::new("user", text)),
            Value::Array(items) if items.is_empty() && previous.is_set() => {}
            Value::Null if previous.is_set() => {}
            Value::Array(_) => {
                conversation::turns(&input)?.try_for_each(|item| history.read_item(&item, stored))?
            }
            _ => return Err(input.expected("a string or a list of items")),
        }
        Ok(history)
    }

    pub(super) fn declared_tools(&self, body: &Field) -> Vec<Value> {
        body.value["tools"].as_array().into_iter().flatten().chain(&self.added_tools).cloned().collect()
    }

    fn read_item(&mut self, item: &Field, stored: &Lookup) -> Result<()> {
        let kind = match item.get("type") {
            kind if kind.is_set() => kind.one_of(&KINDS)?,
            _ if item.get("id").is_set() && !item.get("role").is_set() => "item_reference",
            _ => "message",
        };
        let messages = &mut self.messages;
        match kind {
            "message" => {
                let role = item.get("role").one_of(&["system", "developer", "user", "assistant"])?;
                let content = item.get("content");
                match role {
                    "assistant" => Assistant::of(messages).say(&content::text(&content)?),
                    "user" => messages.push(conversation::user_turn(&content, messages)?),
                    _ => messages.push(Message::new(role, content::text(&content)?)),
                }
            }
            "reasoning" => Assistant::of(messages).think(&reasoning(item)?),
            "function_call" | "custom_tool_call" => {
                let arguments = match kind {
                    "function_call" => item.get("arguments").required::<&str>()?.into(),
                    _ => json!({CUSTOM_INPUT: item.get("input").required::<&str>()?}),
                };
                Assistant::of(messages).call(
                    item.get("call_id").required()?,
                    &qualified_name(item)?,
                    arguments,
                );
            }
            "function_call_output" | "custom_tool_call_output" => {
                let output = Content::of_result(&item.get("output"))?;
                messages.push(conversation::tool_result(item.get("call_id").required()?, output));
            }
            "item_reference" => self.read_item(&Field::root(&stored.item(&item.get("id"))?), stored)?,
            "additional_tools" => {
                tools::read(&item.get("tools"))?;
                self.added_tools.extend(item.get("tools").items()?.map(|tool| tool.value.clone()));
            }
            _ => {
                let time = item.get("current_time").required::<&str>()?;
                messages.push(Message::new("system", format!("The time is now {time}.")));
            }
        }
        Ok(())
    }
}

/// Clients keep different parts of a reasoning item.
fn reasoning(item: &Field) -> Result<String> {
    let sealed = item.get("encrypted_content").optional()?.and_then(sealed::open).unwrap_or_default();
    let texts = [
        content::optional_text(&item.get("content"))?,
        sealed,
        content::optional_text(&item.get("summary"))?,
    ];
    Ok(texts.into_iter().find(|text| !text.is_empty()).unwrap_or_default())
}
