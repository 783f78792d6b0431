//! `/v1/rerank` and `/v2/rerank`. One answer has the fields of both Jina and Cohere.

use celer::{Ranked, RerankOptions, TextResults};
use serde_json::{Value, json};

use super::embed;
use crate::ask::Ask;
use crate::error::Result;
use crate::field::Field;
use crate::pooling::{self, PoolingJob};
use crate::service::Service;
use crate::{id, limits};

/// Jina repeats the documents unless it is told not to.
pub(crate) fn with_documents(ask: &Ask, service: &Service) -> Result<PoolingJob> {
    rerank(&ask.body, service, true)
}

/// The second version of Cohere's API does not.
pub(crate) fn without_documents(ask: &Ask, service: &Service) -> Result<PoolingJob> {
    rerank(&ask.body, service, false)
}

fn rerank(body: &Field, service: &Service, returns_documents: bool) -> Result<PoolingJob> {
    let query = text(&body.get("query"))?;
    let list = body.get("documents");
    if list.required::<&Vec<_>>()?.is_empty() {
        return Err(list.error("is empty; give at least one document"));
    }
    let documents = list.at_most(limits::TEXTS)?.map(|field| text(&field)).collect::<Result<Vec<_>>>()?;
    // vLLM's clients ask for all with zero.
    let top_n = body.get("top_n").optional()?.filter(|&count| count > 0).unwrap_or(usize::MAX);
    let returns_documents = body.get("return_documents").or(returns_documents)?;
    let prepared = service.model.prepare_rerank(query, &documents, &options(body)?);
    let texts = prepared.map_err(|error| pooling::refusal(&error, &list, "with the query, document"))?;

    let returned =
        Vec::from_iter(documents.iter().filter(|_| returns_documents).map(|&text| text.to_owned()));
    let echoed_bytes = returned.iter().map(String::len).sum();
    let model = service.name().to_owned();
    let write = move |results| serde_json::to_string(&answer(&results, top_n, returned, &model));
    Ok(PoolingJob { texts, echoed_bytes, write: Box::new(write) })
}

fn options(body: &Field) -> Result<RerankOptions> {
    embed::refuse_other_cuts(body)?;
    body.get("rank_fields").unsupported(&[json!(["text"])], "join the fields into one text")?;
    body.get("max_chunks_per_doc").unsupported(&[json!(1)], "send each chunk as a document")?;
    let mut options = RerankOptions::default();
    options.prompt_name = body.get("prompt_name").optional::<&str>()?.map(str::to_owned);
    options.instruction = body.get("instruction").optional::<&str>()?.map(str::to_owned);
    options.max_document_tokens = body.get("max_tokens_per_doc").within(1..=u32::MAX as usize)?;
    options.truncate = body.get("truncate").or(false)?;
    Ok(options)
}

/// A string, or an object that has one as its `text`.
fn text<'a>(field: &Field<'a>) -> Result<&'a str> {
    if field.value.is_object() { field.get("text").required() } else { field.required() }
}

/// `documents` is empty if they are not to be repeated.
fn answer(results: &TextResults, top_n: usize, mut documents: Vec<String>, model: &str) -> Value {
    let result = |Ranked { index, score, .. }| {
        let mut result = json!({"index": index, "relevance_score": score});
        if let Some(text) = documents.get_mut(index) {
            result["document"]["text"] = std::mem::take(text).into();
        }
        result
    };
    let tokens: usize = results.lengths.iter().sum();
    let mut answer = json!({
        "id": id::fresh("rerank-"),
        "object": "list",
        "model": model,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "meta": {"tokens": {"input_tokens": tokens}},
    });
    answer["results"] = results.ranked().into_iter().take(top_n).map(result).collect();
    answer
}
