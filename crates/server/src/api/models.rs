//! `/v1/models`, which both OpenAI and Anthropic define. One answer has the fields of both.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use serde_json::{Value, json};

use crate::error::Result;
use crate::names;
use crate::respond::Json;
use crate::service::Service;

pub(crate) async fn list(State(service): State<Arc<Service>>) -> Json {
    let name = &service.options.name;
    Json(
        json!({"object": "list", "data": [describe(&service)], "has_more": false, "first_id": name, "last_id": name}),
    )
}

pub(crate) async fn one(
    State(service): State<Arc<Service>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json> {
    if !name.is_ok_and(|name| names::is_served(&name, &service.options)) {
        return Err(names::unknown(&service.options));
    }
    Ok(Json(describe(&service)))
}

fn describe(service: &Service) -> Value {
    let name = &service.options.name;
    let context = service.model.context();
    json!({
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "celer",
        "max_model_len": context,
        "input_modalities": if service.sees() { &["text", "image"][..] } else { &["text"] },
        "type": "model",
        "display_name": name,
        // Anthropic's spelling of a release date that is not known.
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": context,
    })
}
