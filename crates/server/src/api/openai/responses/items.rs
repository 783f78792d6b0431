//! Writes a reply of `/v1/responses`: output items, and the numbered events that build them.

use celer::{ChatEvent, Finish, ReplyEnd};
use celer_allowance::JsonSize;
use serde_json::{Value, json};

use super::call::{OpenCall, TextEvent};
use super::stored::Keeper;
use crate::api::logprobs::Scores;
use crate::api::sealed;
use crate::budget::Footprint;
use crate::delta::Delta;
use crate::error::Error;
use crate::id;
use crate::respond::{Events, Writer};

pub(super) struct Items {
    /// The response so far, less its output.
    response: Value,
    output: Vec<Value>,
    open: Option<Open>,
    call: Option<OpenCall>,
    /// The tools that the request declares, wherever it does.
    declared_tools: Vec<Value>,
    /// Reasoning also comes as `encrypted_content`, which is all that some clients send back.
    seals_reasoning: bool,
    keeper: Option<Keeper>,
    sequence: usize,
    scores: Scores,
    /// Log-probabilities of tokens whose text has not come yet.
    pending: Vec<Value>,
}

/// An item whose text is still growing.
struct Open {
    id: String,
    kind: Kind,
    text: String,
    logprobs: Vec<Value>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Reasoning,
    Message,
}

impl Open {
    fn item(&self, status: &str, content: &[Value]) -> Value {
        match self.kind {
            Kind::Reasoning => {
                json!({"id": self.id, "type": "reasoning", "status": status, "summary": [], "content": content})
            }
            Kind::Message => {
                json!({"id": self.id, "type": "message", "status": status, "role": "assistant", "content": content})
            }
        }
    }

    fn part(&self) -> Value {
        match self.kind {
            Kind::Reasoning => json!({"type": "reasoning_text", "text": self.text}),
            Kind::Message => {
                json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": self.logprobs})
            }
        }
    }

    fn text_event(&self, stage: &str, key: &str, text: &str, logprobs: &[Value]) -> TextEvent {
        let mut fields = json!({"item_id": self.id, "content_index": 0, key: text});
        if self.kind == Kind::Reasoning {
            return TextEvent { name: format!("reasoning_text.{stage}"), fields };
        }
        fields["logprobs"] = logprobs.into();
        TextEvent { name: format!("output_text.{stage}"), fields }
    }

    fn part_event(&self) -> Value {
        json!({"item_id": self.id, "content_index": 0, "part": self.part()})
    }
}

impl Items {
    pub(super) fn new(
        response: Value,
        scores: Scores,
        declared_tools: Vec<Value>,
        seals_reasoning: bool,
        keeper: Option<Keeper>,
    ) -> Self {
        Self {
            response,
            output: Vec::new(),
            open: None,
            call: None,
            declared_tools,
            seals_reasoning,
            keeper,
            sequence: 0,
            scores,
            pending: Vec::new(),
        }
    }

    fn send(&mut self, name: &str, fields: &mut Value, out: &mut Events) {
        fields["type"] = format!("response.{name}").into();
        fields["sequence_number"] = self.sequence.into();
        self.sequence += 1;
        out.typed(fields);
    }

    /// Sends an event about the item that is being written.
    fn send_item(&mut self, name: &str, mut fields: Value, out: &mut Events) {
        fields["output_index"] = self.output.len().into();
        self.send(name, &mut fields, out);
    }

    fn send_response(&mut self, name: &str, out: &mut Events) {
        self.response["output"] = self.output.clone().into();
        // It repeats the request's tools and instructions, which are too large to copy for each heartbeat.
        let mut fields = Value::from_iter([("response", self.response.take())]);
        self.send(name, &mut fields, out);
        self.response = fields["response"].take();
    }

    fn start(&mut self, kind: Kind, out: &mut Events) -> Open {
        self.finish_open("completed", out);
        let id = id::fresh(if kind == Kind::Message { "msg_" } else { "rs_" });
        let open = Open { id, kind, text: String::new(), logprobs: Vec::new() };
        self.send_item("output_item.added", json!({"item": open.item("in_progress", &[])}), out);
        self.send_item("content_part.added", open.part_event(), out);
        open
    }

    fn write(&mut self, kind: Kind, text: &str, out: &mut Events) {
        let mut open = self.open.take_if(|open| open.kind == kind).unwrap_or_else(|| self.start(kind, out));
        let logprobs = std::mem::take(&mut self.pending);
        let TextEvent { name, fields } = open.text_event("delta", "delta", text, &logprobs);
        self.send_item(&name, fields, out);
        open.text += text;
        open.logprobs.extend(logprobs);
        self.open = Some(open);
    }

    fn finish_open(&mut self, status: &str, out: &mut Events) {
        let Some(open) = self.open.take() else { return };
        let TextEvent { name, fields } = open.text_event("done", "text", &open.text, &open.logprobs);
        self.send_item(&name, fields, out);
        self.send_item("content_part.done", open.part_event(), out);
        let mut item = open.item(status, &[open.part()]);
        if open.kind == Kind::Reasoning && self.seals_reasoning {
            item["encrypted_content"] = sealed::seal(&open.text).into();
        }
        self.finish_item(item, out);
    }

    fn finish_item(&mut self, item: Value, out: &mut Events) {
        self.send_item("output_item.done", json!({"item": item}), out);
        self.output.push(item);
    }

    fn start_call(&mut self, name: &str, out: &mut Events) -> OpenCall {
        self.finish_open("completed", out);
        let call = OpenCall::new(name, &self.declared_tools);
        self.send_item("output_item.added", json!({"item": call.item("in_progress")}), out);
        call
    }

    fn write_call(&mut self, more: &str, out: &mut Events) {
        if let Some(TextEvent { name, fields }) = self.call.as_mut().and_then(|call| call.delta(more)) {
            self.send_item(&name, fields, out);
        }
    }

    fn finish_call(&mut self, status: &str, out: &mut Events) {
        let Some(mut call) = self.call.take() else { return };
        self.pending.clear();
        for TextEvent { name, fields } in call.finish() {
            self.send_item(&name, fields, out);
        }
        self.finish_item(call.item(status), out);
    }

    fn end(&mut self, ReplyEnd { finish, usage, reasoning_tokens, .. }: &ReplyEnd, out: &mut Events) {
        let status = if finish.is_cut_short() { "incomplete" } else { "completed" };
        if self.output.is_empty() && self.open.is_none() {
            self.open = Some(self.start(Kind::Message, out));
        }
        self.finish_open(status, out);
        self.response["status"] = status.into();
        match finish {
            Finish::Length | Finish::Loop => {
                self.response["incomplete_details"] = json!({"reason": "max_output_tokens"})
            }
            _ => self.response["completed_at"] = id::now().into(),
        }
        self.response["usage"] = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        });
        self.send_response(status, out);
        if let Some(keeper) = self.keeper.take() {
            keeper.keep(&self.response);
        }
    }
}

impl Writer for Items {
    fn whole(&mut self, replies: Vec<Delta>) -> serde_json::Result<String> {
        replies.into_iter().for_each(|reply| self.delta(reply, &mut Events::default()));
        serde_json::to_string(&self.response)
    }

    /// Even a stream ends with the whole response, and gives its text in three events before that.
    fn footprint(&self, _: bool) -> Footprint {
        /// A log-probability as values, in each of those.
        const LOGPROB_BYTES: usize = 4 << 10;
        let repeated = JsonSize::of(&(&self.response, &self.declared_tools)).copied();
        let held = 2 * (repeated + self.keeper.as_ref().map_or(0, Keeper::bytes));
        Footprint {
            per_token: 96,
            per_text_byte: 16,
            per_logprob: LOGPROB_BYTES,
            ..Footprint::usual(true).plus(held)
        }
    }

    fn open(&mut self, _: usize, out: &mut Events) {
        self.send_response("created", out);
        self.send_response("in_progress", out);
    }

    fn heartbeat(&mut self, out: &mut Events) {
        self.send_response("in_progress", out);
    }

    /// Codex shortens its history on this event, and gives up on a status.
    fn streams_refusal(&self, error: &Error) -> bool {
        error.is_overflow()
    }

    fn delta(&mut self, delta: Delta, out: &mut Events) {
        if let Value::Array(scored) = json!(self.scores.list(&delta)) {
            self.pending.extend(scored);
        }
        for event in &delta.events {
            match event {
                ChatEvent::Reasoning(text) => self.write(Kind::Reasoning, text, out),
                ChatEvent::Text(text) => self.write(Kind::Message, text, out),
                ChatEvent::CallStarted { name } => self.call = Some(self.start_call(name, out)),
                ChatEvent::CallArguments(more) => self.write_call(more, out),
                ChatEvent::ToolCall(call) => {
                    // A reply that is not streamed has only whole calls.
                    if self.call.is_none() {
                        self.call = Some(self.start_call(&call.name, out));
                        self.write_call(&call.arguments, out);
                    }
                    self.finish_call("completed", out);
                }
                ChatEvent::BrokenCall(_) => self.finish_call("incomplete", out),
                _ => {}
            }
        }
        if let Some(end) = &delta.end {
            self.end(end, out);
        }
    }

    fn fail(&mut self, error: &Error, out: &mut Events) {
        self.finish_open("incomplete", out);
        // A call that is open stays so, since a client runs any that is done.
        let code = match error.status.is_client_error() {
            _ if error.is_overflow() => "context_length_exceeded",
            true => "invalid_prompt",
            false => "server_error",
        };
        self.response["status"] = "failed".into();
        self.response["error"] = json!({"code": code, "message": error.message});
        self.send_response("failed", out);
    }
}
