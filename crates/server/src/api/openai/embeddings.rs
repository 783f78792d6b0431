//! `/v1/embeddings`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use celer::TextResults;
use serde::Serialize;
use serde_json::{Value, json};

use crate::api::embed;
use crate::ask::Ask;
use crate::error::Result;
use crate::pooling::PoolingJob;
use crate::service::Service;

#[derive(Serialize)]
struct List {
    object: &'static str,
    data: Vec<Item>,
    model: String,
    usage: Value,
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Embedding,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Embedding {
    Floats(Vec<f32>),
    /// Of the floats' bytes, in little-endian order.
    Base64(String),
}

impl Embedding {
    fn in_base64(vector: Vec<f32>) -> Self {
        Self::Base64(BASE64_STANDARD.encode(Vec::from_iter(vector.into_iter().flat_map(f32::to_le_bytes))))
    }
}

pub(crate) fn embeddings(Ask { body, .. }: &Ask, service: &Service) -> Result<PoolingJob> {
    let format = body.get("encoding_format");
    let is_base64 = format.is_set() && format.one_of(&["float", "base64"])? == "base64";
    let encode = if is_base64 { Embedding::in_base64 } else { Embedding::Floats };
    let texts = embed::prepare(&body.get("input"), &embed::options(body, service)?, service)?;

    let model = service.name().to_owned();
    let write = move |results: TextResults| {
        let tokens: usize = results.lengths.iter().sum();
        let item = |(index, vector)| Item { object: "embedding", index, embedding: encode(vector) };
        let data = results.vectors.into_iter().enumerate().map(item).collect();
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        serde_json::to_string(&List { object: "list", data, model, usage })
    };
    Ok(PoolingJob { texts, echoed_bytes: 0, write: Box::new(write) })
}
