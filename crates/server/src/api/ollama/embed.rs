//! `/api/embed`, and the older `/api/embeddings`.

use celer::TextResults;
use serde::Serialize;
use serde_json::{Value, json};

use super::replies::Stamp;
use crate::api::embed as inputs;
use crate::ask::Ask;
use crate::error::Result;
use crate::pooling::PoolingJob;
use crate::service::Service;

#[derive(Serialize)]
struct Embeddings {
    #[serde(flatten)]
    totals: Value,
    embeddings: Vec<Vec<f32>>,
}

#[derive(Serialize)]
struct Embedding<'a> {
    embedding: &'a [f32],
}

pub(super) fn embed(Ask { body, .. }: &Ask, service: &Service) -> Result<PoolingJob> {
    let mut options = inputs::options(body, service)?;
    // Both are Ollama's defaults.
    options.truncate = body.get("truncate").or(true)?;
    options.normalize = options.normalize.or(Some(true));
    let texts = inputs::prepare(&body.get("input"), &options, service)?;
    let stamp = Stamp::new(service);
    let write = move |results: TextResults| {
        let mut totals = json!({});
        stamp.add_totals(&mut totals, results.lengths.iter().sum());
        serde_json::to_string(&Embeddings { totals, embeddings: results.vectors })
    };
    Ok(PoolingJob { texts, echoed_bytes: 0, write: Box::new(write) })
}

pub(super) fn embeddings(Ask { body, .. }: &Ask, service: &Service) -> Result<PoolingJob> {
    let prompt = body.get("prompt");
    prompt.required::<&str>()?;
    let texts = inputs::prepare(&prompt, &inputs::options(body, service)?, service)?;
    let write = |results: TextResults| serde_json::to_string(&Embedding { embedding: &results.vectors[0] });
    Ok(PoolingJob { texts, echoed_bytes: 0, write: Box::new(write) })
}
