//! What a request demands of the reply, and the grammar that enforces it.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::dialect::{Dialect, harmony};
use crate::grammar::{ANY_TEXT, Lark};
use crate::reply::ThinkTags;
use crate::tool::Tool;
use crate::{Grammar, Tokenizer};

/// Whether the model must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// It decides.
    #[default]
    Auto,
    /// It is not shown the tools.
    None,
    /// It calls at least one.
    Required,
    /// It calls this one, once.
    Named(String),
}

/// What a reply must be. The default demands nothing, beyond the schemas of tools marked `strict`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReplyRules {
    pub tool_choice: ToolChoice,
    /// No more than one call in the reply.
    pub single_call: bool,
    /// An answer is compact JSON that fits this schema. `{"type": "object"}` allows any object.
    pub json_schema: Option<Value>,
}

/// Where the reasoning stands when the prompt ends.
pub(super) enum Thinking {
    Never,
    Optional(&'static ThinkTags),
    Open(&'static ThinkTags),
}

impl ReplyRules {
    /// The request's tools that the model may call.
    pub(super) fn callable(&self, mut tools: Vec<Tool>) -> Result<Vec<Tool>> {
        match &self.tool_choice {
            ToolChoice::Auto => {}
            ToolChoice::None => tools.clear(),
            ToolChoice::Required => {
                ensure!(!tools.is_empty(), "tool_choice requires a call, but there are no tools")
            }
            ToolChoice::Named(name) => {
                let tool = tools.into_iter().find(|tool| tool.name == *name);
                tools =
                    vec![tool.with_context(|| {
                        format!("tool_choice names {name:?}, which is not among the tools")
                    })?];
            }
        }
        Ok(tools)
    }

    pub(super) fn several_calls(&self) -> bool {
        !self.single_call && !matches!(self.tool_choice, ToolChoice::Named(_))
    }

    /// `None` if the model may write anything. Reasoning before the answer stays free.
    pub(super) fn grammar(
        &self,
        tokenizer: &Tokenizer,
        dialect: &Dialect,
        thinking: &Thinking,
        tools: &[Tool],
    ) -> Option<Grammar> {
        let forced = matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        let limited = self.single_call && !tools.is_empty() && !dialect.lead.is_empty();
        let strict = tools.iter().any(|tool| tool.strict);
        if !forced && !limited && !strict && self.json_schema.is_none() {
            return None;
        }
        let mut lark = Lark::new(tokenizer);
        let (reasoning, answer) = match thinking {
            _ if dialect.channels => harmony::frame(&mut lark),
            Thinking::Never => Default::default(),
            Thinking::Open(tags) => (format!(r"{} /\n{{1,2}}/?", lark.until(tags.close)), String::new()),
            Thinking::Optional(tags) => (
                format!(r"({} {} /\n{{1,2}}/?)?", lark.text(tags.open), lark.until(tags.close)),
                String::new(),
            ),
        };
        let calls = (!tools.is_empty()).then(|| (dialect.grammar)(&mut lark, tools, self.several_calls()));
        let mut options = Vec::new();
        if forced || self.json_schema.is_some() {
            options.extend(calls.map(|calls| format!("{} {calls}", lark.text(dialect.lead))));
            let schema = self.json_schema.as_ref().filter(|_| !forced);
            options.extend(schema.map(|schema| format!("{answer} {}", lark.json(schema, false))));
        } else if dialect.lead.is_empty() {
            // Such a call is the whole answer, and only its first character tells it from text.
            let text = if dialect.channels { ANY_TEXT } else { r"/\s*[^\s{](?s:.*)/" };
            options.extend(calls.into_iter().chain([format!("{answer} {text}")]));
        } else {
            options.extend(calls.map(|calls| format!("{} {calls}", lark.until(dialect.lead))));
            options.push(ANY_TEXT.to_owned());
        }
        Some(lark.finish(&format!("{reasoning} ({})", options.join(" | "))))
    }
}
