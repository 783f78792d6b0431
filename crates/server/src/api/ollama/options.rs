//! The fields that `/api/chat` and `/api/generate` share.

use celer::{Conversation, Format};
use serde_json::{Map, Value, json};

use crate::api::content::Content;
use crate::api::{conversation, format, sampling};
use crate::error::Result;
use crate::field::Field;
use crate::job::{Input, Job};
use crate::limits;
use crate::service::Service;

/// The `options` that are honoured as other routes honour them. The rest tune Ollama's own runner, or name samplers
/// that it no longer has, and its clients send them unasked.
const SAMPLING: [&str; 9] = [
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repeat_penalty",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "stop",
];

pub(super) fn job(body: &Field, service: &Service, input: Input) -> Result<Job> {
    let options = body.get("options");
    options.optional::<&Map<_, _>>()?;
    let honoured = Map::from_iter(SAMPLING.map(|name| (name.to_owned(), options.value[name].clone())));
    let mut job = sampling::job(&Field::root(&json!({"options": honoured})).get("options"), service, input)?;
    if options.get("repeat_last_n").optional::<i128>()? == Some(0) {
        job.options.sampling.repetition_penalty = 1.0;
    }
    let limit = options.get("num_predict").optional::<i128>()?.filter(|&limit| limit > 0);
    job.options.max_tokens = limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
    let top = body.get("top_logprobs").within(0..=limits::TOP_LOGPROBS)?.unwrap_or(0);
    job.options.logprobs = body.get("logprobs").or(false)?.then_some(top);
    Ok(job)
}

/// `"json"`, or a schema.
pub(super) fn format(body: &Field) -> Result<Option<Format>> {
    let field = body.get("format");
    match field.value {
        Value::Null => Ok(None),
        Value::String(word) if word.is_empty() => Ok(None),
        Value::String(word) if word == "json" => Ok(Some(format::any_object())),
        Value::Object(_) => Ok(Some(Format::Json { schema: conversation::schema(&field)?, strict: true })),
        _ => Err(field.expected("\"json\" or a JSON Schema")),
    }
}

/// `think` is a switch, or an effort.
pub(super) fn think(body: &Field, conversation: &mut Conversation) -> Result<()> {
    let field = body.get("think");
    match field.value {
        Value::Null => {}
        &Value::Bool(is_on) => conversation.suggest("enable_thinking", is_on),
        _ => conversation.suggest_reasoning(field.one_of(&conversation::EFFORTS)?),
    }
    Ok(())
}

/// Pictures in base64, and then a text.
pub(super) fn content(images: &Field, text: &Field) -> Result<Content> {
    let mut content = Content::default();
    for image in images.items()? {
        content.add_picture(json!({"type": "image", "base64": image.required::<&str>()?}), &image);
    }
    let text = text.or("")?;
    if !text.is_empty() || content.is_empty() {
        content.add_text(text);
    }
    Ok(content)
}
