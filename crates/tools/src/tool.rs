//! A request's tools, and a model's calls to them.

use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::schema::{Shape, Types, shapes};

pub(crate) const MAX_NAME_BYTES: usize = 256;

/// A call that the model made.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    pub name: String,
    /// A JSON object, written compactly. Its numbers have every digit that the model wrote.
    pub arguments: String,
}

/// What parsers and grammars need of a tool's definition.
#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// A JSON schema of type `object`.
    pub(crate) schema: Value,
    /// Its arguments must fit the schema even when the model is free not to call it.
    pub(crate) strict: bool,
    /// Worked out when the tool is first called, since most are not.
    signature: OnceLock<Signature>,
}

/// What a schema says of arguments that are written as bare text, which shows no type and has no quotes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Signature {
    /// The longest keys come first.
    pub(crate) parameters: Vec<Parameter>,
    /// No other argument is valid.
    pub(crate) is_closed: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    pub(crate) key: String,
    pub(crate) types: Types,
    pub(crate) is_required: bool,
}

impl Tool {
    /// Reads a definition in OpenAI's nested form or in the flat one, and rewrites it as the nested form
    /// with the optional fields that templates take for granted.
    pub fn complete(definition: &mut Value) -> Result<Self> {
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
        let mut schema = parameters.clone();
        schema["type"] = "object".into();
        Ok(Self { name, schema, strict, signature: OnceLock::new() })
    }

    /// A tool of the same name that takes any arguments.
    pub(crate) fn without_schema(&self) -> Self {
        let schema = json!({"type": "object"});
        Self { name: self.name.clone(), schema, strict: false, signature: OnceLock::new() }
    }

    pub(crate) fn signature(&self) -> &Signature {
        self.signature.get_or_init(|| Signature::of(&self.schema))
    }
}

impl Signature {
    /// Of several alternative schemas, it has what any allows and requires what all do.
    fn of(schema: &Value) -> Self {
        /// With more, the types of the arguments are left to their looks.
        const MAX_ALTERNATIVES: usize = 64;
        let alternatives = shapes(&[schema], schema);
        if alternatives.len() > MAX_ALTERNATIVES {
            return Self::default();
        }
        let mut properties: Vec<_> = alternatives.iter().flat_map(Shape::properties).collect();
        properties.sort_by_key(|property| (std::cmp::Reverse(property.key.len()), property.key));
        let parameters = properties.chunk_by(|a, b| a.key == b.key).map(|uses| {
            let shapes = uses.iter().flat_map(|property| shapes(&property.schemas, schema));
            Parameter {
                key: uses[0].key.to_owned(),
                types: shapes.fold(Types::NONE, |types, shape| types | shape.value_types()),
                is_required: uses.iter().filter(|property| property.is_required).count()
                    == alternatives.len(),
            }
        });
        Self { parameters: parameters.collect(), is_closed: alternatives.iter().all(Shape::is_closed) }
    }

    pub(crate) fn parameter(&self, key: &str) -> Option<&Parameter> {
        self.parameters.iter().find(|parameter| parameter.key == key)
    }
}

pub(crate) fn is_name(text: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len()) && text.chars().all(is_name_char)
}

pub(crate) fn is_name_char(c: char) -> bool {
    c.is_alphanumeric() || "_-.:/".contains(c)
}
