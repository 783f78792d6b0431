//! `/v1/completions`.

use celer::{Detokenizer, Infill, Logprobs};
use serde::Serializer;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::choices::{Choices, Form};
use super::rules;
use super::scored::{self, Columns};
use crate::api::logprobs::Scores;
use crate::api::{format, infill, prompt, sampling};
use crate::ask::Ask;
use crate::budget::Footprint;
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
    let prompt_logprobs = body.get("prompt_logprobs").within(0..=limits::TOP_LOGPROBS)?;
    let echoed_logprobs = logprobs.filter(|_| echoes);
    let suffix = body.get("suffix");
    let fills = !suffix.or("")?.is_empty();
    if fills && (echoes || prompt_logprobs.is_some()) {
        return Err(suffix.error("can't go with `echo` or `prompt_logprobs`"));
    }
    body.get("best_of").unsupported(&[json!(1), json!(replies)], "ask for `n` replies and choose one")?;

    let (mut prompts, mut texts, mut stop_tokens) = (Vec::new(), Vec::new(), Vec::new());
    for field in prompt::split(&body.get("prompt"))? {
        let ids = if fills {
            let gap = infill::prompt(&Infill::new(field.required()?, suffix.required()?), &suffix, service)?;
            stop_tokens = gap.stop_tokens;
            gap.ids
        } else {
            prompt::ids(&field, service)?
        };
        let text = field.value.as_str().map_or_else(|| service.tokenizer().decode(&ids), str::to_owned);
        let state = Text {
            offset: text.chars().count(),
            reader: Detokenizer::new(service.tokenizer()).continuing(),
            echoed_tokens: echoed_logprobs
                .map(|_| ids.iter().copied().zip(scored::offsets(service.tokenizer(), &ids, &text)).collect())
                .unwrap_or_default(),
            scored_ids: prompt_logprobs.map(|_| ids.clone()).unwrap_or_default(),
            echo: if echoes { text } else { String::new() },
        };
        celer_allowance::spend(state.bytes() * replies)?;
        texts.extend(std::iter::repeat_n(state, replies.min(limits::CHOICES + 1 - texts.len())));
        prompts.push(ids);
    }
    let format = format::read(body, rules::format(&body.get("response_format"))?)?;
    let mut job = sampling::job_that_may_score(body, service, Input::Raw { prompts, format })?;
    job.options.stop_tokens.extend(stop_tokens);
    job.replies = replies;
    job.options.logprobs = logprobs;
    job.options.prompt_logprobs = prompt_logprobs.max(echoed_logprobs);
    let limit = body.any(&["max_tokens", "max_completion_tokens", "n_predict"]);
    job.options.max_tokens = sampling::token_limit(&limit, MAX_TOKENS)?;
    let scores = if echoes { Scores::of_echo(service) } else { Scores::of_text(service) };
    let form = Completion { scores, logprobs, prompt_logprobs, texts };
    Ok((job, Choices::writer(form, body, service, replies)?))
}

struct Completion {
    scores: Scores,
    /// How many rivals each token has in the field of this name, if that was asked for.
    logprobs: Option<usize>,
    prompt_logprobs: Option<usize>,
    /// One for each reply.
    texts: Vec<Text>,
}

/// A reply's state. What it repeats of its prompt goes out with its first delta, and is empty from then on.
#[derive(Clone)]
struct Text {
    echo: String,
    /// The prompt's tokens for `logprobs`, each with its first character's offset.
    echoed_tokens: Vec<(u32, usize)>,
    /// The prompt's tokens for `prompt_logprobs`.
    scored_ids: Vec<u32>,
    /// Characters so far, from the start of the prompt.
    offset: usize,
    reader: Detokenizer,
}

impl Text {
    fn bytes(&self) -> usize {
        self.echo.len() + size_of_val(&self.echoed_tokens[..]) + size_of_val(&self.scored_ids[..])
    }
}

/// Those of each token of the prompt. Nothing predicts the first.
fn of_prompt(delta: &Delta) -> impl Iterator<Item = Option<&Logprobs>> {
    [None].into_iter().chain(delta.prompt_logprobs.iter().map(Some))
}

impl Form for Completion {
    const ID_PREFIX: &'static str = "cmpl-";
    const WHOLE_OBJECT: &'static str = "text_completion";
    const CHUNK_OBJECT: &'static str = "text_completion";

    fn whole(&mut self, reply: &Delta) -> Value {
        json!({"text": std::mem::take(&mut self.texts[reply.index].echo) + &reply.content()})
    }

    fn logprobs(&mut self, delta: &Delta, _: bool) -> Option<Box<RawValue>> {
        let (top, text) = (self.logprobs?, &mut self.texts[delta.index]);
        let mut columns = Columns::default();
        for ((id, offset), logprobs) in
            std::mem::take(&mut text.echoed_tokens).into_iter().zip(of_prompt(delta))
        {
            columns.push(&self.scores, id, logprobs, top, offset);
        }
        for (id, logprobs) in self.scores.tokens(delta) {
            columns.push(&self.scores, id, Some(logprobs), top, text.offset);
            text.offset += text.reader.push(id).chars().count();
        }
        to_raw_value(&columns).ok()
    }

    fn prompt_logprobs(&mut self, delta: &Delta) -> Option<Box<RawValue>> {
        let ids = std::mem::take(&mut self.texts[delta.index].scored_ids);
        let top = self.prompt_logprobs.filter(|_| !ids.is_empty())?;
        let entry = |(id, logprobs): (u32, Option<_>)| Some(scored::by_id(&self.scores, id, logprobs?, top));
        // The entries are made as they are written. Together, they would take ten times the memory of their text.
        let mut json = Vec::new();
        serde_json::Serializer::new(&mut json)
            .collect_seq(ids.into_iter().zip(of_prompt(delta)).map(entry))
            .ok()?;
        serde_json::from_slice(&json).ok()
    }

    fn footprint(&self, usual: Footprint) -> Footprint {
        let each = |text: &Text| {
            usual.per_text_byte * text.echo.len()
                + Footprint::of_scored_prompt(text.echoed_tokens.len(), self.logprobs.unwrap_or(0))
                + Footprint::of_scored_prompt(text.scored_ids.len(), self.prompt_logprobs.unwrap_or(0))
        };
        usual.plus(self.texts.iter().map(each).sum())
    }

    fn opening(&mut self) -> Vec<Value> {
        Vec::new()
    }

    /// Every token gets a chunk, even with no text, since load testers time them.
    fn chunk(&mut self, delta: &Delta) -> Option<Value> {
        Some(self.whole(delta))
    }
}
