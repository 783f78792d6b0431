//! The options that say how a reply is sampled, and when it stops.

use std::collections::BTreeMap;

use celer::{Model, ReplyOptions};
use pyo3::prelude::*;

use crate::arguments::Keywords;

/// The model's own defaults, with the caller's changes.
pub(crate) fn read(given: &mut Keywords, model: &Model) -> PyResult<ReplyOptions> {
    let mut options = model.reply_options();
    let max_tokens = given.count("max_tokens", 1)?;
    let temperature = given.take("temperature")?;
    options.stop_loops = !model.prompter().names_sampling() && temperature.is_none() && max_tokens.is_none();
    options.max_tokens = max_tokens.unwrap_or(options.max_tokens);
    options.min_tokens = given.count("min_tokens", 0)?.unwrap_or(options.min_tokens);
    options.reasoning_budget = given.count("reasoning_budget", 0)?;
    given.set("stop", &mut options.stop)?;
    given.set("ignore_eos", &mut options.ignore_eos)?;

    let sampling = &mut options.sampling;
    sampling.temperature = temperature.unwrap_or(sampling.temperature);
    given.set("top_k", &mut sampling.top_k)?;
    given.set("top_p", &mut sampling.top_p)?;
    given.set("min_p", &mut sampling.min_p)?;
    given.set("repetition_penalty", &mut sampling.repetition_penalty)?;
    given.set("presence_penalty", &mut sampling.presence_penalty)?;
    given.set("frequency_penalty", &mut sampling.frequency_penalty)?;
    sampling.logit_bias = Vec::from_iter(given.take::<BTreeMap<_, _>>("logit_bias")?.unwrap_or_default());
    sampling.seed = given.take("seed")?;
    Ok(options)
}
