//! Checks a finished reply against all of a strict schema, including what a grammar can't enforce.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jsonschema::{Draft, Validator};
use serde_json::{Map, Value};

use super::{Format, on_deep_stack};
use crate::regex::portable;
use crate::tool::{Tool, ToolCall};

/// What a reply must be, to be given as a success. Checking can be slow, as a schema's author decides.
#[derive(Clone, Debug, Default)]
pub struct ReplyCheck {
    pub(super) tools: Arc<[Tool]>,
    pub(super) forces_call: bool,
    pub(super) format: Option<Arc<Format>>,
    /// The start of the answer, which the prompt already holds.
    pub(super) answer_start: String,
}

impl ReplyCheck {
    /// Fails if a schema is malformed.
    pub(super) fn compile(&self) -> Result<()> {
        let strict = self.tools.iter().filter(|tool| tool.strict).map(|tool| tool.schema.clone());
        strict.chain(self.answer_schema()).try_for_each(|schema| validator(schema).map(drop))
    }

    /// Whether anything can fail but the lack of a forced call.
    pub fn is_strict(&self) -> bool {
        self.format.is_some() || self.tools.iter().any(|tool| tool.strict)
    }

    fn answer_schema(&self) -> Option<Value> {
        match self.format.as_deref()? {
            Format::Json { schema, strict } => strict.then(|| schema.clone()),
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

fn validate(schema: Value, value: &Value) -> Result<()> {
    on_deep_stack(|| match validator(schema)?.validate(value) {
        Ok(()) => Ok(()),
        // The value is left out, as it can be long.
        Err(error) => bail!("at \"{}\", {}", error.instance_path(), error.masked()),
    })
}

fn validator(mut schema: Value) -> Result<Validator> {
    modernize(&mut schema);
    let options =
        jsonschema::options().offline().with_draft(Draft::Draft202012).should_validate_formats(true);
    options.build(&schema).map_err(|error| anyhow!("at \"{}\", {error}", error.instance_path()))
}

/// Schemas seldom say which draft they follow, and often mix them, so older spellings are brought to the latest.
/// A property that has a keyword's name is told apart by its value, which is a schema.
fn modernize(schema: &mut Value) {
    /// These constrain nothing, so one of the wrong type is no reason to refuse.
    const ANNOTATIONS: [&str; 5] = ["$schema", "$comment", "title", "description", "examples"];
    /// These hold data, and not schemas.
    const DATA: [&str; 3] = ["const", "enum", "dependentRequired"];
    let part = match schema {
        Value::Array(items) => return items.iter_mut().for_each(modernize),
        Value::Object(part) => part,
        _ => return,
    };
    part.retain(|key, value| !ANNOTATIONS.contains(&key.as_str()) || value.is_object() || value.is_boolean());
    if let Some(Value::String(pattern)) = part.get_mut("pattern") {
        *pattern = portable(pattern);
    }
    if part.get("items").is_some_and(Value::is_array) {
        rename(part, "items", "prefixItems");
        rename(part, "additionalItems", "items");
    }
    for (bound, exclusive) in [("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")] {
        if part.get(exclusive).is_some_and(Value::is_boolean)
            && part.shift_remove(exclusive) == Some(true.into())
        {
            rename(part, bound, exclusive);
        }
    }
    part.iter_mut().filter(|(key, _)| !DATA.contains(&key.as_str())).for_each(|(_, value)| modernize(value));
}

fn rename(part: &mut Map<String, Value>, old: &str, new: &str) {
    if let Some(value) = part.shift_remove(old) {
        part.insert(new.into(), value);
    }
}
