//! The fields that say how tokens are sampled and when to stop. Every route takes every API's spelling.

use std::collections::HashSet;

use celer::SamplingOptions;
use serde_json::{Map, Value};

use super::{prompt, unsupported};
use crate::error::{Error, Result};
use crate::field::Field;
use crate::job::{Input, Job};
use crate::limits;
use crate::service::Service;

/// A job of one reply, which may fill the context, with these fields over the model's defaults.
pub(super) fn job(body: &Field, service: &Service, input: Input) -> Result<Job> {
    body.get("prompt_logprobs").unsupported(&[], "/v1/completions scores a prompt")?;
    job_that_may_score(body, service, input)
}

/// The same for a route that reads `prompt_logprobs` itself.
pub(super) fn job_that_may_score(body: &Field, service: &Service, input: Input) -> Result<Job> {
    unsupported::refuse(body, matches!(input, Input::Chat(_)))?;
    let stop_tokens = body.get("stop_token_ids").at_most(limits::STOP_TOKENS)?;
    let mut options = service.model.reply_options();
    options.min_tokens = body.get("min_tokens").or(0)?;
    options.reasoning_budget =
        reasoning_budget(&body.any(&["thinking_token_budget", "thinking_budget_tokens"]))?;
    options.sampling = sampling(body, service)?;
    options.stop = stop_strings(&body.any(&["stop", "stop_sequences"]))?;
    options.stop_tokens = stop_tokens.map(|id| prompt::token_id(&id, service)).collect::<Result<_>>()?;
    options.keeps_stop = body.any(&["include_stop_str_in_output", "no_stop_trim"]).or(false)?;
    options.keeps_special = !body.get("skip_special_tokens").or(true)?;
    options.ignore_eos = body.get("ignore_eos").or(false)?;
    let chose_sampling = body.get("temperature").is_set() || service.model.prompter().names_sampling();
    options.stop_loops = service.shared.options.stop_loops && !chose_sampling && !options.ignore_eos;
    options.reuse_prefix = body.get("cache_prompt").or(true)?;
    let salt = body.get("cache_salt");
    if salt.is_set() {
        short_text(&salt)?;
    }
    Ok(Job { input, earlier: Vec::new(), replies: 1, options })
}

pub(super) fn replies(field: &Field) -> Result<usize> {
    Ok(field.within(1..=limits::CHOICES)?.unwrap_or(1))
}

/// llama-server's clients ask for no limit with -1.
pub(super) fn token_limit(field: &Field, default: usize) -> Result<usize> {
    if *field.value == -1 { Ok(usize::MAX) } else { field.or(default) }
}

fn sampling(body: &Field, service: &Service) -> Result<SamplingOptions> {
    let defaults = &service.model.prompter().sampling;
    // vLLM and llama-server both take -1 for "off" and for "any seed".
    let top_k = body.get("top_k").within(-1..=i128::from(u32::MAX))?;
    let seed = body.get("seed").within(i128::from(i64::MIN)..=i128::from(u64::MAX))?;
    let penalty = |name, default| body.get(name).within(-2.0..=2.0).map(|given| given.unwrap_or(default));
    let mut options = defaults.clone();
    options.temperature = body.get("temperature").or(defaults.temperature)?;
    options.top_k = top_k.map_or(defaults.top_k, |k| k.max(0) as u32);
    options.top_p = body.get("top_p").or(defaults.top_p)?;
    options.min_p = body.get("min_p").or(defaults.min_p)?;
    options.repetition_penalty =
        body.any(&["repetition_penalty", "repeat_penalty"]).or(defaults.repetition_penalty)?;
    options.presence_penalty = penalty("presence_penalty", defaults.presence_penalty)?;
    options.frequency_penalty = penalty("frequency_penalty", defaults.frequency_penalty)?;
    options.logit_bias.extend(logit_bias(&body.get("logit_bias"), service)?);
    options.seed = match seed {
        None => defaults.seed,
        Some(-1) => None,
        Some(seed) => Some(seed as u64),
    };
    options.check().map_err(Error::invalid)?;
    Ok(options)
}

fn reasoning_budget(field: &Field) -> Result<Option<usize>> {
    match token_limit(field, usize::MAX)? {
        usize::MAX => Ok(None),
        tokens => Ok(Some(tokens)),
    }
}

/// `{"15": -2}`, or llama-server's `[[15, -2], ["text", false]]`.
fn logit_bias(field: &Field, service: &Service) -> Result<Vec<(u32, f32)>> {
    let biases = match field.value {
        Value::Object(entries) => biases_by_key(field, entries)?,
        Value::Array(_) => biases_in_pairs(field, service)?,
        Value::Null => Vec::new(),
        _ => return Err(field.expected("an object")),
    };
    if biases.len() > limits::LOGIT_BIASES {
        return Err(field.error(format!("is over the limit of {} tokens", limits::LOGIT_BIASES)));
    }
    let banned = biases.iter().filter(|(_, bias)| bias.is_infinite()).map(|&(id, _)| id);
    if banned.collect::<HashSet<_>>().len() == service.model.vocab() {
        return Err(field.error("bans every token"));
    }
    Ok(biases)
}

/// It stops reading once it is over the limit.
fn biases_by_key(field: &Field, entries: &Map<String, Value>) -> Result<Vec<(u32, f32)>> {
    let mut biases = Vec::new();
    for key in entries.keys().take(limits::LOGIT_BIASES + 1) {
        let id = key.parse().map_err(|_| field.error("must have token ids as its keys"))?;
        biases.push((id, bias_amount(&field.get(key))?));
    }
    Ok(biases)
}

/// A pair may have text in place of an id, which biases each of its tokens. It stops reading once it is over the limit.
fn biases_in_pairs(field: &Field, service: &Service) -> Result<Vec<(u32, f32)>> {
    let mut biases = Vec::new();
    for pair in field.at_most(limits::LOGIT_BIASES)? {
        let items = Vec::from_iter(pair.at_most(2)?);
        let [token, bias] = &items[..] else { return Err(pair.expected("a token and its bias")) };
        let ids = match token.value {
            Value::String(_) => service.tokenizer().encode(short_text(token)?).map_err(Error::invalid)?,
            _ => vec![token.required()?],
        };
        let bias = bias_amount(bias)?;
        biases.extend(ids.into_iter().map(|id| (id, bias)));
        if biases.len() > limits::LOGIT_BIASES {
            break;
        }
    }
    Ok(biases)
}

/// `false` bans the token.
fn bias_amount(field: &Field) -> Result<f32> {
    match field.value {
        Value::Bool(false) => Ok(f32::NEG_INFINITY),
        _ => field.within(-100.0..=100.0)?.ok_or_else(|| field.expected("a number")),
    }
}

fn stop_strings(field: &Field) -> Result<Vec<String>> {
    let one = |field: Field| short_text(&field).map(str::to_owned);
    if field.value.is_string() {
        Ok(vec![one(field.clone())?])
    } else {
        field.at_most(limits::STOP_STRINGS)?.map(one).collect()
    }
}

fn short_text<'a>(field: &Field<'a>) -> Result<&'a str> {
    match field.required::<&str>()? {
        text if text.len() > limits::STOP_BYTES => {
            Err(field.error(format!("has {} bytes, over the limit of {}", text.len(), limits::STOP_BYTES)))
        }
        text => Ok(text),
    }
}
