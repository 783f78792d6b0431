//! Reshapes a normalized conversation so that its template neither refuses it nor drops a part of it.
//!
//! What is done to a turn depends only on those before it, wherever the template allows. So a conversation that
//! grows keeps the start of its prompt, and that stays in the prefix cache.

mod calls;
mod system;
mod turns;

use celer_template::{ChatRequest, Message, REASONING_FIELDS};
use celer_tools::Dialect;

use super::abilities::TemplateAbilities;
use super::pictures::Pictures;
use super::stand_ins::StandIns;

pub(super) struct Repair<'a> {
    pub(super) can: &'a TemplateAbilities,
    pub(super) dialect: &'a Dialect,
    pub(super) stand_ins: &'a mut StandIns,
}

impl Repair<'_> {
    pub(super) fn apply(&mut self, mut request: ChatRequest, pictures: Option<&mut Pictures>) -> ChatRequest {
        let can = self.can;
        let mut messages = std::mem::take(&mut request.messages);
        let mut system = system::take_opening(&mut messages);
        if !can.tools
            && let Some(tools) = request.tools.take()
        {
            system.push(self.describe(&tools));
        }
        if can.form.needs_tools {
            request.tools.get_or_insert_default();
        }
        if can.calls && !can.several_calls {
            messages = calls::one_call_a_turn(messages);
        }
        if !can.calls {
            messages.iter_mut().for_each(|message| self.write_calls_out(message));
        }
        if !can.results || !can.orphan_results {
            messages = calls::results_as_user_turns(messages, can.results);
        }
        if !can.later_system {
            messages = self.place_later_system(messages);
        }
        if !can.repeats {
            turns::alternate(&mut messages);
        }
        if !can.user_after_result {
            messages = turns::answer_before_user(messages);
        }
        self.place_opening_system(&mut messages, system);
        self.recast_ids(&mut messages);
        if can.inline_reasoning {
            messages.iter_mut().for_each(|message| self.inline_reasoning(message));
        }
        self.keep_preambles(&mut messages);

        if !can.empty_answers {
            let written = messages.len() - usize::from(request.continues());
            self.fill_empty_answers(&mut messages[..written]);
        }
        if let Some(pictures) = pictures.filter(|_| can.picture_parts) {
            messages.iter_mut().for_each(|message| pictures.split_into_parts(message));
        }
        let has_parts = |message: &Message| message.0.get("content").is_some_and(serde_json::Value::is_array);
        messages.iter_mut().filter(|message| !has_parts(message)).for_each(|message| can.form.apply(message));
        request.messages = messages;
        request
    }

    fn fill_empty_answers(&mut self, messages: &mut [Message]) {
        for message in messages {
            if message.role() == "assistant" && message.text().is_empty() && message.calls().is_empty() {
                message.set("content", self.stand_ins.for_nothing());
            }
        }
    }

    fn inline_reasoning(&self, message: &mut Message) {
        let Some(reasoning) = message.reasoning() else { return };
        let frame = &self.dialect.frame;
        let text =
            format!("{}\n{reasoning}\n{}\n{}", frame.reasoning_open, frame.reasoning_close, message.text());
        message.set("content", text);
        message.0.retain(|name, _| !REASONING_FIELDS.contains(&name.as_str()));
    }
}

fn paragraphs(first: &str, second: &str) -> String {
    let gap = if first.is_empty() || second.is_empty() { "" } else { "\n\n" };
    [first, gap, second].concat()
}

/// Adds a paragraph to a turn, in time that does not grow with the turn.
fn append(message: &mut Message, field: &str, more: &str) {
    if let serde_json::Value::String(text) = message.0.entry(field).or_insert_with(|| "".into()) {
        text.extend([if text.is_empty() || more.is_empty() { "" } else { "\n\n" }, more]);
    }
}
