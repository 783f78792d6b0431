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
    let mut chosen = standard;
    choose(&mut chosen, &[nested.get("json"), body.get("guided_json"), body.get("json_schema")], schema)?;
    choose(&mut chosen, &[nested.get("choice"), body.get("guided_choice")], choice)?;
    choose(&mut chosen, &[nested.get("regex"), body.get("guided_regex"), body.get("regex")], regex)?;
    let grammars = [nested.get("grammar"), body.get("guided_grammar"), body.get("ebnf"), body.get("grammar")];
    choose(&mut chosen, &grammars, grammar)?;
    let wants_object = nested.get("json_object");
    if *wants_object.value != false {
        choose(&mut chosen, &[wants_object], |field| field.required::<bool>().map(|_| any_object()))?;
    }
    Ok(chosen)
}

/// Reads each of a format's spellings that is set, and refuses one that conflicts with the format chosen so far.
fn choose(chosen: &mut Option<Format>, spellings: &[Field], read: Reader) -> Result<()> {
    for field in spellings.iter().filter(|field| field.is_set() && *field.value != "") {
        let format = read(field)?;
        // A schema says more than a wish for any JSON object, so the two go together.
        let narrows = *chosen == Some(any_object()) && matches!(format, Format::Json { .. });
        if chosen.as_ref().is_some_and(|other| *other != format && !narrows) {
            return Err(field.error("can't go with another format for the answer; give only one"));
        }
        *chosen = Some(format);
    }
    Ok(())
}

pub(super) fn any_object() -> Format {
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

fn regex(field: &Field) -> Result<Format> {
    source(field).map(Format::Regex)
}

fn grammar(field: &Field) -> Result<Format> {
    source(field).map(Format::Grammar)
}

fn source(field: &Field) -> Result<String> {
    match field.required::<&str>()? {
        text if text.len() > limits::SCHEMA_BYTES => {
            Err(field.error(format!("has {} bytes, over the limit of {}", text.len(), limits::SCHEMA_BYTES)))
        }
        text => Ok(text.into()),
    }
}
