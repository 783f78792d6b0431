//! Writes a reply of `/v1/messages`: content blocks, and the events that build them.

use celer::Finish;
use celer_chat::{ReplyEvent, ToolCall};
use serde_json::{Value, json};

use crate::delta::{Delta, End};
use crate::error::{Api, Error};
use crate::id;
use crate::respond::{Events, Writer};
use crate::service::Service;

/// Clients keep only thinking that is signed. The server checks no signature, so any will do.
const SIGNATURE: &str = "unsigned";

pub(super) struct Blocks {
    id: String,
    model: String,
    max_tokens: usize,
    shows_thinking: bool,
    /// Blocks that have been closed.
    closed: usize,
    /// The type of the block that is being written.
    open: Option<&'static str>,
}

impl Blocks {
    pub(super) fn new(service: &Service, max_tokens: usize, shows_thinking: bool) -> Self {
        let (model, max_tokens) = (service.options.name.clone(), max_tokens.min(service.options.max_tokens));
        Self { id: id::fresh("msg_"), model, max_tokens, shows_thinking, closed: 0, open: None }
    }

    fn message(&self, content: Vec<Value>, mut message: Value, usage: Value) -> Value {
        (message["id"], message["model"]) = (self.id.as_str().into(), self.model.as_str().into());
        (message["type"], message["role"]) = ("message".into(), "assistant".into());
        (message["content"], message["usage"]) = (content.into(), usage);
        message
    }

    fn stop(&self, end: &End) -> Value {
        let (reason, sequence) = match &end.finish {
            Finish::Length if end.usage.generated_tokens < self.max_tokens => {
                ("model_context_window_exceeded", None)
            }
            Finish::Length => ("max_tokens", None),
            _ if end.called_tools => ("tool_use", None),
            Finish::StopString(text) => ("stop_sequence", Some(text)),
            _ => ("end_turn", None),
        };
        json!({"stop_reason": reason, "stop_sequence": sequence})
    }

    fn shown<'a>(&self, thinking: &'a str) -> &'a str {
        if self.shows_thinking { thinking } else { "" }
    }

    /// Sends `delta`, after opening a block like `empty` unless one of its `kind` is open.
    fn write(&mut self, kind: &'static str, empty: impl FnOnce() -> Value, delta: &Value, out: &mut Events) {
        if self.open != Some(kind) {
            self.close_block(out);
            self.open = Some(kind);
            out.typed(
                &json!({"type": "content_block_start", "index": self.closed, "content_block": empty()}),
            );
        }
        self.send_delta(delta, out);
    }

    fn send_delta(&self, delta: &Value, out: &mut Events) {
        out.typed(&json!({"type": "content_block_delta", "index": self.closed, "delta": delta}));
    }

    fn close_block(&mut self, out: &mut Events) {
        let Some(kind) = self.open.take() else { return };
        if kind == "thinking" {
            self.send_delta(&json!({"type": "signature_delta", "signature": SIGNATURE}), out);
        }
        out.typed(&json!({"type": "content_block_stop", "index": self.closed}));
        self.closed += 1;
    }
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn thinking(text: &str, signature: &str) -> Value {
    json!({"type": "thinking", "thinking": text, "signature": signature})
}

fn tool_use(call: &ToolCall, input: &Value) -> Value {
    json!({"type": "tool_use", "id": id::fresh("toolu_"), "name": call.name, "input": input})
}

/// It must be an object, even if the model wrote something else.
fn input(call: &ToolCall) -> Value {
    let parsed = serde_json::from_str(&call.arguments).ok().filter(Value::is_object);
    parsed.unwrap_or_else(|| json!({"arguments": call.arguments}))
}

/// Here, input tokens are those that the cache did not supply.
fn usage(End { usage, .. }: &End) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated_tokens,
    })
}

impl Writer for Blocks {
    fn whole(&mut self, replies: Vec<Delta>) -> Value {
        let [Delta { parts, end: Some(end), .. }] = &replies[..] else { return Value::Null };
        let block = |part: &ReplyEvent| match part {
            ReplyEvent::Content(content) => text(content),
            ReplyEvent::Reasoning(reasoning) => thinking(self.shown(reasoning), SIGNATURE),
            ReplyEvent::ToolCall(call) => tool_use(call, &input(call)),
        };
        self.message(parts.iter().map(block).collect(), self.stop(end), usage(end))
    }

    fn open(&mut self, prompt_tokens: usize, out: &mut Events) {
        let stop = json!({"stop_reason": null, "stop_sequence": null});
        let usage = json!({"input_tokens": prompt_tokens, "output_tokens": 0});
        out.typed(&json!({"type": "message_start", "message": self.message(Vec::new(), stop, usage)}));
    }

    fn delta(&mut self, delta: Delta, out: &mut Events) {
        for part in &delta.parts {
            match part {
                ReplyEvent::Content(content) => {
                    self.write("text", || text(""), &json!({"type": "text_delta", "text": content}), out);
                }
                ReplyEvent::Reasoning(reasoning) => {
                    let delta = json!({"type": "thinking_delta", "thinking": self.shown(reasoning)});
                    self.write("thinking", || thinking("", ""), &delta, out);
                }
                ReplyEvent::ToolCall(call) => {
                    let delta = json!({"type": "input_json_delta", "partial_json": input(call).to_string()});
                    self.write("tool_use", || tool_use(call, &json!({})), &delta, out);
                    self.close_block(out);
                }
            }
        }
        if let Some(end) = &delta.end {
            self.close_block(out);
            out.typed(&json!({"type": "message_delta", "delta": self.stop(end), "usage": usage(end)}));
            out.typed(&json!({"type": "message_stop"}));
        }
    }

    fn fail(&mut self, error: &Error, out: &mut Events) {
        out.typed(&error.to_json(Api::Anthropic));
    }
}
