//! The built-in template for Mistral's models that come with a `tekken.json`, and leave their prompts to
//! mistral-common.

use std::path::Path;

use anyhow::Result;
use celer_tokenizer::tekken::Settings;
use serde_json::json;

/// Each version has changed the prompt, so one that is not known gets no template.
const VERSIONS: [u32; 5] = [3, 7, 11, 13, 15];
const THINK_MARKS: [&str; 2] = ["[THINK]", "[/THINK]"];

/// The template's source, if the folder's tokenizer is a `tekken.json` of a known version.
pub(crate) fn source(dir: &Path) -> Result<Option<String>> {
    let known = Settings::load(dir)?.filter(|settings| VERSIONS.contains(&settings.version));
    let Some(Settings { version, special_tokens, reasoning_efforts, .. }) = known else { return Ok(None) };
    // A source that spells these marks is taken to be that of a model that reasons.
    let reasons = THINK_MARKS.iter().all(|mark| special_tokens.iter().any(|token| token == mark));
    let constants = [
        ("version", json!(version)),
        ("think_marks", if reasons { json!(THINK_MARKS) } else { json!([]) }),
        ("efforts", json!(reasoning_efforts.values)),
        ("default_effort", json!(reasoning_efforts.default.unwrap_or_default())),
    ];
    let definitions = constants.map(|(name, value)| format!("{{% set {name} = {value} %}}"));
    Ok(Some(definitions.concat() + include_str!("tekken.jinja")))
}
