//! `/v1/models`, which both OpenAI and Anthropic define. One answer has the fields of both.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use celer::{ListedModel, LoadedModel, Task};
use serde_json::{Value, json};

use crate::error::Result;
use crate::respond::Json;
use crate::shared::Shared;

pub(crate) async fn list(State(shared): State<Arc<Shared>>) -> Result<Json> {
    let models = shared.list().await?;
    Ok(Json(json!({
        "object": "list",
        "data": Vec::from_iter(models.iter().map(|model| describe(model, &shared))),
        "has_more": false,
        "first_id": models.first().map(ListedModel::name),
        "last_id": models.last().map(ListedModel::name),
    })))
}

pub(crate) async fn one(
    State(shared): State<Arc<Shared>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json> {
    // A name that is not text is no model's, and neither is this stand-in.
    let name = name.map_or_else(|_| char::REPLACEMENT_CHARACTER.into(), |Path(name)| name);
    Ok(Json(describe(&shared.named(&name).await?, &shared)))
}

/// The model as it is in memory, if it is there.
pub(super) fn loaded(model: &ListedModel, shared: &Shared) -> Option<LoadedModel> {
    shared.catalog.loaded().into_iter().find(|loaded| loaded.listed.name() == model.base_name())
}

/// What a model's config shows that it can do, in Ollama's words. Loading it has the last word on pictures.
pub(super) fn capabilities(model: &ListedModel, loaded: Option<&LoadedModel>) -> Vec<&'static str> {
    let word = |task: &Task| match task {
        Task::Embed => "embedding",
        Task::Rerank => "rerank",
        _ => "completion",
    };
    let sees = loaded.map_or(model.description().sees, |loaded| loaded.sees);
    model.description().tasks.iter().map(word).chain(sees.then_some("vision")).collect()
}

fn describe(model: &ListedModel, shared: &Shared) -> Value {
    let loaded = loaded(model, shared);
    let context = loaded.as_ref().map(|loaded| loaded.context);
    let capabilities = capabilities(model, loaded.as_ref());
    json!({
        "id": model.name(),
        "object": "model",
        "created": shared.started,
        "owned_by": "celer",
        "parent": model.is_adapter().then(|| model.base_name()),
        "loaded": loaded.is_some(),
        "max_model_len": context,
        "input_modalities": if capabilities.contains(&"vision") { &["text", "image"][..] } else { &["text"] },
        "capabilities": capabilities,
        "type": "model",
        "display_name": model.name(),
        // Anthropic's spelling of a release date that is not known.
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": context,
    })
}
