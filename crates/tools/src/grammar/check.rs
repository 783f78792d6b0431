//! Checks a finished reply against all of a strict schema, including what a grammar can't enforce.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Format;
use super::validator::{check_schema, validate};
use crate::tool::{Tool, ToolCall};

/// What a reply must be, to be given as a success. Checking can take a second.
#[derive(Clone, Debug, Default)]
pub struct ReplyCheck {
    pub(super) tools: Arc<[Tool]>,
    pub(super) forces_call: bool,
    pub(super) format: Option<Arc<Format>>,
    /// The start of the answer, which the prompt already holds.
    pub(super) answer_start: String,
}

impl ReplyCheck {
    /// Fails if a schema is malformed, or too costly to check.
    pub(super) fn compile(&self) -> Result<()> {
        let strict = self.tools.iter().filter(|tool| tool.strict).map(|tool| tool.schema.clone());
        strict.chain(self.answer_schema()).try_for_each(check_schema)
    }

    /// Whether anything can fail but the lack of a forced call.
    pub fn is_strict(&self) -> bool {
        self.format.is_some() || self.tools.iter().any(|tool| tool.strict)
    }

    fn answer_schema(&self) -> Option<Value> {
        match self.format.as_deref()? {
            Format::Json { schema, strict: true } => Some(schema.clone()),
            Format::Json { strict: false, .. } => None,
            other => other.text_schema(),
        }
    }

    /// Checks a call as soon as it is whole.
    pub fn call(&self, call: &ToolCall) -> Result<()> {
        let Some(tool) = self.tools.iter().find(|tool| tool.name == call.name && tool.strict) else {
            return Ok(());
        };
        let arguments = serde_json::from_str(&call.arguments).map_err(anyhow::Error::from);
        arguments
            .and_then(|arguments| validate(tool.schema.clone(), &arguments))
            .with_context(|| format!("the model's call to {} does not fit the tool's schema", call.name))
    }

    /// Checks a reply that has ended by itself with no call.
    pub fn answer(&self, content: &str) -> Result<()> {
        ensure!(!self.forces_call, "the model's reply ended before it had made the call that it must");
        let Some(schema) = self.answer_schema() else { return Ok(()) };
        let text = [&self.answer_start, content].concat();
        let answer = match self.format.as_deref() {
            Some(Format::Json { .. }) => {
                serde_json::from_str(&text).context("the model's answer is not whole JSON")?
            }
            _ => Value::String(text),
        };
        validate(schema, &answer).context("the model's answer does not fit the schema")
    }
}
