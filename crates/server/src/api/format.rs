//! The fields with which the clients of vLLM, SGLang and llama-server say what form an answer must have.

use celer::Format;
use serde_json::{Value, json};

use super::conversation;
use crate::error::Result;
use crate::field::Field;
use crate::limits;

type Reader = fn(&Field) -> Result<Format>;

/// The format that `body` asks for, by these fields or by its API's `standard` one.
pub(super) fn read(body: &Field, standard: Option<Format>) -> Result<Option<Format>> {
    let nested = body.get("structured_outputs");
    nested.get("structural_tag").unsupported(&[], "use `tools` with `strict`")?;
    for field in [nested.get("whitespace_pattern"), body.get("guided_whitespace_pattern")] {
        field.unsupported(&[], "the model chooses its own spacing, within a bound")?;
    }
    for name in ["disable_any_whitespace", "disable_additional_properties"] {
        nested
            .get(name)
            .unsupported(&[json!(false)], "say what is allowed in the schema, or give a grammar")?;
    }
    let object = Some(nested.get("json_object")).filter(|flag| *flag.value != false);
    let fields: [(Vec<Field>, Reader); 5] = [
        (vec![nested.get("json"), body.get("guided_json"), body.get("json_schema")], schema),
        (vec![nested.get("choice"), body.get("guided_choice")], choice),
        (vec![nested.get("regex"), body.get("guided_regex"), body.get("regex")], |field| {
            source(field).map(Format::Regex)
        }),
        (
            vec![nested.get("grammar"), body.get("guided_grammar"), body.get("ebnf"), body.get("grammar")],
            |field| source(field).map(Format::Grammar),
        ),
        (Vec::from_iter(object), |field| field.required::<bool>().map(|_| any_object())),
    ];
    let mut chosen = standard;
    for (spellings, read) in fields {
        for field in spellings.iter().filter(|field| field.is_set() && *field.value != "") {
            // A schema says more than a wish for any JSON object, so the two go together.
            let format = read(field)?;
            let narrows = chosen == Some(any_object()) && matches!(format, Format::Json { .. });
            if chosen.as_ref().is_some_and(|other| *other != format && !narrows) {
                return Err(field.error("can't go with another format for the answer; give only one"));
            }
            chosen = Some(format);
        }
    }
    Ok(chosen)
}

fn any_object() -> Format {
    Format::Json { schema: json!({"type": "object"}), strict: true }
}

/// An object, or its text.
fn schema(field: &Field) -> Result<Format> {
    let schema = match field.value {
        Value::String(_) => serde_json::from_str(&source(field)?)
            .map_err(|error| field.error(format!("is not JSON: {error}")))?,
        _ => conversation::schema(field)?,
    };
    Ok(Format::Json { schema, strict: true })
}

fn choice(field: &Field) -> Result<Format> {
    if field.required::<&Vec<_>>()?.is_empty() {
        return Err(field.error("is empty; give at least one choice"));
    }
    field.items()?.map(|text| source(&text)).collect::<Result<_>>().map(Format::Choice)
}

fn source(field: &Field) -> Result<String> {
    match field.required::<&str>()? {
        text if text.len() > limits::SCHEMA_BYTES => {
            Err(field.error(format!("has {} bytes, over the limit of {}", text.len(), limits::SCHEMA_BYTES)))
        }
        text => Ok(text.into()),
    }
}
