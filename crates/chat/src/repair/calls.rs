//! Brings tools, calls and results to a form that the template shows.

use std::collections::HashMap;

use celer_template::Message;
use serde_json::{Value, json};

use super::{Repair, append};

impl Repair<'_> {
    /// For the system turn of a template that has no place for tools.
    pub(super) fn describe(&self, tools: &[Value]) -> String {
        let definitions: Vec<_> = tools.iter().map(|tool| tool["function"].to_string()).collect();
        format!(
            "You can call these functions:\n\n{}\n\nTo call one, answer in exactly this form, and wait for its result:\n\n{}",
            definitions.join("\n"),
            self.dialect.write_calls(&[("function_name", &json!({"parameter": "value"}))]),
        )
    }

    /// Makes a turn's calls part of its text.
    pub(super) fn write_calls_out(&self, message: &mut Message) {
        let Some(Value::Array(calls)) = message.0.shift_remove("tool_calls") else { return };
        let functions = calls.iter().map(|call| &call["function"]);
        let calls: Vec<_> = functions
            .map(|function| (function["name"].as_str().unwrap_or_default(), &function["arguments"]))
            .collect();
        append(message, "content", &self.dialect.write_calls(&calls));
    }

    pub(super) fn recast_ids(&self, messages: &mut [Message]) {
        // Numbering them in order keeps an id the same as the conversation grows.
        let mut recast = HashMap::new();
        let mut recast_id = |id: &Value, name: &Value| {
            if id.as_str().is_some_and(|id| self.can.form.ids.takes(id)) {
                return id.clone();
            }
            let number = recast.len();
            let own = || {
                self.can
                    .form
                    .ids
                    .id(name.as_str().unwrap_or_default(), number)
                    .map_or(id.clone(), Value::from)
            };
            recast.entry(id.clone()).or_insert_with(own).clone()
        };
        for message in messages {
            if message.role() == "tool" {
                let field = |name| message.0.get(name).unwrap_or(&Value::Null);
                let id = recast_id(field("tool_call_id"), field("name"));
                message.set("tool_call_id", id);
            }
            for call in message.calls_mut() {
                call["id"] = recast_id(&call["id"], &call["function"]["name"]);
            }
        }
    }

    /// Puts the text that came before a call where the model wrote it, if the template would drop or refuse it.
    pub(super) fn keep_preambles(&mut self, messages: &mut [Message]) {
        let shown = self.can.preambles;
        let last_answer =
            messages.iter().rposition(|message| message.role() == "assistant" && message.calls().is_empty());
        let markup = self.dialect.preamble_markup();

        for (index, message) in messages.iter_mut().enumerate() {
            let is_shown = shown.alone
                && (shown.beside_reasoning || message.reasoning().is_none())
                && (shown.after_answer || last_answer.is_none_or(|answer| answer < index));
            if is_shown || message.calls().is_empty() || message.text().trim().is_empty() {
                continue;
            }
            let preamble = [&markup.before, message.text(), &markup.after].concat();
            let name = &mut message.calls_mut()[0]["function"]["name"];
            *name = self
                .stand_ins
                .for_name_after(name.as_str().unwrap_or_default(), preamble, &markup.calls_start)
                .into();
            message.set("content", "");
        }
    }
}

/// Splits a turn of several calls into a turn for each, followed by its result.
pub(super) fn one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let mut split = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let calls: Vec<_> = message.calls().to_vec();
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

/// With `only_orphans`, the results that follow a turn of calls stay as they are.
pub(super) fn results_as_user_turns(messages: Vec<Message>, only_orphans: bool) -> Vec<Message> {
    let wrap = |result: &Message| format!("<tool_response>\n{}\n</tool_response>", result.text());
    let mut turns = Vec::new();
    let mut follows_calls = false;
    for run in messages.chunk_by(|a, b| a.role() == "tool" && b.role() == "tool") {
        match run[0].role() {
            "tool" if !(only_orphans && follows_calls) => {
                turns.push(Message::new("user", run.iter().map(wrap).collect::<Vec<_>>().join("\n")));
            }
            "tool" | "system" => turns.extend_from_slice(run),
            _ => {
                follows_calls = !run[0].calls().is_empty();
                turns.extend_from_slice(run);
            }
        }
    }
    turns
}
