//! Brings the many shapes in which clients send a conversation to one.

use std::collections::{BTreeMap, HashMap, VecDeque};

use anyhow::{Context, Result, bail, ensure};
use celer_allowance::JsonSize;
use celer_template::{ChatRequest, Message};
use celer_tools::{Tool, parse_literal};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::pictures::{Pictures, picture_part};
use crate::stand_ins::StandIns;

/// Afterwards all content is a string, and each call has an id, a name and an object of arguments.
pub(crate) fn normalize(
    request: &mut ChatRequest,
    stand_ins: &mut StandIns,
    mut pictures: Option<&mut Pictures>,
) -> Result<Vec<Tool>> {
    request.validate()?;
    for (index, message) in request.messages.iter_mut().enumerate() {
        normalize_message(message, index, stand_ins, pictures.as_deref_mut())
            .with_context(|| format!("messages[{index}] is not valid"))?;
    }
    name_results(&mut request.messages);

    request.tools.take_if(|tools| tools.is_empty());
    let complete =
        |(index, tool)| Tool::complete(tool).with_context(|| format!("tools[{index}] is not valid"));
    request.tools.iter_mut().flatten().enumerate().map(complete).collect()
}

fn normalize_message(
    message: &mut Message,
    index: usize,
    stand_ins: &mut StandIns,
    pictures: Option<&mut Pictures>,
) -> Result<()> {
    let role = match message.role() {
        "developer" => "system",
        "function" => "tool",
        role => role,
    };
    let role = Value::from(role);
    let fields = &mut message.0;
    fields.retain(|name, value| !value.is_null() && (name != "tool_calls" || *value != json!([])));
    fields.insert("role".into(), role);
    fields.insert("content".into(), text(fields.get("content"), pictures)?.into());
    if let Some(calls) = fields.get_mut("tool_calls") {
        let calls = calls.as_array_mut().context("its tool_calls must be a list")?;
        for (place, call) in calls.iter_mut().enumerate() {
            *call = normalize_call(call, format!("call_{index}_{place}"), stand_ins)?;
        }
    }
    Ok(())
}

fn text(content: Option<&Value>, pictures: Option<&mut Pictures>) -> Result<String> {
    let parts = match content {
        None => return Ok(String::new()),
        Some(Value::String(text)) => return Ok(text.clone()),
        Some(Value::Array(parts)) => parts,
        Some(_) => bail!("its content must be a string or a list of parts"),
    };
    let mut texts = Vec::new();
    for part in parts {
        let text = ["text", "refusal"].iter().find_map(|key| part[key].as_str()).or(part.as_str());
        let is_readable = text.is_some() || (pictures.is_some() && *part == picture_part());
        ensure!(is_readable, "it has a part of type {}, which the model can't read", part["type"]);
        texts.push(text);
    }
    match pictures {
        Some(pictures) if texts.contains(&None) => pictures.join(&texts),
        _ => Ok(Vec::from_iter(texts.into_iter().flatten()).join("\n")),
    }
}

fn normalize_call(call: &Value, default_id: String, stand_ins: &mut StandIns) -> Result<Value> {
    let function = call.get("function").unwrap_or(call);
    let name = function["name"].as_str().unwrap_or_default();
    ensure!(!name.is_empty(), "one of its tool_calls has no function name");
    let arguments = match &function["arguments"] {
        Value::String(text) if text.trim().is_empty() => Value::Null,
        Value::String(text) => {
            let json = parse_literal(text).map(|json| stand_ins.for_long_numbers(&json));
            celer_allowance::spend(
                json.as_ref().map_or(0, |json| JsonSize::of_text(json.as_bytes()).parsed() * 2),
            )?;
            json.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_else(|| text.as_str().into())
        }
        other => other.clone(),
    };
    let arguments = match arguments {
        Value::Object(_) => arguments,
        Value::Null => json!({}),
        // The model wrote something broken once. Refusing it now would end the conversation for good.
        other => json!({"arguments": other}),
    };
    let id = call["id"].as_str().map_or(default_id, str::to_owned);
    Ok(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}))
}

/// Writes each result that is JSON with no needless escapes. These could hide a control token's spelling from the
/// guard, for a template that parses results to bring out later.
pub(crate) fn unescape_results(messages: &mut [Message], stand_ins: &mut StandIns) -> Result<()> {
    let is_json = |text: &str| serde_json::from_str::<IgnoredAny>(text).is_ok();
    for result in messages.iter_mut().filter(|message| message.role() == "tool" && is_json(message.text())) {
        let json = stand_ins.for_long_numbers(result.text());
        celer_allowance::spend(JsonSize::of_text(json.as_bytes()).parsed())?;
        if let Ok(value) = serde_json::from_str::<Value>(&json) {
            result.set("content", value.to_string());
        }
    }
    Ok(())
}

/// Gives each result the id and the name of its call, which is the next unanswered one unless it gives either.
fn name_results(messages: &mut [Message]) {
    // The calls by their place in the turn, and the places of each id.
    let mut unanswered: BTreeMap<usize, Value> = BTreeMap::new();
    let mut places: HashMap<Value, VecDeque<usize>> = HashMap::new();
    let mut places_by_name: HashMap<Value, VecDeque<usize>> = HashMap::new();
    for message in messages {
        if let Some(calls) = message.0.get("tool_calls").and_then(Value::as_array) {
            unanswered = calls.iter().cloned().enumerate().collect();
            (places, places_by_name) = Default::default();
            for (place, call) in calls.iter().enumerate() {
                places.entry(call["id"].clone()).or_default().push_back(place);
                places_by_name.entry(call["function"]["name"].clone()).or_default().push_back(place);
            }
        } else if message.role() == "tool" {
            let mut by_name = || {
                let places = places_by_name.get_mut(message.0.get("name")?)?;
                std::iter::from_fn(|| places.pop_front()).find_map(|place| unanswered.get(&place))
            };
            let meant = || by_name().or_else(|| unanswered.values().next()).map(|call| &call["id"]);
            let id = message.0.get("tool_call_id").or_else(meant);
            let place = id.and_then(|id| places.get_mut(id)?.pop_front());
            let Some(call) = place.and_then(|place| unanswered.remove(&place)) else { continue };
            message.0.insert("tool_call_id".into(), call["id"].clone());
            message.0.entry("name").or_insert_with(|| call["function"]["name"].clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_that_has_no_id_finds_its_call_by_name() {
        let call = |id, name| json!({"id": id, "function": {"name": name}});
        let mut messages: Vec<Message> = serde_json::from_value(json!([
            {"role": "assistant", "tool_calls": [call("a", "time"), call("b", "date"), call("c", "date")]},
            {"role": "tool", "name": "date"},
            {"role": "tool", "name": "date"},
            {"role": "tool"},
        ]))
        .unwrap();
        name_results(&mut messages);
        assert_eq!(
            Vec::from_iter(messages[1..].iter().map(|result| &result.0["tool_call_id"])),
            ["b", "c", "a"]
        );
    }
}
