//! The parts of a conversation that the APIs write alike.

use celer::{ChatRequest, Conversation, Format, Message, ToolChoice};
use serde_json::{Map, Value, json};

use super::content::Content;
use super::format;
use crate::error::{Error, Result};
use crate::field::Field;
use crate::limits;

pub(super) const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// What an API's standard fields demand of the reply.
#[derive(Default)]
pub(super) struct Rules {
    pub(super) tool_choice: ToolChoice,
    pub(super) single_call: bool,
    pub(super) format: Option<Format>,
}

/// Adds the template variables of `body`.
pub(super) fn new(
    body: &Field,
    messages: Vec<Message>,
    tools: Vec<Value>,
    rules: Rules,
) -> Result<Conversation> {
    let variables = body.get("chat_template_kwargs").optional::<&Map<_, _>>()?.cloned().unwrap_or_default();
    // An API may make several messages of one turn, and add a system turn.
    if messages.len() > limits::MESSAGES + 1 {
        let (count, limit) = (messages.len(), limits::MESSAGES);
        return Err(Error::invalid(format!(
            "there are {count} messages and tool results, over the limit of {limit}"
        )));
    }
    if tools.len() > limits::TOOLS {
        return Err(body
            .get("tools")
            .error(format!("and the tools that are added later are over the limit of {}", limits::TOOLS)));
    }
    let format = format::read(body, rules.format)?;
    let mut request = ChatRequest::new(messages);
    request.tools = Some(tools).filter(|tools| !tools.is_empty());
    request.chat_template_kwargs = variables;
    let mut conversation = Conversation::from(request);
    conversation.tool_choice = rules.tool_choice;
    conversation.single_call = rules.single_call;
    conversation.format = format;
    for name in ["add_generation_prompt", "continue_final_message", "enable_thinking"] {
        if let Some(on) = body.get(name).optional::<bool>()? {
            conversation.suggest(name, on);
        }
    }
    Ok(conversation)
}

/// The items of a list of messages, which can't be empty.
pub(super) fn turns<'a>(field: &Field<'a>) -> Result<impl Iterator<Item = Field<'a>> + use<'a>> {
    if field.required::<&Vec<_>>()?.is_empty() {
        return Err(field.error("is empty; give at least one message"));
    }
    field.at_most(limits::MESSAGES)
}

/// A user's turn. Agents put a tool's image in one, straight after the result, where that can't hold it.
pub(super) fn user_turn(content: &Field, earlier: &[Message]) -> Result<Message> {
    let is_result = follows_result(earlier) && content.is_set();
    Ok(if is_result { Content::of_result(content)? } else { Content::of_user(content)? }.into_message("user"))
}

pub(super) fn follows_result(earlier: &[Message]) -> bool {
    earlier.last().is_some_and(|last| last.role() == "tool")
}

/// A tool in OpenAI's nested form, from an object that holds its name and description.
pub(super) fn tool(definition: &Field, parameters: &str) -> Result<Value> {
    let mut function = json!({"name": definition.get("name").required::<&str>()?});
    if let Some(description) = definition.get("description").optional::<&str>()? {
        function["description"] = description.into();
    }
    if definition.get(parameters).is_set() {
        function["parameters"] = schema(&definition.get(parameters))?;
    }
    if let Some(strict) = definition.get("strict").optional::<bool>()? {
        function["strict"] = strict.into();
    }
    Ok(json!({"type": "function", "function": function}))
}

/// Adds a tool, in place of any that has its name.
pub(super) fn add_tool(tools: &mut Vec<Value>, tool: Value) {
    match tools
        .iter()
        .take(limits::TOOLS + 1)
        .position(|known| known["function"]["name"] == tool["function"]["name"])
    {
        Some(place) => tools[place] = tool,
        None => tools.push(tool),
    }
}

pub(super) fn schema(field: &Field) -> Result<Value> {
    field.required::<&Map<_, _>>()?;
    match field.value.to_string().len() {
        size if size > limits::SCHEMA_BYTES => {
            Err(field.error(format!("has {size} bytes, over the limit of {}", limits::SCHEMA_BYTES)))
        }
        _ => Ok(field.value.clone()),
    }
}

/// Builds the model's earlier turns from APIs that send their reasoning, text and calls one by one.
pub(super) struct Assistant<'a>(&'a mut Map<String, Value>);

impl<'a> Assistant<'a> {
    /// Goes on with the last message if it is the model's, and otherwise starts one.
    pub(super) fn of(messages: &'a mut Vec<Message>) -> Self {
        if messages.last().is_none_or(|last| last.role() != "assistant") {
            messages.push(Message::new("assistant", ""));
        }
        let last = messages.len() - 1;
        Self(&mut messages[last].0)
    }

    pub(super) fn say(self, text: &str) {
        self.append("content", text);
    }

    pub(super) fn think(self, text: &str) {
        self.append("reasoning_content", text);
    }

    pub(super) fn call(self, id: &str, name: &str, arguments: Value) {
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        if let Value::Array(calls) = self.0.entry("tool_calls").or_insert_with(|| json!([])) {
            calls.push(call);
        }
    }

    fn append(self, name: &str, more: &str) {
        if let Value::String(text) = self.0.entry(name).or_insert_with(|| "".into())
            && !more.is_empty()
        {
            if !text.is_empty() {
                text.push('\n');
            }
            text.push_str(more);
        }
    }
}

pub(super) fn tool_result(id: &str, content: Content) -> Message {
    let mut message = content.into_message("tool");
    message.0.insert("tool_call_id".into(), id.into());
    message
}
