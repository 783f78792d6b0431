//! `/completion`.

use celer::{Detokenizer, Finish, ReplyEnd, SamplingOptions};
use celer_allowance::JsonSize;
use serde::Serialize;
use serde_json::{Value, json};

use super::infill::within_indent;
use crate::api::logprobs::{List, Scores};
use crate::api::{format, prompt, sampling};
use crate::ask::Ask;
use crate::budget::Footprint;
use crate::delta::Delta;
use crate::error::{Api, Error, Result};
use crate::field::Field;
use crate::job::{Input, Job};
use crate::limits;
use crate::respond::{Events, Writer};
use crate::service::Service;

pub(crate) fn completion(Ask { body, .. }: &Ask, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    let prompts = prompt::split(&body.get("prompt"))?;
    let prompts = prompts.iter().map(|field| prompt::ids(field, service)).collect::<Result<Vec<_>>>()?;
    // On `/infill`, where plugins always send them, these are honoured or are only hints.
    for name in ["n_indent", "t_max_predict_ms"] {
        body.get(name).unsupported(&[json!(0), json!(-1)], "use `n_predict` and `stop`")?;
    }
    body.get("samplers").unsupported(&[], "they run in a fixed order")?;
    let (job, results) = of_prompts(body, service, prompts)?;
    Ok((job, Box::new(results)))
}

pub(super) fn of_prompts(body: &Field, service: &Service, prompts: Vec<Vec<u32>>) -> Result<(Job, Results)> {
    let spell = |ids: &Vec<u32>| {
        let mut reader = Detokenizer::new(service.tokenizer()).keep_special();
        let text = ids.iter().map(|&id| reader.push(id)).collect::<String>() + &reader.finish();
        celer_allowance::spend(text.len()).map(|()| text)
    };
    let texts = prompts.iter().map(spell).collect::<Result<_, _>>()?;
    let mut job = sampling::job(body, service, Input::Raw { prompts, format: format::read(body, None)? })?;
    refuse_unsupported(body, &job)?;
    job.replies = sampling::replies(&body.any(&["n_cmpl", "n"]))?;
    job.options.max_tokens = sampling::token_limit(&body.any(&["n_predict", "max_tokens"]), usize::MAX)?;
    job.options.logprobs = body.get("n_probs").within(0..=limits::TOP_LOGPROBS)?.filter(|&count| count > 0);

    let wanted =
        body.get("response_fields").at_most(64)?.map(|name| name.required::<&str>().map(str::to_owned));
    let writer = Results {
        model: service.name().to_owned(),
        context: service.model.context(),
        settings: settings(&job.options.sampling, job.options.max_tokens, &job.options.stop),
        prompts: texts,
        replies: job.replies,
        scores: job.options.logprobs.map(|_| Scores::of_ids(service)),
        returns_tokens: body.get("return_tokens").or(false)?,
        wanted: wanted.collect::<Result<_>>()?,
        least_indent: 0,
    };
    Ok((job, writer))
}

fn refuse_unsupported(body: &Field, job: &Job) -> Result<()> {
    for name in ["post_sampling_probs", "return_progress", "timings_per_token"] {
        body.get(name).unsupported(&[json!(false)], "leave it out")?;
    }
    body.get("min_keep").unsupported(&[json!(0), json!(1)], "one token is always kept")?;
    if job.options.sampling.repetition_penalty != 1.0 {
        body.get("repeat_last_n")
            .unsupported(&[json!(-1)], "the penalty covers the whole context, which is -1")?;
    }
    Ok(())
}

pub(super) fn settings(sampling: &SamplingOptions, max_tokens: usize, stop: &[String]) -> Value {
    json!({
        "n_predict": i64::try_from(max_tokens).unwrap_or(-1),
        "seed": sampling.seed.map_or(json!(-1), Value::from),
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repetition_penalty,
        "repeat_last_n": -1,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "stop": stop,
    })
}

/// The prompt's time runs from queueing to the first token, and the reply's from there to the last.
pub(crate) fn timings(ReplyEnd { usage, speed, .. }: &ReplyEnd) -> Value {
    let milliseconds =
        |tokens: usize, rate: f64| if rate > 0.0 { tokens as f64 * 1000.0 / rate } else { 0.0 };
    let uncached = usage.prompt_tokens - usage.cached_tokens;
    json!({
        "cache_n": usage.cached_tokens,
        "prompt_n": uncached,
        "prompt_ms": milliseconds(uncached, speed.prefill),
        "prompt_per_token_ms": milliseconds(1, speed.prefill),
        "prompt_per_second": speed.prefill,
        "predicted_n": usage.generated_tokens,
        "predicted_ms": milliseconds(usage.generated_tokens.saturating_sub(1), speed.decode),
        "predicted_per_token_ms": milliseconds(1, speed.decode),
        "predicted_per_second": speed.decode,
    })
}

pub(super) struct Results {
    model: String,
    context: usize,
    settings: Value,
    prompts: Vec<String>,
    /// Replies to each prompt.
    replies: usize,
    scores: Option<Scores>,
    returns_tokens: bool,
    /// The fields of a final result to keep, as paths like `timings/prompt_n`. With none, all are kept.
    wanted: Vec<String>,
    /// A whole reply is cut before a line that is indented less than this.
    pub(super) least_indent: usize,
}

const PROBABILITIES: &str = "completion_probabilities";

#[derive(Serialize)]
struct Outcome<'a> {
    #[serde(flatten)]
    fields: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_probabilities: Option<List<'a>>,
}

impl Results {
    fn result<'a>(&'a self, delta: &'a Delta, with_tokens: bool) -> Outcome<'a> {
        let is_wanted = delta.end.is_none()
            || self.wanted.is_empty()
            || self.wanted.iter().any(|path| path == PROBABILITIES);
        let scores = self.scores.as_ref().filter(|_| is_wanted && !delta.tokens.is_empty());
        Outcome {
            fields: self.fields(delta, with_tokens),
            completion_probabilities: scores.map(|scores| scores.list(delta)),
        }
    }

    fn fields(&self, delta: &Delta, with_tokens: bool) -> Value {
        let ids: Vec<_> = delta.tokens.iter().filter(|_| with_tokens).map(|token| token.id).collect();
        let content = delta.content();
        let content = within_indent(&content, self.least_indent);
        let mut result = json!({"index": delta.index, "content": content, "tokens": ids, "stop": false});
        let Some(end @ ReplyEnd { finish, usage, .. }) = &delta.end else { return result };
        let (stop_type, word) = match finish {
            Finish::Length | Finish::Loop => ("limit", ""),
            Finish::StopString(word) => ("word", word.as_str()),
            _ => ("eos", ""),
        };
        let is_full = usage.prompt_tokens + usage.generated_tokens >= self.context;
        let last = [
            ("stop", json!(true)),
            ("stop_type", json!(stop_type)),
            ("stopping_word", json!(word)),
            ("truncated", json!(*finish == Finish::Length && is_full)),
            ("model", json!(self.model)),
            ("prompt", json!(self.prompts[delta.index / self.replies])),
            ("generation_settings", self.settings.clone()),
            ("tokens_predicted", json!(usage.generated_tokens)),
            ("tokens_evaluated", json!(usage.prompt_tokens)),
            ("tokens_cached", json!(usage.cached_tokens)),
            ("timings", timings(end)),
        ];
        for (name, value) in last {
            result[name] = value;
        }
        if self.wanted.is_empty() {
            return result;
        }
        self.wanted
            .iter()
            .filter_map(|path| Some((path, result.pointer(&format!("/{path}"))?.clone())))
            .collect()
    }
}

impl Writer for Results {
    fn whole(&mut self, replies: Vec<Delta>) -> serde_json::Result<String> {
        let results = Vec::from_iter(replies.iter().map(|reply| self.result(reply, self.returns_tokens)));
        match &results[..] {
            [only] => serde_json::to_string(only),
            all => serde_json::to_string(all),
        }
    }

    fn footprint(&self, streams: bool) -> Footprint {
        let mut footprint = Footprint::usual(streams);
        if self.returns_tokens && !streams {
            footprint.per_token += size_of::<Value>();
        }
        let settings = JsonSize::of(&(&self.settings, &self.wanted)).copied();
        let repeated =
            self.prompts.iter().map(|prompt| prompt.len() + settings).sum::<usize>() * self.replies;
        // Once as values, and once as text.
        footprint.plus(2 * repeated)
    }

    fn delta(&mut self, mut delta: Delta, out: &mut Events) {
        // Clients take no text from the last event, so any that was held back goes before it.
        let end = delta.end.take();
        if !delta.tokens.is_empty() || !delta.events.is_empty() {
            out.data(&self.result(&delta, true));
        }
        if end.is_some() {
            out.data(&self.result(&Delta { index: delta.index, end, ..Delta::default() }, true));
        }
    }

    fn fail(&mut self, error: &Error, out: &mut Events) {
        out.data(&error.to_json(Api::Llama));
    }
}
