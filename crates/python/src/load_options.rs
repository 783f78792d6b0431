//! The options of `load`, which have the names of the command's flags because the library's errors speak of those.

use std::collections::BTreeMap;
use std::path::PathBuf;

use celer::{KvCache, LoadOptions, Precision, Quantization, QuantizationMode, Speculation, Task};
use pyo3::prelude::*;

use crate::arguments::{Keywords, extract, invalid};

/// As many replies run at once as in `celer serve`.
const PARALLEL: usize = 64;

const TASKS: [(&str, Task); 3] =
    [("generate", Task::Generate), ("embed", Task::Embed), ("rerank", Task::Rerank)];
const PRECISIONS: [(&str, Precision); 2] = [("fast", Precision::Fast), ("f32", Precision::F32)];
const KV_CACHES: [(&str, KvCache); 2] = [("auto", KvCache::Auto), ("int8", KvCache::Int8)];

pub(crate) fn read(mut given: Keywords) -> PyResult<LoadOptions> {
    let mut options = LoadOptions::default();
    options.task = given.choice("task", &TASKS)?;
    options.backend = given.take::<String>("backend")?.filter(|name| name != "auto");
    options.threads = given.count("threads", 1)?;
    options.precision = given.choice("precision", &PRECISIONS)?.unwrap_or(options.precision);
    options.context = given.count("ctx_size", 1)?;
    options.kv_memory = given.take("kv_memory")?;
    options.kv_cache = given.choice("kv_cache", &KV_CACHES)?.unwrap_or(options.kv_cache);
    options.sequences = given.count("parallel", 1)?.unwrap_or(PARALLEL);
    options.quantize = given.take("quantize")?.map(quantization).transpose()?;
    options.adapter = given.take("adapter")?;
    options.adapters = Vec::from_iter(given.take::<BTreeMap<_, _>>("adapters")?.unwrap_or_default());
    options.chat_template = given.take("chat_template")?;
    options.projector = given.take("mmproj")?;
    options.image_tokens = given.count("image_tokens", 0)?;
    options.speculation = speculation(&mut given)?;
    given.set("deterministic", &mut options.deterministic)?;
    given.set("synthetic", &mut options.synthetic)?;
    given.finish()?;
    Ok(options)
}

fn quantization(given: Bound<PyAny>) -> PyResult<Quantization> {
    let quantization = match given.extract::<&str>() {
        Ok("fp8") => Quantization::new(QuantizationMode::Fp8, None, None),
        Ok(_) => return Err(invalid("quantize", "give a number of bits, such as 4, or \"fp8\"")),
        Err(_) => Quantization::affine(extract("quantize", &given)?),
    };
    quantization.map_err(|error| invalid("quantize", error))
}

fn speculation(given: &mut Keywords) -> PyResult<Option<Speculation>> {
    let draft_model: Option<PathBuf> = given.take("draft_model")?;
    let prompt_lookup = given.take("prompt_lookup")?.unwrap_or(false);
    let no_draft = given.take("no_draft")?.unwrap_or(false);
    Ok(match (draft_model, prompt_lookup, no_draft) {
        (None, false, false) => Some(Speculation::Auto),
        (Some(model), false, false) if model.as_os_str() == "mtp" => Some(Speculation::OwnHead),
        (Some(model), false, false) => Some(Speculation::DraftModel { model, quantize: None }),
        (None, true, false) => Some(Speculation::PromptLookup),
        (None, false, true) => None,
        _ => return Err(invalid("the call", "give only one of draft_model, prompt_lookup and no_draft")),
    })
}
