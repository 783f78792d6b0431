//! A request's tools, and a model's calls to them.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

/// A call that the model made.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    pub name: String,
    /// A JSON object, written compactly; or the model's own text, if that could not be read as one.
    pub arguments: String,
}

impl ToolCall {
    pub(crate) fn new(name: &str, arguments: &Value) -> Self {
        let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), str::to_owned);
        Self { name: name.trim().to_owned(), arguments }
    }
}

/// What parsers and grammars need of a tool's definition.
#[derive(Clone, Debug)]
pub(crate) struct Tool {
    pub(crate) name: String,
    /// A JSON schema of type `object`.
    pub(crate) parameters: Value,
    /// Its arguments must fit the schema even when the model is free not to call it.
    pub(crate) strict: bool,
}

impl Tool {
    /// Reads a definition in OpenAI's nested form or in the flat one, and rewrites it as the nested form
    /// with the optional fields that templates take for granted.
    pub(crate) fn complete(definition: &mut Value) -> Result<Self> {
        if definition.get("function").is_none() {
            definition.as_object_mut().map(|fields| fields.shift_remove("type"));
            *definition = json!({"type": "function", "function": definition.take()});
        }
        let function = definition["function"].as_object_mut().context("its function must be an object")?;
        function.retain(|_, value| !value.is_null());
        let name = function.get("name").and_then(Value::as_str).unwrap_or_default().to_owned();
        ensure!(is_name(&name), "it needs a name of 1 to 256 letters, digits and any of _ - . : /");
        let strict = function.get("strict").is_some_and(|strict| strict == true);
        function.entry("description").or_insert_with(|| "".into());
        let parameters = function.entry("parameters").or_insert_with(|| json!({}));
        let schema = parameters.as_object_mut().context("its parameters must be a JSON schema")?;
        if schema.is_empty() {
            schema.extend([("type".to_owned(), "object".into()), ("properties".to_owned(), json!({}))]);
        }
        let mut parameters = parameters.clone();
        parameters["type"] = "object".into();
        Ok(Self { name, parameters, strict })
    }
}

pub(crate) fn is_name(text: &str) -> bool {
    (1..=256).contains(&text.len()) && text.chars().all(|c| c.is_alphanumeric() || "_-.:/".contains(c))
}

/// The JSON types that a schema allows; none if it does not say. `root` holds what it may refer to.
pub(crate) fn types<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a str> {
    /// A schema can refer to itself, so only this many of its parts are read, and of the items in each list.
    const MOST_PARTS: usize = 64;
    let (mut found, mut pending) = (Vec::new(), vec![schema]);
    for _ in 0..MOST_PARTS {
        let Some(part) = pending.pop() else { break };
        let list = |key: &str| part[key].as_array().into_iter().flatten().take(MOST_PARTS);
        found.extend(list("type").chain([&part["type"]]).filter_map(Value::as_str));
        found.extend(list("enum").chain(part.get("const")).map(|value| type_of(value) as &str));
        pending.extend(list("anyOf").chain(list("oneOf")).chain(list("allOf")));
        pending.extend(part["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)));
    }
    found
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// A call from a dialect that writes each argument as bare text. The tool's schema says which are not
/// strings; one that cannot be converted stays a string.
pub(crate) fn typed_call(name: &str, texts: &[(&str, &str)], tools: &[Tool]) -> ToolCall {
    let root = tools.iter().find(|tool| tool.name == name).map_or(&Value::Null, |tool| &tool.parameters);
    let convert = |&(key, text): &(&str, &str)| {
        let types = types(&root["properties"][key], root);
        let allows = |kind| types.contains(&kind) || (kind == "number" && types.contains(&"integer"));
        let fits = |value: &Value| !value.is_string() && (allows(type_of(value)) || !allows("string"));
        (key.to_owned(), crate::loose_json::parse(text).filter(fits).unwrap_or_else(|| text.into()))
    };
    ToolCall::new(name, &texts.iter().map(convert).collect::<Map<_, _>>().into())
}
