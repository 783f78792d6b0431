//! `/embedding`.

use celer::TextResults;
use serde::Serialize;
use serde_json::json;

use crate::api::embed;
use crate::ask::Ask;
use crate::error::Result;
use crate::pooling::PoolingJob;
use crate::service::Service;

/// The values of `embd_normalize` that scale to length one, and that leave a vector as it is.
const EUCLIDEAN: i128 = 2;
const UNSCALED: i128 = -1;

#[derive(Serialize)]
struct Item {
    index: usize,
    /// llama-server has a row for each token of a text that it does not pool.
    embedding: [Vec<f32>; 1],
}

pub(crate) fn embedding(Ask { body, .. }: &Ask, service: &Service) -> Result<PoolingJob> {
    let mut options = embed::options(body, service)?;
    let norm = body.get("embd_normalize");
    norm.unsupported(&[json!(EUCLIDEAN), json!(UNSCALED)], "give 2 for length one, or -1 for no scaling")?;
    options.normalize = norm.optional()?.map(|norm: i128| norm == EUCLIDEAN).or(options.normalize);
    let texts = embed::prepare(&body.any(&["content", "input"]), &options, service)?;
    let write = |results: TextResults| {
        let item = |(index, vector)| Item { index, embedding: [vector] };
        serde_json::to_string(&Vec::from_iter(results.vectors.into_iter().enumerate().map(item)))
    };
    Ok(PoolingJob { texts, echoed_bytes: 0, write: Box::new(write) })
}
