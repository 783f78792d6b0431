//! `/v1/completions`.

use celer::{Detokenizer, Logprobs};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::choices::{Choices, Form};
use super::rules;
use crate::api::logprobs::Scores;
use crate::api::{format, prompt, sampling};
use crate::ask::Ask;
use crate::delta::Delta;
use crate::error::Result;
use crate::job::{Input, Job};
use crate::limits;
use crate::respond::Writer;
use crate::service::Service;

/// OpenAI's default on this route alone.
const MAX_TOKENS: usize = 16;

pub(crate) fn completions(Ask { body, .. }: &Ask, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    let replies = sampling::replies(&body.get("n"))?;
    let echoes = body.get("echo").or(false)?;
    let logprobs = body.get("logprobs").within(0..=limits::TOP_LOGPROBS)?;
    body.get("suffix").unsupported(&[json!("")], "write the model's fill-in tokens in the prompt")?;
    body.get("best_of").unsupported(&[json!(1), json!(replies)], "ask for `n` replies and choose one")?;
    if echoes && logprobs.is_some() {
        return Err(body.get("echo").error("can't go with `logprobs`; `celer logit-trace` scores a prompt"));
    }

    let (mut prompts, mut texts) = (Vec::new(), Vec::new());
    for field in prompt::split(&body.get("prompt"))? {
        let ids = prompt::ids(&field, service)?;
        let text = field.value.as_str().map_or_else(|| service.tokenizer().decode(&ids), str::to_owned);
        let reader = Detokenizer::new(service.tokenizer()).continuing();
        let state =
            Text { offset: text.chars().count(), echo: if echoes { text } else { String::new() }, reader };
        celer_allowance::spend(state.echo.len() * replies)?;
        texts.extend(std::iter::repeat_n(state, replies.min(limits::CHOICES + 1 - texts.len())));
        prompts.push(ids);
    }
    let format = format::read(body, rules::format(&body.get("response_format"))?)?;
    let mut job = sampling::job(body, service, Input::Raw { prompts, format })?;
    job.replies = replies;
    job.options.logprobs = logprobs;
    let limit = body.any(&["max_tokens", "max_completion_tokens", "n_predict"]);
    job.options.max_tokens = sampling::token_limit(&limit, MAX_TOKENS)?;
    let form = Completion { scores: logprobs.map(|_| Scores::of_text(service)), texts };
    Ok((job, Choices::writer(form, body, service, replies)?))
}

struct Completion {
    scores: Option<Scores>,
    /// One for each reply.
    texts: Vec<Text>,
}

#[derive(Clone)]
struct Text {
    /// The prompt, if it is still to be sent back.
    echo: String,
    /// Characters so far, from the start of the prompt.
    offset: usize,
    reader: Detokenizer,
}

impl Text {
    fn logprobs(&mut self, scores: &Scores, delta: &Delta) -> Value {
        let top = |(id, logprobs): (u32, &Logprobs)| -> Map<_, _> {
            let all = logprobs.top.iter().copied().chain([(id, logprobs.chosen)]);
            all.map(|(id, logprob)| (scores.spelling(id).into(), logprob.into())).collect()
        };
        let offset = |(id, _)| {
            let start = self.offset;
            self.offset += self.reader.push(id).chars().count();
            start
        };
        // Not with `json!`, which would copy each list.
        Value::from_iter([
            ("tokens", scores.tokens(delta).map(|(id, _)| scores.spelling(id)).collect::<Value>()),
            ("token_logprobs", scores.tokens(delta).map(|(_, logprobs)| logprobs.chosen).collect()),
            ("top_logprobs", scores.tokens(delta).map(top).collect()),
            ("text_offset", scores.tokens(delta).map(offset).collect()),
        ])
    }
}

impl Form for Completion {
    const ID_PREFIX: &'static str = "cmpl-";
    const WHOLE_OBJECT: &'static str = "text_completion";
    const CHUNK_OBJECT: &'static str = "text_completion";

    fn whole(&mut self, reply: &Delta) -> Value {
        json!({"text": std::mem::take(&mut self.texts[reply.index].echo) + &reply.content()})
    }

    fn logprobs(&mut self, delta: &Delta, _: bool) -> Option<Box<RawValue>> {
        to_raw_value(&self.texts[delta.index].logprobs(self.scores.as_ref()?, delta)).ok()
    }

    fn echoed_bytes(&self) -> usize {
        self.texts.iter().map(|text| text.echo.len()).sum()
    }

    fn opening(&mut self) -> Vec<Value> {
        Vec::new()
    }

    /// Every token gets a chunk, even with no text, since load testers time them.
    fn chunk(&mut self, delta: &Delta) -> Option<Value> {
        Some(self.whole(delta))
    }
}
