//! The one request that every API is translated to.

use celer::{ChatRequest, SamplingOptions};
use celer_allowance::JsonSize;
use celer_chat::{ReplyRules, ToolChoice};
use celer_tools::Format;
use serde_json::{Map, Value};

pub(crate) struct Job {
    pub(crate) input: Input,
    /// Replies to each prompt. Those to one prompt are numbered next to each other.
    pub(crate) replies: usize,
    pub(crate) max_tokens: usize,
    pub(crate) min_tokens: usize,
    /// The reasoning is closed after this many of them.
    pub(crate) reasoning_budget: Option<usize>,
    pub(crate) sampling: SamplingOptions,
    pub(crate) stop: Vec<String>,
    pub(crate) stop_tokens: Vec<u32>,
    /// The stop string that ends a reply is part of its text.
    pub(crate) keeps_stop: bool,
    /// Special tokens are spelled out in the text.
    pub(crate) keeps_special: bool,
    pub(crate) ignore_eos: bool,
    /// Reports each token's log-probability, and those of this many of the likeliest.
    pub(crate) logprobs: Option<usize>,
    pub(crate) reuse_prefix: bool,
    /// Keeps its prefixes apart from those of the same client's other requests.
    pub(crate) cache_salt: String,
}

pub(crate) enum Input {
    Chat(Conversation),
    /// Prompts to continue as they are, perhaps in a given format.
    Raw {
        prompts: Vec<Vec<u32>>,
        format: Option<Format>,
    },
}

impl Input {
    /// The size of its tools and its format, which are kept to read and check the replies.
    pub(crate) fn rules_bytes(&self) -> usize {
        let (tools, format) = match self {
            Self::Chat(Conversation { request, rules }) => (&request.tools, &rules.format),
            Self::Raw { format, .. } => (&None, format),
        };
        let schema = if let Some(Format::Json { schema, .. }) = format { Some(schema) } else { None };
        JsonSize::of(&(tools, schema)).copied()
    }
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

    /// Says both whether and how hard to reason, since a template asks one or the other.
    pub(crate) fn suggest_reasoning(&mut self, effort: &str) {
        self.suggest("enable_thinking", effort != "none");
        self.suggest_effort(effort);
    }

    pub(crate) fn suggest_effort(&mut self, effort: &str) {
        // Templates that take an effort know three.
        let known = match effort {
            "none" | "minimal" => "low",
            "xhigh" | "max" => "high",
            other => other,
        };
        self.suggest("reasoning_effort", known);
    }

    /// The text that every template shows, which leaves out the reasoning of earlier turns.
    pub(crate) fn texts(&self) -> Vec<&str> {
        let ChatRequest { messages, tools, .. } = &self.request;
        let shown = messages.iter().filter_map(|message| match message.role() {
            "assistant" => message.text().rsplit("</think>").next(),
            _ => Some(message.text()),
        });
        let tools = tools.iter().flatten().filter(|_| self.rules.tool_choice != ToolChoice::None);
        let calls = messages.iter().filter_map(|message| message.0.get("tool_calls"));
        let (mut texts, mut pending) = (Vec::from_iter(shown), Vec::from_iter(tools.chain(calls)));
        while let Some(value) = pending.pop() {
            texts.extend(value.as_str());
            pending.extend(value.as_array().into_iter().flatten());
            pending.extend(value.as_object().into_iter().flat_map(Map::values));
        }
        texts
    }
}
