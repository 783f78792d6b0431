//! What a reply must be, which chat nests one level deeper than the Responses API does.

use celer_chat::{ReplyRules, ToolChoice};
use serde_json::{Value, json};

use crate::api::conversation;
use crate::error::Result;
use crate::field::Field;

/// The member `name` if there is one, and otherwise the object itself.
pub(super) fn unnest<'a>(field: &Field<'a>, name: &str) -> Field<'a> {
    Some(field.get(name)).filter(Field::is_set).unwrap_or_else(|| field.clone())
}

/// Reads the rules, and drops the tools that `tool_choice` does not allow.
pub(super) fn read(body: &Field, format: &Field, tools: &mut Vec<Value>) -> Result<ReplyRules> {
    Ok(ReplyRules {
        tool_choice: tool_choice(&body.get("tool_choice"), tools)?,
        single_call: !body.get("parallel_tool_calls").or(true)?,
        json_schema: json_schema(format)?,
    })
}

fn tool_choice(choice: &Field, tools: &mut Vec<Value>) -> Result<ToolChoice> {
    let mode = |field: &Field| {
        Ok(match field.one_of(&["auto", "none", "required"])? {
            "auto" => ToolChoice::Auto,
            "none" => ToolChoice::None,
            _ => ToolChoice::Required,
        })
    };
    let name = |tool: &Field| unnest(tool, "function").get("name").required::<&str>().map(str::to_owned);
    match choice.value {
        Value::Null => Ok(ToolChoice::Auto),
        Value::Object(_) if choice.get("type").one_of(&["function", "allowed_tools"])? == "function" => {
            Ok(ToolChoice::Named(name(choice)?))
        }
        Value::Object(_) => {
            let allowed = unnest(choice, "allowed_tools");
            let names = allowed.get("tools").at_most(tools.len())?.map(|tool| name(&tool));
            let names = names.collect::<Result<Vec<_>>>()?;
            tools.retain(|tool| names.iter().any(|name| tool["function"]["name"] == *name));
            mode(&allowed.get("mode"))
        }
        _ => mode(choice),
    }
}

pub(super) fn json_schema(format: &Field) -> Result<Option<Value>> {
    if !format.is_set() {
        return Ok(None);
    }
    // llama-server lets a schema stand beside `json_object`.
    let schema = unnest(format, "json_schema").get("schema");
    match format.get("type").one_of(&["text", "json_object", "json_schema"])? {
        "text" => Ok(None),
        "json_object" if !schema.is_set() => Ok(Some(json!({"type": "object"}))),
        _ => conversation::schema(&schema).map(Some),
    }
}
