//! What the dialects that write calls as JSON share.

use serde_json::{Value, json};

use super::Parsed;
use crate::grammar::Lark;
use crate::loose_json;
use crate::tool::{Tool, ToolCall, is_name};

/// Reads `{"name", "arguments"}` objects, alone, in a row or in a list.
pub(crate) fn calls(block: &str) -> Parsed<'_> {
    let (mut calls, mut rest) = (Vec::new(), block);
    while let Some((value, after)) = loose_json::prefix(rest.trim_start_matches([';', ','])) {
        let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        let Some(more) = items.iter().map(call).collect::<Option<Vec<_>>>() else { break };
        calls.extend(more);
        rest = after;
    }
    (!calls.is_empty()).then_some((calls, rest))
}

fn call(object: &Value) -> Option<ToolCall> {
    let function = object.get("function").filter(|function| function.is_object()).unwrap_or(object);
    let name = function["name"].as_str().or(function["function"].as_str()).filter(|name| is_name(name))?;
    Some(match function.get("arguments").or(function.get("parameters")) {
        Some(Value::String(text)) => named_call(name, text)?.0,
        Some(Value::Null) | None => ToolCall::new(name, &json!({})),
        Some(arguments) => ToolCall::new(name, arguments),
    })
}

/// A call whose name stands outside the JSON, with the text after it. Unreadable arguments are kept.
pub(super) fn named_call<'a>(name: &str, text: &'a str) -> Option<(ToolCall, &'a str)> {
    let unread = || (if text.trim().is_empty() { json!({}) } else { text.trim().into() }, "");
    let (arguments, rest) = loose_json::prefix(text).unwrap_or_else(unread);
    is_name(name.trim()).then(|| (ToolCall::new(name, &arguments), rest))
}

/// Whether a reply starts as a call with no opener does; `None` while that depends on what comes next.
pub(crate) fn starts_like_call(text: &str) -> Option<bool> {
    let letters = text.chars().filter(|c| !c.is_whitespace()).map(|c| if c == '\'' { '"' } else { c });
    let start: String = letters.take(16).collect();
    let start = start.strip_prefix('[').unwrap_or(&start);
    let keys = [r#"{"name""#, r#"{"arguments""#, r#"{"parameters""#, r#"{"type":"func"#];
    if keys.iter().any(|key| start.starts_with(key)) {
        return Some(true);
    }
    keys.iter().all(|key| !key.starts_with(start)).then_some(false)
}

pub(super) fn write(call: &ToolCall) -> String {
    format!(r#"{{"name": {}, "arguments": {}}}"#, json!(call.name), call.arguments)
}

/// The grammar of one call object, with the arguments under `key`.
pub(super) fn grammar(lark: &mut Lark, tools: &[Tool], key: &str) -> String {
    lark.any_call(tools, |name| format!(r#"{{"name": "{name}", "{key}": "#), "}")
}

/// The grammar of a list of call objects.
pub(super) fn list_grammar(lark: &mut Lark, tools: &[Tool], several: bool) -> String {
    let call = grammar(lark, tools, "arguments");
    format!(r#"" "? "[" {} "]""#, lark.series(&call, ", ", several))
}
