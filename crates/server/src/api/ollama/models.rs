//! The routes that tell of models and load none: `/api/tags`, `/api/ps`, `/api/show` and `/api/pull`.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use celer::{ChatDetails, Description, ListedModel, LoadedModel, SamplingOptions, Task};
use jiff::Timestamp;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use crate::api::models;
use crate::error::Result;
use crate::incoming::Incoming;
use crate::respond::Json;
use crate::shared::Shared;

/// Ollama's clients read a date this far off as "for ever".
const FOR_EVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub(super) async fn tags(State(shared): State<Arc<Shared>>) -> Result<Json> {
    Ok(Json(json!({"models": Vec::from_iter(shared.list().await?.iter().map(tag))})))
}

pub(super) async fn ps(State(shared): State<Arc<Shared>>) -> Json {
    let describe = |loaded: &LoadedModel| {
        let mut model = tag(&loaded.listed);
        let expiry = Timestamp::now() + loaded.time_left.unwrap_or(FOR_EVER).min(FOR_EVER);
        model["size"] = loaded.bytes.into();
        model["size_vram"] = if loaded.is_on_gpu { loaded.bytes } else { 0 }.into();
        model["context_length"] = loaded.context.into();
        model["expires_at"] = expiry.to_string().into();
        model
    };
    Json(json!({"models": Vec::from_iter(shared.catalog.loaded().iter().map(describe))}))
}

pub(super) async fn show(State(shared): State<Arc<Shared>>, request: Request) -> Result<Json> {
    let model = asked_about(shared.clone(), request).await?;
    let to_read = model.clone();
    let chat = shared.read_files(move || to_read.chat_details().cloned()).await?;
    let loaded = models::loaded(&model, &shared);
    let description = model.description();
    let context = loaded.as_ref().map_or(description.context, |loaded| loaded.context);
    Ok(Json(json!({
        "modelfile": "",
        "parameters": parameters(&chat.sampling, context),
        "template": chat.template.as_deref().unwrap_or_default(),
        "details": details(&model),
        "model_info": model_info(description, context),
        "capabilities": capabilities(&model, loaded.as_ref(), &chat),
        "modified_at": modified_at(description),
    })))
}

/// Many programs pull their model before they use it. That succeeds if the server has it, and downloads nothing.
pub(super) async fn pull(State(shared): State<Arc<Shared>>, request: Request) -> Result<Json> {
    asked_about(shared, request).await.map(|_| Json(json!({"status": "success"})))
}

/// Older clients give the model as `name`.
async fn asked_about(shared: Arc<Shared>, request: Request) -> Result<ListedModel> {
    let incoming = Incoming::read(shared, request).await?;
    let name = incoming
        .with_body(|ask| ask.body.any(&["model", "name"]).required::<&str>().map(str::to_owned))
        .await?;
    incoming.shared.find(Some(&name), None).await
}

fn tag(model: &ListedModel) -> Value {
    let description = model.description();
    // Clients use the digest as a key. Hashing the weights would take minutes.
    let digest = Sha256::digest(format!("{} {}", model.name(), modified_at(description)));
    json!({
        "name": model.name(),
        "model": model.name(),
        "modified_at": modified_at(description),
        "size": description.weight_bytes,
        "digest": format!("{digest:x}"),
        "details": details(model),
    })
}

fn modified_at(description: &Description) -> String {
    description.modified.and_then(|time| Timestamp::try_from(time).ok()).unwrap_or_default().to_string()
}

fn details(model: &ListedModel) -> Value {
    let description = model.description();
    let size = match description.parameters as f64 {
        count if count >= 1e9 => format!("{:.1}B", count / 1e9),
        count => format!("{:.2}M", count / 1e6),
    };
    json!({
        "parent_model": if model.is_adapter() { model.base_name() } else { "" },
        "format": if description.is_gguf { "gguf" } else { "safetensors" },
        "family": description.model_type,
        "families": [description.model_type],
        "parameter_size": size,
        "quantization_level": description.weight_format.to_uppercase(),
    })
}

/// Clients read the architecture, and then the keys that start with it.
fn model_info(description: &Description, context: usize) -> Map<String, Value> {
    let architecture = &description.model_type;
    let mut info = Map::new();
    info.insert("general.architecture".into(), architecture.clone().into());
    info.insert("general.parameter_count".into(), description.parameters.into());
    let sizes = [
        ("context_length", Some(context)),
        ("embedding_length", description.hidden_size),
        ("block_count", description.layers),
    ];
    info.extend(
        sizes.into_iter().filter_map(|(key, size)| Some((format!("{architecture}.{key}"), size?.into()))),
    );
    info
}

/// Any model that has a template takes tools: one that has no syntax for them is taught one.
fn capabilities(model: &ListedModel, loaded: Option<&LoadedModel>, chat: &ChatDetails) -> Vec<&'static str> {
    let mut words = models::capabilities(model, loaded);
    if model.description().tasks.contains(&Task::Generate) {
        let more = [("tools", chat.template.is_some()), ("thinking", chat.reasons), ("insert", chat.infills)];
        words.extend(more.into_iter().filter_map(|(word, has)| has.then_some(word)));
    }
    words
}

/// As a Modelfile has them, one to a line.
fn parameters(sampling: &SamplingOptions, context: usize) -> String {
    let SamplingOptions { temperature, top_k, top_p, min_p, repetition_penalty, .. } = sampling;
    format!(
        "num_ctx {context}\ntemperature {temperature}\ntop_k {top_k}\ntop_p {top_p}\nmin_p {min_p}\n\
         repeat_penalty {repetition_penalty}"
    )
}
