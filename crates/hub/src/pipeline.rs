//! The files with which sentence-transformers describes a model that embeds or reranks.

use std::path::Path;

use serde::Deserialize;

use crate::files::{CONFIG, Names, read_json};

/// It lists the pipeline's steps, most of which have a folder of their own.
pub(crate) const MODULES: &str = "modules.json";
pub(crate) const SETTINGS: [&str; 4] = [
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_xlm-roberta_config.json",
];
const WEIGHTS: &str = "model.safetensors";

#[derive(Deserialize)]
struct Step {
    #[serde(default)]
    path: String,
    r#type: String,
}

/// The files that the steps in this `modules.json` can't do without. There are none if it can't be read.
pub(crate) fn step_files(modules: &Path, with_weights: bool) -> Names {
    let mut names = Names::new();
    for Step { path, r#type } in read_json::<Vec<Step>>(modules).unwrap_or_default() {
        let files: &[_] = match r#type.rsplit('.').next() {
            Some("Dense" | "LayerNorm") if with_weights => &[CONFIG, WEIGHTS],
            Some("Dense" | "LayerNorm" | "LogitScore" | "Pooling") => &[CONFIG],
            _ => &[],
        };
        names.extend(files.iter().map(|file| format!("{path}/{file}")));
    }
    names
}
