//! A refusal or a failure, and its shape in each API.

use std::fmt::Display;

use axum::http::{HeaderValue, Request, StatusCode, header};
use axum::response::{IntoResponse, Response};
use celer_allowance::Stopped;
use serde_json::{Value, json};

use crate::respond::Json;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub(crate) struct Error {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
    /// The field at fault.
    param: Option<String>,
    /// OpenAI's name for it, where its status does not say.
    code: Option<&'static str>,
    overflow: Option<Overflow>,
}

/// A prompt that does not fit the context.
#[derive(Clone, Copy, Debug)]
struct Overflow {
    tokens: usize,
    context: usize,
}

/// Whose conventions a client expects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Api {
    OpenAi,
    Anthropic,
    Llama,
    Ollama,
}

impl Api {
    pub(crate) fn of<B>(request: &Request<B>) -> Self {
        let path = request.uri().path();
        if path.starts_with("/v1/messages") || request.headers().contains_key("anthropic-version") {
            Self::Anthropic
        } else if path.starts_with("/v1/") {
            Self::OpenAi
        } else if path.starts_with("/api/") {
            Self::Ollama
        } else {
            Self::Llama
        }
    }
}

impl Error {
    pub(crate) fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: format!("{message:#}"), param: None, code: None, overflow: None }
    }

    /// The request is at fault.
    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub(crate) fn in_field(path: &str, complaint: impl Display) -> Self {
        Self::invalid(format!("`{path}` {complaint}")).about(path)
    }

    #[must_use]
    pub(crate) fn about(self, field: &str) -> Self {
        Self { param: Some(field.into()), ..self }
    }

    #[must_use]
    pub(crate) fn with_code(self, status: StatusCode, code: &'static str) -> Self {
        Self { status, code: Some(code), ..self }
    }

    pub(crate) fn engine_failed() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the engine has failed; restart the server")
    }

    /// Other requests hold the memory that this one needs.
    pub(crate) fn out_of_memory() -> Self {
        Self::new(
            StatusCode::TOO_MANY_REQUESTS,
            "the server's memory for requests is in use; try again shortly",
        )
    }

    /// Agents look for "N tokens > M maximum" or "maximum context length", and then shorten their history.
    pub(crate) fn too_long(tokens: usize, is_exact: bool, context: usize) -> Self {
        // A prompt that fills the context leaves no room for a reply.
        let most = context.min(tokens.saturating_sub(1));
        let estimate = if is_exact { "" } else { ", by an estimate" };
        let message = format!(
            "prompt is too long: {tokens} tokens > {most} maximum{estimate}; the maximum context length is {context} \
             tokens, reply included, so shorten it or raise --ctx-size"
        );
        Self { overflow: Some(Overflow { tokens, context }), ..Self::invalid(message) }
    }

    pub(crate) fn is_overflow(&self) -> bool {
        self.overflow.is_some()
    }

    pub(crate) fn to_json(&self, api: Api) -> Value {
        let Self { message, param, .. } = self;
        let status = self.status.as_u16();
        let kind = match (status, api) {
            (401, _) => "authentication_error",
            (403, _) => "permission_error",
            (404, Api::Anthropic | Api::Llama) => "not_found_error",
            (413, Api::Anthropic) => "request_too_large",
            (429, _) => "rate_limit_error",
            (503, Api::Llama) => "unavailable_error",
            (500.., Api::Anthropic) => "api_error",
            (500.., _) => "server_error",
            _ => "invalid_request_error",
        };
        match (api, self.overflow) {
            (Api::OpenAi, overflow) => {
                let code = match self.code {
                    _ if overflow.is_some() => Some("context_length_exceeded"),
                    None if status == 401 => Some("invalid_api_key"),
                    code => code,
                };
                json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
            }
            (Api::Anthropic, _) => json!({"type": "error", "error": {"type": kind, "message": message}}),
            (Api::Ollama, _) => json!({"error": message}),
            (Api::Llama, None) => json!({"error": {"code": status, "message": message, "type": kind}}),
            (Api::Llama, Some(Overflow { tokens, context })) => json!({"error": {
                "code": status,
                "message": message,
                "type": "exceed_context_size_error",
                "n_prompt_tokens": tokens,
                "n_ctx": context,
            }}),
        }
    }

    pub(crate) fn to_response(&self, api: Api) -> Response {
        let mut response = (self.status, Json(self.to_json(api))).into_response();
        if self.status == StatusCode::TOO_MANY_REQUESTS {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(1));
        }
        response
    }
}

/// The lane that runs the work has seen this too, and gives the error that the client gets.
impl From<Stopped> for Error {
    fn from(stopped: Stopped) -> Self {
        Self::internal(stopped)
    }
}

/// A handler does not say which API it speaks. The layer around it takes the error out and shapes it.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let mut response = self.status.into_response();
        response.extensions_mut().insert(self);
        response
    }
}
