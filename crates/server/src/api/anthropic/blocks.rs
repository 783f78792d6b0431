//! Writes a reply of `/v1/messages`: content blocks, and the events that build them.

use celer::{ChatEvent, Finish, ReplyEnd};
use serde_json::{Value, json};

use crate::api::sealed;
use crate::delta::Delta;
use crate::error::{Api, Error};
use crate::id;
use crate::respond::{Events, Writer};
use crate::service::Service;

/// Clients keep only thinking that is signed. Where the thinking is shown, any signature will do.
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
    /// The text of the open block, if that is thinking which only its signature will carry.
    hidden_thinking: String,
}

impl Blocks {
    pub(super) fn new(service: &Service, max_tokens: usize, shows_thinking: bool) -> Self {
        let model = service.name().to_owned();
        let max_tokens = max_tokens.min(service.shared.options.max_tokens);
        Self {
            id: id::fresh("msg_"),
            model,
            max_tokens,
            shows_thinking,
            closed: 0,
            open: None,
            hidden_thinking: String::new(),
        }
    }

    /// All of a message but its content.
    fn message(&self, mut message: Value, usage: Value) -> Value {
        message["id"] = self.id.as_str().into();
        message["model"] = self.model.as_str().into();
        message["type"] = "message".into();
        message["role"] = "assistant".into();
        message["usage"] = usage;
        message
    }

    fn stop(&self, end: &ReplyEnd) -> Value {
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

    fn signature(&self, thinking: &str) -> String {
        if self.shows_thinking { SIGNATURE.into() } else { sealed::seal(thinking) }
    }

    /// Opens a block like `empty`, unless one of its `kind` is open.
    fn open_block(&mut self, kind: &'static str, empty: impl FnOnce() -> Value, out: &mut Events) {
        if self.open != Some(kind) {
            self.close_block(out);
            self.open = Some(kind);
            out.typed(
                &json!({"type": "content_block_start", "index": self.closed, "content_block": empty()}),
            );
        }
    }

    fn send_delta(&self, delta: &Value, out: &mut Events) {
        out.typed(&json!({"type": "content_block_delta", "index": self.closed, "delta": delta}));
    }

    fn close_block(&mut self, out: &mut Events) {
        let Some(kind) = self.open.take() else { return };
        if kind == "thinking" {
            let thinking = std::mem::take(&mut self.hidden_thinking);
            self.send_delta(&json!({"type": "signature_delta", "signature": self.signature(&thinking)}), out);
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

/// All of a call's block but its input.
fn tool_use(name: &str) -> Value {
    json!({"type": "tool_use", "id": id::fresh("toolu_"), "name": name})
}

/// Adds a member that is already JSON. By way of a `Value`, a long number would lose digits.
fn with_member(object: &Value, key: &str, json: &str) -> String {
    let text = object.to_string();
    format!(r#"{},"{key}":{json}}}"#, &text[..text.len() - 1])
}

/// Here, input tokens are those that the cache did not supply.
fn usage(ReplyEnd { usage, .. }: &ReplyEnd) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated_tokens,
    })
}

impl Writer for Blocks {
    fn id(&self) -> Option<&str> {
        Some(&self.id)
    }

    fn whole(&mut self, replies: Vec<Delta>) -> serde_json::Result<String> {
        let [Delta { events, end: Some(end), .. }] = &replies[..] else { return Ok(Value::Null.to_string()) };
        let block = |event: &ChatEvent| match event {
            ChatEvent::Text(content) => Some(text(content).to_string()),
            ChatEvent::Reasoning(reasoning) => {
                Some(thinking(self.shown(reasoning), &self.signature(reasoning)).to_string())
            }
            ChatEvent::ToolCall(call) => Some(with_member(&tool_use(&call.name), "input", &call.arguments)),
            _ => None,
        };
        let blocks: Vec<_> = events.iter().filter_map(block).collect();
        Ok(with_member(
            &self.message(self.stop(end), usage(end)),
            "content",
            &format!("[{}]", blocks.join(",")),
        ))
    }

    fn open(&mut self, prompt_tokens: usize, out: &mut Events) {
        let empty = json!({"content": [], "stop_reason": null, "stop_sequence": null});
        let usage = json!({"input_tokens": prompt_tokens, "output_tokens": 0});
        out.typed(&json!({"type": "message_start", "message": self.message(empty, usage)}));
    }

    fn heartbeat(&mut self, out: &mut Events) {
        out.typed(&json!({"type": "ping"}));
    }

    fn delta(&mut self, delta: Delta, out: &mut Events) {
        for event in &delta.events {
            match event {
                ChatEvent::Text(content) => {
                    self.open_block("text", || text(""), out);
                    self.send_delta(&json!({"type": "text_delta", "text": content}), out);
                }
                ChatEvent::Reasoning(reasoning) => {
                    self.open_block("thinking", || thinking("", ""), out);
                    if self.shows_thinking {
                        self.send_delta(&json!({"type": "thinking_delta", "thinking": reasoning}), out);
                    } else {
                        self.hidden_thinking += reasoning;
                    }
                }
                ChatEvent::CallStarted { name } => {
                    let mut block = tool_use(name);
                    block["input"] = json!({});
                    self.open_block("tool_use", || block, out);
                }
                ChatEvent::CallArguments(more) => {
                    self.send_delta(&json!({"type": "input_json_delta", "partial_json": more}), out);
                }
                ChatEvent::ToolCall(_) | ChatEvent::BrokenCall(_) => self.close_block(out),
                _ => {}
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
