//! Reshapes a normalized conversation so that its template neither refuses it nor drops a part of it.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::abilities::{Abilities, CallForm};
use crate::tool::ToolCall;
use crate::{ChatRequest, Message};

pub(super) fn repair(request: &mut ChatRequest, can: &Abilities) {
    let mut messages = std::mem::take(&mut request.messages);
    let mut system = take_system(&mut messages, can);
    if let Some(tools) = request.tools.take_if(|_| !can.tools) {
        system.push(describe(&tools, can));
    }
    match can.calls {
        Some(form) => {
            if !can.several_calls {
                messages = one_call_a_turn(messages);
            }
            recast_calls(&mut messages, form);
        }
        None => messages.iter_mut().for_each(|message| write_calls_out(message, can)),
    }
    if !can.results {
        messages = results_as_user_turns(messages);
    }
    if !can.repeats && messages.first().is_some_and(|first| first.role() == "assistant") {
        messages.insert(0, Message::new("user", ""));
    }
    if !system.is_empty() {
        let text = system.join("\n\n");
        match messages.first_mut().filter(|first| !can.system && first.role() == "user") {
            Some(first) => drop(first.0.insert("content".into(), paragraphs(text, first.text()).into())),
            None => messages.insert(0, Message::new(if can.system { "system" } else { "user" }, text)),
        }
    }
    if !can.repeats {
        messages.dedup_by(merge_repeat);
    }
    if can.needs_parts {
        messages.iter_mut().for_each(text_to_parts);
    }
    request.messages = messages;
}

pub(super) fn text_to_parts(message: &mut Message) {
    message.0.insert("content".into(), json!([{"type": "text", "text": message.text()}]));
}

fn paragraphs(first: String, second: &str) -> String {
    let gap = if first.is_empty() || second.is_empty() { "" } else { "\n\n" };
    first + gap + second
}

/// Takes out the system turns that make up the opening one. Later ones stay where the template shows them,
/// which keeps the start of the prompt the same from turn to turn.
fn take_system(messages: &mut Vec<Message>, can: &Abilities) -> Vec<String> {
    let is_system = |message: &Message| message.role() == "system";
    let end = if can.later_system {
        messages.iter().take_while(|message| is_system(message)).count()
    } else {
        messages.len()
    };
    messages
        .extract_if(..end, |message| is_system(message))
        .map(|message| message.text().to_owned())
        .collect()
}

fn describe(tools: &[Value], can: &Abilities) -> String {
    let definitions: Vec<_> = tools.iter().map(|tool| tool["function"].to_string()).collect();
    let example = ToolCall { name: "function_name".into(), arguments: r#"{"parameter": "value"}"#.into() };
    format!(
        "You can call these functions:\n\n{}\n\nTo call one, answer in exactly this form, and wait for its result:\n\n{}",
        definitions.join("\n"),
        can.dialect.write.map(|write| write(&[example])).unwrap_or_default(),
    )
}

fn calls_of(message: &mut Message) -> impl Iterator<Item = &mut Value> {
    message.0.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten()
}

fn write_calls_out(message: &mut Message, can: &Abilities) {
    let read = |call: &mut Value| {
        ToolCall::new(call["function"]["name"].as_str().unwrap_or_default(), &call["function"]["arguments"])
    };
    let calls: Vec<_> = calls_of(message).map(read).collect();
    if let Some(write) = can.dialect.write.filter(|_| !calls.is_empty()) {
        message.0.shift_remove("tool_calls");
        message.0.insert("content".into(), paragraphs(message.text().into(), &write(&calls)).into());
    }
}

fn recast_calls(messages: &mut [Message], form: CallForm) {
    // Numbering them in order keeps an id the same as the conversation grows.
    let mut numbers = HashMap::new();
    let mut recast_id = |id: &mut Value| {
        if form.short_ids {
            let next = numbers.len();
            *id = format!("call{:05}", numbers.entry(id.to_string()).or_insert(next)).into();
        }
    };
    for message in messages {
        if message.role() == "tool" {
            recast_id(message.0.entry("tool_call_id").or_insert(Value::Null));
        }
        for call in calls_of(message) {
            recast_id(&mut call["id"]);
            if form.string_arguments {
                call["function"]["arguments"] = call["function"]["arguments"].to_string().into();
            }
        }
    }
}

/// Splits a turn of several calls into a turn for each, followed by its result.
fn one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let mut split = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let calls: Vec<_> = calls_of(&mut message).map(|call| call.clone()).collect();
        if calls.len() < 2 {
            split.push(message);
            continue;
        }
        // Of two calls with one id, the first takes the results. Those of no call come last.
        let places: HashMap<_, _> =
            calls.iter().enumerate().rev().map(|(at, call)| (&call["id"], at)).collect();
        let mut results = vec![Vec::new(); calls.len() + 1];
        while let Some(result) = messages.next_if(|next| next.role() == "tool") {
            let place = result.0.get("tool_call_id").and_then(|id| places.get(id));
            results[*place.unwrap_or(&calls.len())].push(result);
        }
        for (call, results) in calls.into_iter().zip(&mut results) {
            message.0.insert("tool_calls".into(), json!([call]));
            split.push(std::mem::replace(&mut message, Message::new("assistant", "")));
            split.append(results);
        }
        split.extend(results.into_iter().flatten());
    }
    split
}

fn results_as_user_turns(messages: Vec<Message>) -> Vec<Message> {
    let runs = messages.chunk_by(|a, b| a.role() == "tool" && b.role() == "tool");
    let wrap = |result: &Message| format!("<tool_response>\n{}\n</tool_response>", result.text());
    runs.map(|run| match run[0].role() {
        "tool" => Message::new("user", run.iter().map(wrap).collect::<Vec<_>>().join("\n")),
        _ => run[0].clone(),
    })
    .collect()
}

/// Folds a turn into the one before it, if the same role spoke plain text there.
fn merge_repeat(later: &mut Message, earlier: &mut Message) -> bool {
    let merges =
        later.role() == earlier.role() && later.role() != "tool" && !earlier.0.contains_key("tool_calls");
    if merges {
        let Some(Value::String(mut text)) = earlier.0.get_mut("content").map(Value::take) else {
            return false;
        };
        text = paragraphs(text, later.text());
        earlier.0.append(&mut later.0);
        earlier.0.insert("content".into(), text.into());
    }
    merges
}
