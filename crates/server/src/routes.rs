//! The table of routes.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware;
use axum::response::IntoResponse;
use axum::routing::get;
use celer::Task;
use serde_json::json;

use crate::access::Access;
use crate::api::{anthropic, llama, models, ollama, openai, rerank};
use crate::error::{Error, Result};
use crate::gate::gate;
use crate::handlers::{answering, generating, pooling, rendering};
use crate::respond::Json;
use crate::shared::Shared;
use crate::{body, page};

pub(crate) fn router(shared: Arc<Shared>, access: Access) -> Router {
    Router::new()
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::one))
        .route("/v1/chat/completions", generating(openai::chat))
        .route("/v1/completions", generating(openai::completions))
        .route("/v1/embeddings", pooling(Task::Embed, openai::embeddings))
        .route("/v1/rerank", pooling(Task::Rerank, rerank::with_documents))
        .route("/v2/rerank", pooling(Task::Rerank, rerank::without_documents))
        .route("/v1/responses", generating(openai::responses))
        .route("/v1/responses/input_tokens", answering(Some(Task::Generate), openai::input_tokens))
        .route("/v1/responses/{id}", get(openai::retrieve).delete(openai::delete))
        .route("/v1/chat/completions/render", rendering(openai::chat))
        .route("/v1/completions/render", rendering(openai::completions))
        .route("/v1/responses/render", rendering(openai::responses))
        .route("/v1/messages", generating(anthropic::messages))
        .route("/v1/messages/count_tokens", answering(Some(Task::Generate), anthropic::count_tokens))
        .route("/completion", generating(llama::completion))
        .route("/infill", generating(llama::infill))
        .route("/embedding", pooling(Task::Embed, llama::embedding))
        .route("/tokenize", answering(None, llama::tokenize))
        .route("/detokenize", answering(None, llama::detokenize))
        .route("/apply-template", answering(Some(Task::Generate), llama::apply_template))
        .route("/props", get(llama::props))
        // llama-server's other spellings, which also serve a base URL that lacks its `/v1`.
        .route("/models", get(models::list))
        .route("/chat/completions", generating(openai::chat))
        .route("/responses", generating(openai::responses))
        .route("/completions", generating(llama::completion))
        .route("/embeddings", pooling(Task::Embed, llama::embedding))
        .route("/rerank", pooling(Task::Rerank, rerank::with_documents))
        .route("/reranking", pooling(Task::Rerank, rerank::with_documents))
        .route("/v1/reranking", pooling(Task::Rerank, rerank::with_documents))
        .merge(ollama::router())
        .route("/health", get(health))
        .route("/version", get(async || Json(json!({"version": env!("CARGO_PKG_VERSION")}))))
        .route("/metrics", get(metrics))
        .merge(page::router())
        .fallback(async |request| no_route(StatusCode::NOT_FOUND, request))
        .method_not_allowed_fallback(async |request| no_route(StatusCode::METHOD_NOT_ALLOWED, request))
        .layer(middleware::from_fn_with_state((Arc::new(access), shared.clone()), gate))
        .with_state(shared)
}

async fn health(State(shared): State<Arc<Shared>>) -> Result<Json> {
    if shared.catalog.loaded().iter().any(|model| !model.is_alive) {
        return Err(Error::engine_failed());
    }
    Ok(Json(json!({"status": "ok"})))
}

async fn metrics(State(shared): State<Arc<Shared>>) -> Result<impl IntoResponse> {
    let reserved_bytes = shared.budget.uploads.used() + shared.budget.replies.used();
    let text = shared.metrics.render(&shared.catalog, reserved_bytes).map_err(Error::internal)?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

fn no_route(status: StatusCode, request: Request) -> Error {
    let error =
        Error::new(status, format!("there is no route {} {}", request.method(), request.uri().path()));
    body::discard(request.into_body());
    error
}
