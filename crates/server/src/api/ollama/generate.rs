//! `/api/generate`.

use celer::{Infill, Message};
use serde_json::{Value, json};

use super::options;
use super::replies::{Form, Replies};
use crate::api::conversation::{self, Rules};
use crate::api::{infill, prompt};
use crate::ask::Ask;
use crate::budget::Footprint;
use crate::delta::Delta;
use crate::error::Result;
use crate::field::Field;
use crate::job::{Input, Job};
use crate::respond::Writer;
use crate::service::Service;

/// A token of `context`: as a number, as a JSON value and as text.
const CONTEXT_TOKEN_BYTES: usize = size_of::<u32>() + size_of::<Value>() + "123456,".len();
/// About the most that a template adds to one question.
const TEMPLATE_TOKENS: usize = 512;

pub(super) fn generate(Ask { body, bytes, .. }: &Ask, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    body.get("template").unsupported(&[json!("")], "send the whole prompt with `raw`")?;
    let (suffix, is_raw) = (body.get("suffix"), body.get("raw").or(false)?);
    let has_pictures = body.get("images").items()?.next().is_some();
    let plain_job = |ids| {
        body.get("images").unsupported(&[json!([])], "pictures need the chat template")?;
        options::job(body, service, Input::Raw { prompts: vec![ids], format: options::format(body)? })
    };
    let fills = !suffix.or("")?.is_empty();
    let mut job = if fills {
        let gap =
            infill::prompt(&Infill::new(body.get("prompt").or("")?, suffix.required()?), &suffix, service)?;
        let mut job = plain_job(gap.ids)?;
        job.options.stop_tokens.extend(gap.stop_tokens);
        job
    } else if is_raw || service.model.prompter().template.is_none() {
        body.get("system").unsupported(&[json!("")], "a system prompt needs the chat template")?;
        body.get("prompt").required::<&str>()?;
        plain_job(prompt::ids(&body.get("prompt"), service)?)?
    } else {
        options::job(body, service, question(body)?)?
    };
    if body.get("context").is_set() {
        job.earlier = prompt::token_ids(&body.get("context"), service)?;
    }
    // A picture's tokens would mean nothing in a later request.
    let gives_context = !(is_raw || fills || has_pictures);
    let most_tokens = service.model.context().min(bytes.len() + TEMPLATE_TOKENS);
    let writer =
        Replies::writer(Generate { context: gives_context.then(Vec::new), most_tokens }, &job, service);
    Ok((job, writer))
}

pub(super) fn nothing() -> Value {
    json!({"response": ""})
}

fn question(body: &Field) -> Result<Input> {
    let system = body.get("system").optional::<&str>()?.filter(|text| !text.is_empty());
    let user = options::content(&body.get("images"), &body.get("prompt"))?.into_message("user");
    let messages = system.map(|text| Message::new("system", text)).into_iter().chain([user]).collect();
    let rules = Rules { format: options::format(body)?, ..Rules::default() };
    let mut conversation = conversation::new(body, messages, Vec::new(), rules)?;
    options::think(body, &mut conversation)?;
    Ok(Input::Chat(conversation))
}

struct Generate {
    /// The prompt and the reply so far, with which a later request can go on.
    context: Option<Vec<u32>>,
    /// What the prompt is expected to have at most.
    most_tokens: usize,
}

impl Form for Generate {
    fn note_prompt(&mut self, prompt: &[u32]) {
        if let Some(context) = &mut self.context {
            context.extend(prompt);
        }
    }

    fn footprint(&self, mut usual: Footprint) -> Footprint {
        usual.per_token += CONTEXT_TOKEN_BYTES;
        usual.plus(self.most_tokens * CONTEXT_TOKEN_BYTES)
    }

    fn fields(&mut self, delta: &Delta) -> Value {
        let mut fields = json!({"response": delta.content()});
        let thinking = delta.reasoning();
        if !thinking.is_empty() {
            fields["thinking"] = thinking.into();
        }
        if let Some(context) = &mut self.context {
            context.extend(delta.tokens.iter().map(|token| token.id));
            if delta.end.is_some() {
                fields["context"] = std::mem::take(context).into();
            }
        }
        fields
    }
}
