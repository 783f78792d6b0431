//! Writes a reply of `/v1/responses`: output items, and the numbered events that build them.

use celer::Finish;
use celer_chat::{ReplyEvent, ToolCall};
use serde_json::{Value, json};

use crate::api::logprobs::Scores;
use crate::delta::{Delta, End};
use crate::error::Error;
use crate::id;
use crate::respond::{Events, Writer};

pub(super) struct Items {
    /// The response so far, less its output.
    response: Value,
    output: Vec<Value>,
    open: Option<Open>,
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

    /// The name and fields of an event about its text.
    fn text_event(&self, stage: &str, key: &str, text: &str, logprobs: &[Value]) -> (String, Value) {
        let mut fields = json!({"item_id": self.id, "content_index": 0, key: text});
        if self.kind == Kind::Reasoning {
            return (format!("reasoning_text.{stage}"), fields);
        }
        fields["logprobs"] = logprobs.into();
        (format!("output_text.{stage}"), fields)
    }

    fn part_event(&self) -> Value {
        json!({"item_id": self.id, "content_index": 0, "part": self.part()})
    }
}

impl Items {
    pub(super) fn new(response: Value, scores: Scores) -> Self {
        Self { response, output: Vec::new(), open: None, sequence: 0, scores, pending: Vec::new() }
    }

    fn send(&mut self, name: &str, mut fields: Value, out: &mut Events) {
        fields["type"] = format!("response.{name}").into();
        fields["sequence_number"] = self.sequence.into();
        self.sequence += 1;
        out.typed(&fields);
    }

    /// Sends an event about the item that is being written.
    fn send_item(&mut self, name: &str, mut fields: Value, out: &mut Events) {
        fields["output_index"] = self.output.len().into();
        self.send(name, fields, out);
    }

    fn send_response(&mut self, name: &str, out: &mut Events) {
        self.response["output"] = self.output.clone().into();
        self.send(name, json!({"response": self.response}), out);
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
        let (name, fields) = open.text_event("delta", "delta", text, &logprobs);
        self.send_item(&name, fields, out);
        open.text += text;
        open.logprobs.extend(logprobs);
        self.open = Some(open);
    }

    fn finish_open(&mut self, status: &str, out: &mut Events) {
        let Some(open) = self.open.take() else { return };
        let (name, fields) = open.text_event("done", "text", &open.text, &open.logprobs);
        self.send_item(&name, fields, out);
        self.send_item("content_part.done", open.part_event(), out);
        self.finish_item(open.item(status, &[open.part()]), out);
    }

    fn finish_item(&mut self, item: Value, out: &mut Events) {
        self.send_item("output_item.done", json!({"item": item}), out);
        self.output.push(item);
    }

    fn call(&mut self, ToolCall { name, arguments, .. }: &ToolCall, out: &mut Events) {
        self.finish_open("completed", out);
        self.pending.clear();
        let id = id::fresh("fc_");
        let mut item = json!({
            "id": id,
            "type": "function_call",
            "status": "in_progress",
            "call_id": id::fresh("call_"),
            "name": name,
            "arguments": "",
        });
        if let Some((namespace, name)) = self.split_namespace(name) {
            (item["namespace"], item["name"]) = (namespace.into(), name.into());
        }
        self.send_item("output_item.added", json!({"item": item}), out);
        self.send_item("function_call_arguments.delta", json!({"item_id": id, "delta": arguments}), out);
        let done = json!({"item_id": id, "name": item["name"], "arguments": arguments});
        self.send_item("function_call_arguments.done", done, out);
        (item["status"], item["arguments"]) = ("completed".into(), arguments.as_str().into());
        self.finish_item(item, out);
    }

    fn split_namespace<'a>(&'a self, name: &'a str) -> Option<(&'a str, &'a str)> {
        let tools = self.response["tools"].as_array()?.iter().filter(|tool| tool["type"] == "namespace");
        let mut namespaces = tools.filter_map(|tool| tool["name"].as_str());
        namespaces.find_map(|namespace| Some((namespace, name.strip_prefix(namespace)?.strip_prefix('.')?)))
    }

    fn end(&mut self, End { finish, usage, reasoning_tokens, .. }: &End, out: &mut Events) {
        let status = if *finish == Finish::Length { "incomplete" } else { "completed" };
        if self.output.is_empty() && self.open.is_none() {
            self.open = Some(self.start(Kind::Message, out));
        }
        self.finish_open(status, out);
        self.response["status"] = status.into();
        match finish {
            Finish::Length => self.response["incomplete_details"] = json!({"reason": "max_output_tokens"}),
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
    }
}

impl Writer for Items {
    fn whole(&mut self, replies: Vec<Delta>) -> Value {
        replies.into_iter().for_each(|reply| self.delta(reply, &mut Events::default()));
        self.response.take()
    }

    fn open(&mut self, _: usize, out: &mut Events) {
        self.send_response("created", out);
        self.send_response("in_progress", out);
    }

    fn delta(&mut self, delta: Delta, out: &mut Events) {
        self.pending.extend(self.scores.list(&delta));
        for part in &delta.parts {
            match part {
                ReplyEvent::Reasoning(text) => self.write(Kind::Reasoning, text, out),
                ReplyEvent::Content(text) => self.write(Kind::Message, text, out),
                ReplyEvent::ToolCall(call) => self.call(call, out),
            }
        }
        if let Some(end) = &delta.end {
            self.end(end, out);
        }
    }

    fn fail(&mut self, error: &Error, out: &mut Events) {
        self.finish_open("incomplete", out);
        let code = if error.status.is_client_error() { "invalid_prompt" } else { "server_error" };
        self.response["status"] = "failed".into();
        self.response["error"] = json!({"code": code, "message": error.message});
        self.send_response("failed", out);
    }
}
