//! Keeps the spelling of a control token as text where a user, a tool or the model wrote it.

use anyhow::Result;
use celer_template::ChatRequest;
use celer_tokenizer::{Controls, Guard};
use serde_json::{Map, Value};

/// Marks the request. System turns are left alone, as the application's own words, and so is the
/// `assistant_markup` that templates look for in the model's earlier turns. The `reserved` spellings are marked even in
/// system turns.
pub(crate) fn protect<'a>(
    controls: &'a Controls,
    request: &mut ChatRequest,
    assistant_markup: &[&str],
    reserved: &[&str],
) -> Result<Guard<'a>> {
    let guard = Guard::new(controls, &serde_json::to_string(request)?)?;
    for message in &mut request.messages {
        match message.role() {
            "system" => {
                message.set(
                    "content",
                    guard.marked_where(message.text(), |spelling| reserved.contains(&spelling)),
                );
            }
            "assistant" => mark_object(&guard, &mut message.0, assistant_markup),
            _ => mark_object(&guard, &mut message.0, &[]),
        }
    }
    for tool in request.tools.iter_mut().flatten() {
        mark_value(&guard, tool, &[]);
    }
    mark_object(&guard, &mut request.chat_template_kwargs, &[]);
    Ok(guard)
}

fn mark_object(guard: &Guard, object: &mut Map<String, Value>, kept: &[&str]) {
    for (key, mut value) in std::mem::take(object) {
        mark_value(guard, &mut value, kept);
        object.insert(guard.marked(&key, kept), value);
    }
}

fn mark_value(guard: &Guard, value: &mut Value, kept: &[&str]) {
    match value {
        Value::String(text) => *text = guard.marked(text, kept),
        Value::Array(items) => items.iter_mut().for_each(|item| mark_value(guard, item, kept)),
        Value::Object(object) => mark_object(guard, object, kept),
        _ => {}
    }
}
