//! The table of routes, and the gate that every request passes.

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use celer::Task;
use serde::Serialize;
use serde_json::json;
use tokio::sync::OwnedSemaphorePermit;

use crate::access::{self, Access, Client};
use crate::api::{anthropic, llama, models, openai, rerank};
use crate::ask::Ask;
use crate::connection::{Activity, Working};
use crate::error::{Api, Error, Result};
use crate::field::Field;
use crate::job::{Input, Job};
use crate::pooling::PoolingJob;
use crate::prepare::PreparedJob;
use crate::respond::{self, Json, Writer};
use crate::service::Service;
use crate::{body, names, page, stream};

type Shared = Arc<Service>;
/// Reads an API's request, and says how to write its reply.
type Translate = fn(&Ask, &Service) -> Result<(Job, Box<dyn Writer>)>;

pub(crate) fn router(service: Shared, access: Access) -> Router {
    Router::new()
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::one))
        .route("/v1/chat/completions", generating(openai::chat))
        .route("/v1/completions", generating(openai::completions))
        .route("/v1/embeddings", pooling(Task::Embed, openai::embeddings))
        .route("/v1/rerank", pooling(Task::Rerank, rerank::with_documents))
        .route("/v2/rerank", pooling(Task::Rerank, rerank::without_documents))
        .route("/v1/responses", generating(openai::responses))
        .route("/v1/responses/input_tokens", answering(openai::input_tokens))
        .route("/v1/responses/{id}", get(openai::retrieve).delete(openai::delete))
        .route("/v1/chat/completions/render", rendering(openai::chat))
        .route("/v1/completions/render", rendering(openai::completions))
        .route("/v1/responses/render", rendering(openai::responses))
        .route("/v1/messages", generating(anthropic::messages))
        .route("/v1/messages/count_tokens", answering(anthropic::count_tokens))
        .route("/completion", generating(llama::completion))
        .route("/embedding", pooling(Task::Embed, llama::embedding))
        .route("/tokenize", answering(llama::tokenize))
        .route("/detokenize", answering(llama::detokenize))
        .route("/apply-template", answering(llama::apply_template))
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
        .route("/health", get(health))
        .route("/version", get(async || Json(json!({"version": env!("CARGO_PKG_VERSION")}))))
        .route("/metrics", get(metrics))
        .route("/", get(async || page::response()))
        .fallback(async |request| no_route(StatusCode::NOT_FOUND, request))
        .method_not_allowed_fallback(async |request| no_route(StatusCode::METHOD_NOT_ALLOWED, request))
        .layer(middleware::from_fn_with_state((Arc::new(access), service.clone()), gate))
        .with_state(service)
}

/// A route that generates.
fn generating(translate: Translate) -> MethodRouter<Shared> {
    post(async move |State(service): State<Shared>, request: Request| {
        let Received { outcome, working, place } =
            receive(&service, request, move |ask, service| prepare(translate, ask, service)).await?;
        let Accepted { job, writer, streams } = match outcome {
            Outcome::Accepted(accepted) => *accepted,
            Outcome::Refused(events) => return Ok((stream::HEADERS, events).into_response()),
        };
        let generation = service.admit(service.compile_grammar(job).await?)?;
        drop(place);
        if streams {
            Ok(stream::respond(generation, writer, service.options.keep_alive, working))
        } else {
            respond::whole(generation, writer, &service.budget.workers).await
        }
    })
}

enum Outcome {
    Accepted(Box<Accepted>),
    /// A refusal that the API gives as the events of a stream.
    Refused(Bytes),
}

struct Accepted {
    job: PreparedJob,
    writer: Box<dyn Writer>,
    streams: bool,
}

fn prepare(translate: Translate, ask: &Ask, service: &Service) -> Result<Outcome> {
    service.require(Task::Generate)?;
    let streams = ask.body.get("stream").or(false)?;
    let (job, writer) = translate(ask, service)?;
    match service.prepare(job, ask.cache_salt()?, writer.footprint(streams)) {
        Ok(job) => Ok(Outcome::Accepted(Box::new(Accepted { job, writer, streams }))),
        Err(error) if streams && writer.streams_refusal(&error) => {
            let events = stream::refusal(&error, writer);
            respond::reserved(events, service.budget.replies.empty_reservation()).map(Outcome::Refused)
        }
        Err(error) => Err(error),
    }
}

/// A route that embeds or reranks.
fn pooling(task: Task, translate: fn(&Ask, &Service) -> Result<PoolingJob>) -> MethodRouter<Shared> {
    post(async move |State(service): State<Shared>, request: Request| {
        let prepare = move |ask: &Ask, service: &Service| {
            service.require(task)?;
            translate(ask, service)
        };
        let Received { outcome: job, working: _working, place } = receive(&service, request, prepare).await?;
        let account = service.admit_texts(&job)?;
        drop(place);
        service.pool(job, account).await
    })
}

/// The tokens that a generating route would run, in vLLM's form. A router compares them to find a warm cache.
fn rendering(translate: Translate) -> MethodRouter<Shared> {
    #[derive(Serialize)]
    #[serde(untagged)]
    enum Rendered {
        One { token_ids: Vec<u32> },
        List(Vec<Self>),
    }

    answering(move |ask, service| {
        let (Job { input, .. }, _) = translate(ask, service)?;
        let is_list = matches!(input, Input::Raw { .. });
        let prompts = service.encode(input, &ask.cache_salt()?)?.prompts;
        let mut rendered = Vec::from_iter(prompts.into_iter().map(|token_ids| Rendered::One { token_ids }));
        Ok(if is_list { Rendered::List(rendered) } else { rendered.swap_remove(0) })
    })
}

/// A route that needs only the tokenizer and the template.
fn answering<T: Serialize>(
    answer: impl Fn(&Ask, &Service) -> Result<T> + Copy + Send + Sync + 'static,
) -> MethodRouter<Shared> {
    post(async move |State(service): State<Shared>, request: Request| {
        let write = move |ask: &Ask, service: &Service| {
            respond::reserved(
                respond::to_json(&answer(ask, service)?)?,
                service.budget.replies.empty_reservation(),
            )
        };
        receive(&service, request, write).await.map(|received| (respond::JSON_HEADERS, received.outcome))
    })
}

/// What was made of a request's body, and what the request holds meanwhile.
struct Received<T> {
    outcome: T,
    working: Working,
    /// Its place among the requests that are being prepared.
    place: OwnedSemaphorePermit,
}

/// Reads a request's body, and does the slow work on it off the thread that serves the streams.
async fn receive<T: Send + 'static>(
    service: &Shared,
    request: Request,
    work: impl Fn(&Ask, &Service) -> Result<T> + Send + Sync + 'static,
) -> Result<Received<T>> {
    let (mut head, body) = request.into_parts();
    let client = head.extensions.remove::<Client>().unwrap_or_default();
    let activity = head
        .extensions
        .remove::<Arc<Activity>>()
        .ok_or_else(|| Error::internal("the request has no connection"))?;
    let mut reservation = service.budget.uploads.empty_reservation();
    let upload =
        body::read(body, service.budget.body_bytes, &mut reservation, service.options.stall_timeout).await?;
    let working = activity.work();
    let place = service.enter()?;
    let shared = service.clone();
    let (size, cost) = (upload.bytes.len(), upload.expected_cost());
    let task = move || {
        // The bytes outlive a client that hangs up, until the work on them has stopped.
        let _held = &reservation;
        let parsed = upload.parse()?;
        let body = Field::root(&parsed);
        names::check(&body.get("model"), &shared.options)?;
        work(&Ask { body, bytes: &upload.bytes, client }, &shared)
    };
    Ok(Received { outcome: service.budget.workers.run(size, cost, task).await?, working, place })
}

async fn health(State(service): State<Shared>) -> Result<Json> {
    service.check_alive().map(|()| Json(json!({"status": "ok"})))
}

async fn metrics(State(service): State<Shared>) -> Result<impl IntoResponse> {
    let reserved_bytes = service.budget.uploads.used() + service.budget.replies.used();
    let text = service.metrics.render(&service.model.stats(), reserved_bytes).map_err(Error::internal)?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

fn no_route(status: StatusCode, request: Request) -> Error {
    let error =
        Error::new(status, format!("there is no route {} {}", request.method(), request.uri().path()));
    body::discard(request.into_body());
    error
}

/// Turns away those who may not call, and gives every error the shape of its API.
async fn gate(
    State((access, service)): State<(Arc<Access>, Shared)>,
    mut request: Request,
    next: Next,
) -> Response {
    let api = Api::of(&request);
    let method = request.method().clone();
    let uri = request.uri().clone();
    let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let site = access.check_site(request.headers());
    let refusal = match (&site, access.check_key(request.headers())) {
        // A browser sends no key with its preflight.
        (Ok(Some(_)), _) if method == Method::OPTIONS => Some(StatusCode::NO_CONTENT.into_response()),
        (Ok(_), Ok(client)) => {
            request.extensions_mut().insert(client);
            None
        }
        _ if uri.path() == "/health" => None,
        // The page holds nothing secret, and it asks for the key.
        (Ok(_), Err(error)) if uri.path() == "/" => Some((error.status, page::response()).into_response()),
        (Ok(_), Err(error)) => Some(error.into_response()),
        (Err(error), _) => Some(error.clone().into_response()),
    };
    let mut response = match refusal {
        Some(response) => {
            body::discard(request.into_body());
            response
        }
        None => next.run(request).await,
    };
    if let Some(error) = response.extensions_mut().remove::<Error>() {
        if error.status == StatusCode::TOO_MANY_REQUESTS {
            service.metrics.refused.inc();
        }
        response = error.to_response(api);
    }
    if let Ok(Some(origin)) = site {
        access::share(response.headers_mut(), origin, asked);
    }
    // An error's message may quote the prompt, so only its status is logged.
    tracing::debug!("{method} {} {}", uri.path(), response.status());
    response
}
