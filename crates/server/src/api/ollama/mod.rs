//! Ollama's routes.

mod chat;
mod embed;
mod generate;
mod keep_alive;
mod models;
mod options;
mod replies;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use celer::Task;
use jiff::Timestamp;
use serde_json::{Value, json};

use self::keep_alive::KeepAlive;
use crate::ask::Ask;
use crate::error::Result;
use crate::handlers::{self, Route};
use crate::incoming::Incoming;
use crate::respond::Json;
use crate::service::Service;
use crate::shared::Shared;

/// Clients compare the version with the one that brought a feature, so it is the first of Ollama's to have all that is
/// served here.
const API_VERSION: &str = "0.12.11";

pub(crate) fn router() -> Router<Arc<Shared>> {
    let version = json!({"version": API_VERSION, "celer_version": env!("CARGO_PKG_VERSION")});
    let chat = Running { task: Task::Generate, input: &["messages"], nothing: chat::nothing };
    let generate =
        Running { task: Task::Generate, input: &["prompt", "suffix", "images"], nothing: generate::nothing };
    let embed = Running { task: Task::Embed, input: &["input"], nothing: || json!({"embeddings": []}) };
    let embeddings = Running { task: Task::Embed, input: &["prompt"], nothing: || json!({"embedding": []}) };
    Router::new()
        .route("/api/chat", chat.route(|incoming, service| handlers::generate(chat::chat, incoming, service)))
        .route(
            "/api/generate",
            generate.route(|incoming, service| handlers::generate(generate::generate, incoming, service)),
        )
        .route("/api/embed", embed.route(|incoming, service| handlers::pool(embed::embed, incoming, service)))
        .route(
            "/api/embeddings",
            embeddings.route(|incoming, service| handlers::pool(embed::embeddings, incoming, service)),
        )
        .route("/api/tags", get(models::tags))
        .route("/api/ps", get(models::ps))
        .route("/api/show", post(models::show))
        .route("/api/pull", post(models::pull))
        .route("/api/version", get(async move || Json(version)))
}

/// A route that runs a model. With no input, it only loads the model, or unloads it if `keep_alive` is zero.
#[derive(Clone, Copy)]
struct Running {
    task: Task,
    /// The fields that hold its input.
    input: &'static [&'static str],
    /// The fields of a response to no input.
    nothing: fn() -> Value,
}

impl Running {
    fn route<F: Future<Output = Result<Response>> + Send>(
        self,
        responds: impl Fn(Incoming, Arc<Service>) -> F + Copy + Send + Sync + 'static,
    ) -> Route {
        post(async move |State(shared): State<Arc<Shared>>, request: Request| {
            let incoming = Incoming::read(shared, request).await?;
            let read =
                move |ask: &Ask| Ok((self.has_input(ask), KeepAlive::read(&ask.body.get("keep_alive"))?));
            let (has_input, keep_alive) = incoming.with_body(read).await?;
            // `ollama stop` and its like load and unload every kind of model through `/api/generate`.
            let model = incoming.model(has_input.then_some(self.task)).await?;
            if !has_input && keep_alive == KeepAlive::NOT_AT_ALL {
                incoming.shared.catalog.unload(&model);
                return Ok(self.done(model.name(), "unload"));
            }
            let service = incoming.service(&model).await?;
            keep_alive.apply_to(&service.model);
            if has_input { responds(incoming, service).await } else { Ok(self.done(model.name(), "load")) }
        })
    }

    fn has_input(self, Ask { body, .. }: &Ask) -> bool {
        let is_empty = |value: &Value| value.is_null() || *value == "" || *value == json!([]);
        !self.input.iter().all(|name| is_empty(body.get(name).value))
    }

    /// It ends with a line break, so that it is a stream of one line too.
    fn done(self, model: &str, reason: &str) -> Response {
        let mut response = (self.nothing)();
        response["model"] = model.into();
        response["created_at"] = Timestamp::now().to_string().into();
        response["done"] = true.into();
        response["done_reason"] = reason.into();
        (crate::respond::JSON_HEADERS, format!("{response}\n")).into_response()
    }
}
