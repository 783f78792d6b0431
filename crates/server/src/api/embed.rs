//! The inputs to embed and their options, which OpenAI and llama-server spell alike.

use celer::{EmbedOptions, Input, PreparedTexts};
use serde_json::{Value, json};

use crate::error::Result;
use crate::field::Field;
use crate::service::Service;
use crate::{limits, pooling};

enum Given<'a> {
    Text(&'a str),
    Tokens(Vec<u32>),
}

pub(super) fn options(body: &Field, service: &Service) -> Result<EmbedOptions> {
    refuse_other_cuts(body)?;
    body.get("add_special_tokens").unsupported(&[json!(true)], "send token ids, which get none")?;
    body.get("messages").unsupported(&[], "send text as `input`")?;
    let mut options = EmbedOptions::default();
    options.prompt_name = body.get("prompt_name").optional::<&str>()?.map(str::to_owned);
    options.dimensions = body.get("dimensions").within(1..=service.model.dimensions().unwrap_or(0))?;
    options.normalize = body.get("normalize").optional()?;
    options.truncate = body.get("truncate").or(false)?;
    Ok(options)
}

/// Refuses vLLM's and Text Embeddings Inference's ways to cut a text.
pub(super) fn refuse_other_cuts(body: &Field) -> Result<()> {
    const ADVICE: &str = "`truncate` cuts a text's end at the model's limit";
    body.get("truncate_prompt_tokens").unsupported(&[], ADVICE)?;
    body.any(&["truncation_side", "truncation_direction"])
        .unsupported(&[json!("right"), json!("Right")], ADVICE)
}

/// Tokenizes a text, a list of token ids, or a list of either.
pub(super) fn prepare(field: &Field, options: &EmbedOptions, service: &Service) -> Result<PreparedTexts> {
    let fields = match field.value {
        Value::Array(items) if items.is_empty() => {
            return Err(field.error("is empty; give at least one text"));
        }
        Value::Array(items) if !items[0].is_number() => field.at_most(limits::TEXTS)?.collect(),
        _ => vec![field.clone()],
    };
    let given = fields.iter().map(|field| read(field, service)).collect::<Result<Vec<_>>>()?;
    let inputs = given.iter().map(|given| match given {
        Given::Text(text) => Input::Text(text),
        Given::Tokens(ids) => Input::Tokens(ids),
    });
    let prepared = service.model.prepare_embed(&Vec::from_iter(inputs), options);
    prepared.map_err(|error| pooling::refusal(&error, field, "input"))
}

fn read<'a>(field: &Field<'a>, service: &Service) -> Result<Given<'a>> {
    match field.value {
        Value::String(text) => Ok(Given::Text(text)),
        Value::Array(ids) if !ids.is_empty() => super::prompt::token_ids(field, service).map(Given::Tokens),
        _ => Err(field.expected("a string or a list of token ids")),
    }
}
