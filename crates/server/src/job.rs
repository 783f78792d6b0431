//! The one request that every API is translated to.

use celer::{ChatRequest, SamplingOptions};
use celer_chat::ReplyRules;
use serde_json::Value;

pub(crate) struct Job {
    pub(crate) input: Input,
    /// Replies to each prompt. Those to one prompt are numbered next to each other.
    pub(crate) replies: usize,
    pub(crate) max_tokens: usize,
    /// The reasoning is closed after this many of them.
    pub(crate) reasoning_budget: Option<usize>,
    pub(crate) sampling: SamplingOptions,
    pub(crate) stop: Vec<String>,
    pub(crate) ignore_eos: bool,
    /// Reports each token's log-probability, and those of this many of the likeliest.
    pub(crate) logprobs: Option<usize>,
    pub(crate) reuse_prefix: bool,
}

pub(crate) enum Input {
    Chat(Conversation),
    /// Prompts to continue as they are, perhaps with JSON that fits a schema.
    Raw {
        prompts: Vec<Vec<u32>>,
        schema: Option<Value>,
    },
}

#[derive(Default)]
pub(crate) struct Conversation {
    pub(crate) request: ChatRequest,
    pub(crate) rules: ReplyRules,
}

impl Conversation {
    /// Sets a template variable, unless the client has set it by name.
    pub(crate) fn suggest(&mut self, name: &str, value: impl Into<Value>) {
        self.request.chat_template_kwargs.entry(name).or_insert(value.into());
    }

    /// Says how hard to reason, in both of the ways that templates ask.
    pub(crate) fn suggest_effort(&mut self, effort: &str) {
        self.suggest("enable_thinking", effort != "none");
        // Templates that take an effort know three.
        let known = match effort {
            "none" | "minimal" => "low",
            "xhigh" | "max" => "high",
            other => other,
        };
        self.suggest("reasoning_effort", known);
    }
}
