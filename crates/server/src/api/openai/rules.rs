//! What a reply must be, which chat nests one level deeper than the Responses API does.

use celer::{Format, ToolChoice};
use serde_json::{Value, json};

use crate::api::conversation::{self, Rules};
use crate::error::Result;
use crate::field::Field;

/// The member `name` if there is one, and otherwise the object itself.
pub(super) fn unnest<'a>(field: &Field<'a>, name: &str) -> Field<'a> {
    let member = field.get(name);
    if member.is_set() { member } else { field.clone() }
}

/// Reads the rules, and drops the tools that `tool_choice` does not allow.
pub(super) fn read(body: &Field, format_field: &Field, tools: &mut Vec<Value>) -> Result<Rules> {
    Ok(Rules {
        tool_choice: tool_choice(&body.get("tool_choice"), tools)?,
        single_call: !body.get("parallel_tool_calls").or(true)?,
        format: format(format_field)?,
    })
}

/// The model sees a namespace's tool as `namespace.name`.
pub(super) fn qualified_name(tool: &Field) -> Result<String> {
    let namespace = tool.get("namespace").optional::<&str>()?;
    let name = tool.get("name").required::<&str>()?;
    Ok(namespace.map_or_else(|| name.to_owned(), |namespace| format!("{namespace}.{name}")))
}

fn tool_choice(choice: &Field, tools: &mut Vec<Value>) -> Result<ToolChoice> {
    let mode = |field: &Field| {
        Ok(match field.one_of(&["auto", "none", "required"])? {
            "auto" => ToolChoice::Auto,
            "none" => ToolChoice::None,
            _ => ToolChoice::Required,
        })
    };
    let name = |tool: &Field| qualified_name(&unnest(tool, "function"));
    match choice.value {
        Value::Null => Ok(ToolChoice::Auto),
        Value::Object(_)
            if choice.get("type").one_of(&["function", "custom", "allowed_tools"])? != "allowed_tools" =>
        {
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

pub(super) fn format(format: &Field) -> Result<Option<Format>> {
    if !format.is_set() {
        return Ok(None);
    }
    // llama-server lets a schema stand beside `json_object`.
    let schema = unnest(format, "json_schema").get("schema");
    let strict = unnest(format, "json_schema").get("strict").or(true)?;
    match format.get("type").one_of(&["text", "json_object", "json_schema"])? {
        "text" => Ok(None),
        "json_object" if !schema.is_set() => {
            Ok(Some(Format::Json { schema: json!({"type": "object"}), strict }))
        }
        _ => Ok(Some(Format::Json { schema: conversation::schema(&schema)?, strict })),
    }
}
