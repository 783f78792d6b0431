//! The table of routes, and the gate that every request passes.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use serde_json::{Value, json};

use crate::access::{self, Access, Client};
use crate::api::{anthropic, llama, models, openai};
use crate::ask::Ask;
use crate::error::{Api, Error, Result};
use crate::field::Field;
use crate::job::{Input, Job};
use crate::respond::{self, Json, Writer};
use crate::service::Service;
use crate::{body, page};

type Shared = Arc<Service>;
/// Reads an API's request, and says how to write its reply.
type Translate = fn(&Ask, &Service) -> Result<(Job, Box<dyn Writer>)>;

pub(crate) fn router(service: Shared, access: Access) -> Router {
    Router::new()
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::one))
        .route("/v1/chat/completions", generating(openai::chat))
        .route("/v1/completions", generating(openai::completions))
        .route("/v1/responses", generating(openai::responses))
        .route("/v1/responses/input_tokens", answering(openai::input_tokens))
        .route("/v1/responses/{id}", get(openai::retrieve).delete(openai::delete))
        .route("/v1/chat/completions/render", rendering(openai::chat))
        .route("/v1/completions/render", rendering(openai::completions))
        .route("/v1/responses/render", rendering(openai::responses))
        .route("/v1/messages", generating(anthropic::messages))
        .route("/v1/messages/count_tokens", answering(anthropic::count_tokens))
        .route("/completion", generating(llama::completion))
        .route("/tokenize", answering(llama::tokenize))
        .route("/detokenize", answering(llama::detokenize))
        .route("/apply-template", answering(llama::apply_template))
        .route("/props", get(llama::props))
        // llama-server's other spellings, which also serve a base URL that lacks its `/v1`.
        .route("/models", get(models::list))
        .route("/chat/completions", generating(openai::chat))
        .route("/responses", generating(openai::responses))
        .route("/completions", generating(llama::completion))
        .route("/health", get(health))
        .route("/version", get(async || Json(json!({"version": env!("CARGO_PKG_VERSION")}))))
        .route("/metrics", get(metrics))
        .route("/", get(async || page::response()))
        .fallback(async |request| no_route(StatusCode::NOT_FOUND, request))
        .method_not_allowed_fallback(async |request| no_route(StatusCode::METHOD_NOT_ALLOWED, request))
        .layer(middleware::from_fn_with_state(Arc::new(access), gate))
        .with_state(service)
}

/// A route that runs the model.
fn generating(translate: Translate) -> MethodRouter<Shared> {
    post(async move |State(service): State<Shared>, request: Request| {
        let prepare = move |ask: &Ask, service: &Service| {
            let streams = ask.body.get("stream").or(false)?;
            let (job, writer) = translate(ask, service)?;
            Ok((service.prepare(job), writer, streams))
        };
        let (prepared, writer, streams) = with_body(service.clone(), request, prepare).await?;
        let generation = match prepared {
            Err(error) if streams && writer.streams_refusal(&error) => {
                return Ok(respond::refusal(&error, writer));
            }
            prepared => service.admit(prepared?)?,
        };
        if streams {
            Ok(respond::stream(generation, writer, service.options.keep_alive))
        } else {
            respond::whole(generation, writer).await
        }
    })
}

/// The tokens that a generating route would run, in vLLM's form. A router compares them to find a warm cache.
fn rendering(translate: Translate) -> MethodRouter<Shared> {
    answering(move |ask, service| {
        let input = translate(ask, service)?.0.input;
        let is_list = matches!(input, Input::Raw { .. });
        let mut prompts =
            service.token_ids(input)?.into_iter().map(|ids| Value::from_iter([("token_ids", ids)]));
        Ok(if is_list { prompts.collect() } else { prompts.next().into() })
    })
}

/// A route that needs only the tokenizer and the template.
fn answering(
    answer: impl Fn(&Ask, &Service) -> Result<Value> + Copy + Send + Sync + 'static,
) -> MethodRouter<Shared> {
    post(async move |State(service): State<Shared>, request: Request| {
        with_body(service, request, move |ask, service| Ok(Json(answer(ask, service)?).into_response())).await
    })
}

/// Does a request's slow work off the thread that serves the streams.
async fn with_body<T: Send + 'static>(
    service: Shared,
    request: Request,
    work: impl FnOnce(&Ask, &Service) -> Result<T> + Send + 'static,
) -> Result<T> {
    let client = request.extensions().get::<Client>().copied().unwrap_or_default();
    let bytes = body::read(request.into_body()).await?;
    let place = service.enter()?;
    let task = move || {
        let _place = place;
        work(&Ask { body: Field::root(&body::parse(&bytes)?), bytes: &bytes, client }, &service)
    };
    tokio::task::spawn_blocking(task).await.map_err(Error::internal)?
}

async fn health(State(service): State<Shared>) -> Result<Json> {
    service.check_alive().map(|()| Json(json!({"status": "ok"})))
}

async fn metrics(State(service): State<Shared>) -> impl IntoResponse {
    let text = service.metrics.render(&service.model.stats());
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

fn no_route(status: StatusCode, request: Request) -> Error {
    let error =
        Error::new(status, format!("there is no route {} {}", request.method(), request.uri().path()));
    body::discard(request.into_body());
    error
}

/// Turns away those who may not call, and gives every error the shape of its API.
async fn gate(State(access): State<Arc<Access>>, mut request: Request, next: Next) -> Response {
    let (api, method, uri) = (Api::of(&request), request.method().clone(), request.uri().clone());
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
        response = error.to_response(api);
    }
    if let Ok(Some(origin)) = site {
        access::share(response.headers_mut(), origin, asked);
    }
    // An error's message may quote the prompt, so only its status is logged.
    tracing::debug!("{method} {} {}", uri.path(), response.status());
    response
}
