//! Reads the tools of a request to `/v1/responses` as the functions that a model knows.

use serde_json::{Value, json};

use crate::api::conversation;
use crate::error::Result;
use crate::field::Field;
use crate::limits;

/// A `custom` tool takes free text, and the model sees it as a function with this one argument.
pub(super) const CUSTOM_INPUT: &str = "input";

pub(super) fn read(field: &Field) -> Result<Vec<Value>> {
    let mut tools = Vec::new();
    for entry in field.at_most(limits::TOOLS)? {
        if entry.get("type").one_of(&["function", "custom", "namespace"])? != "namespace" {
            tools.push(function(&entry)?);
            continue;
        }
        let namespace = entry.get("name").required::<&str>()?;
        // Each tool gets a copy of it.
        if namespace.len() > limits::NAMESPACE_BYTES {
            return Err(
                field.error(format!("has a namespace whose name is over {} bytes", limits::NAMESPACE_BYTES))
            );
        }
        for member in entry.get("tools").at_most(limits::TOOLS)? {
            let mut tool = function(&member)?;
            tool["function"]["name"] =
                format!("{namespace}.{}", member.get("name").required::<&str>()?).into();
            tools.push(tool);
        }
        if tools.len() > limits::TOOLS {
            return Err(field.error(format!("is over the limit of {} functions", limits::TOOLS)));
        }
    }
    Ok(tools)
}

fn function(definition: &Field) -> Result<Value> {
    let mut tool = conversation::tool(definition, "parameters")?;
    if definition.get("type").one_of(&["function", "custom"])? == "function" {
        return Ok(tool);
    }
    let format = definition.get("format");
    let function = &mut tool["function"];
    let mut input = json!({"type": "string", "description": "The whole input, as plain text."});
    if format.is_set() && format.get("type").one_of(&["text", "grammar"])? == "grammar" {
        let syntax = format.get("syntax").one_of(&["lark", "regex"])?;
        let grammar = format.get("definition").required::<&str>()?;
        input["description"] =
            format!("The whole input, as plain text that follows this {syntax} grammar:\n{grammar}").into();
        if syntax == "regex" {
            input["pattern"] = format!("^(?:{grammar})$").into();
            function["strict"] = true.into();
        }
    }
    function["parameters"] =
        json!({"type": "object", "properties": {CUSTOM_INPUT: input}, "required": [CUSTOM_INPUT]});
    Ok(tool)
}

/// A tool as the request declares it.
pub(super) struct Declaration<'a> {
    pub(super) namespace: Option<&'a str>,
    pub(super) tool: &'a Value,
}

/// Finds the declaration of the tool that the model knows by this name.
pub(super) fn find<'a>(declared: &'a [Value], name: &str) -> Option<Declaration<'a>> {
    declared.iter().rev().find_map(|entry| {
        let own_name = entry["name"].as_str()?;
        if entry["type"] != "namespace" {
            return (own_name == name).then_some(Declaration { namespace: None, tool: entry });
        }
        let inner = name.strip_prefix(own_name)?.strip_prefix('.')?;
        let tool = entry["tools"].as_array()?.iter().find(|tool| tool["name"] == inner)?;
        Some(Declaration { namespace: Some(own_name), tool })
    })
}
