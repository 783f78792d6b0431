//! Compares an embedder or a reranker with sentence-transformers' results, from the text onwards.

use std::fs;

use anyhow::{Context, Result, ensure};
use celer::{Device, EmbedOptions, Input, LoadOptions, Loader, Model, RerankOptions};
use serde::Deserialize;

use super::Case;
use super::error::LogitError;

pub(super) const EXPECTED: &str = "expected.json";

#[derive(Deserialize)]
struct Expected {
    /// Only a reranker has one.
    query: Option<String>,
    prompt_name: Option<String>,
    /// Those past the model's limit are cut.
    texts: Vec<String>,
    /// Each text's embedding, or its one logit.
    vectors: Vec<Vec<f32>>,
}

pub(super) fn check(case: &Case, device: &Device, options: LoadOptions) -> Result<LogitError> {
    let path = case.folder.join(EXPECTED);
    let read = || anyhow::Ok(serde_json::from_slice::<Expected>(&fs::read(&path)?)?);
    let expected = read().with_context(|| format!("cannot read {}", path.display()))?;
    let limit = LogitError::limit(options.precision, false);
    let loader = Loader::open_on(device, &case.model, options)?;
    let model = Model::start(loader.prompter()?, loader.engine()?)?;

    let packed = expected.run(&model, &expected.texts)?;
    let alone =
        expected.texts.chunks(1).map(|text| expected.run(&model, text)).collect::<Result<Vec<_>>>()?;
    let mut worst = LogitError::default();
    for (vectors, how) in [(packed, "packed into one step"), (alone.concat(), "a text at a time")] {
        let error = expected.error_of(&vectors)?;
        ensure!(error.is_within(limit), "{how}, the error is {error}");
        worst = worst.worse(error);
    }
    Ok(worst)
}

impl Expected {
    fn run(&self, model: &Model, texts: &[String]) -> Result<Vec<Vec<f32>>> {
        let prepared = if let Some(query) = &self.query {
            let mut options = RerankOptions::default();
            (options.prompt_name, options.truncate) = (self.prompt_name.clone(), true);
            model.prepare_rerank(query, texts, &options)?
        } else {
            let mut options = EmbedOptions::default();
            (options.prompt_name, options.truncate) = (self.prompt_name.clone(), true);
            model.prepare_embed(&Vec::from_iter(texts.iter().map(|text| Input::Text(text))), &options)?
        };
        Ok(model.start_texts(prepared).wait()?.vectors)
    }

    fn error_of(&self, vectors: &[Vec<f32>]) -> Result<LogitError> {
        let widths = |vectors: &[Vec<f32>]| Vec::from_iter(vectors.iter().map(Vec::len));
        let (ours, theirs) = (widths(vectors), widths(&self.vectors));
        ensure!(ours == theirs, "the vectors have {ours:?} values, not {theirs:?}");
        // One logit may be near zero, so a reranker's are judged as one row.
        Ok(match self.query {
            Some(_) => LogitError::between(&[vectors.concat()], &[self.vectors.concat()]),
            None => LogitError::between(vectors, &self.vectors),
        })
    }
}
