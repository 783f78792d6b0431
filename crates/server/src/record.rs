//! What is noted of one request, for its line in the log and for the metrics. It never has any of the request's text.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::{MatchedPath, Request};
use axum::http::{HeaderName, Method, StatusCode};
use celer::Finish;
use tracing::Level;

use crate::delta::Delta;
use crate::id;
use crate::page;
use crate::shared::Shared;

pub(crate) const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// nginx's status for a client that left before its response began.
const CLIENT_LEFT: u16 = 499;
/// The most of a client's id, or of a path that is no route, that is logged.
const LOGGED_BYTES: usize = 64;

/// It is logged and counted when it is dropped, which for a stream is at its end.
pub(crate) struct Record {
    shared: Arc<Shared>,
    method: Method,
    /// The pattern that the path matched. A metric's labels must be few, and a stored response's id is a secret.
    route: Option<String>,
    path: String,
    /// The id that a client or a proxy gave it.
    given_id: Option<String>,
    start: Instant,
    facts: Mutex<Facts>,
}

#[derive(Default)]
pub(crate) struct Facts {
    pub(crate) id: String,
    pub(crate) status: Option<StatusCode>,
    pub(crate) model: Option<String>,
    /// How long it waited for its model.
    pub(crate) load: Option<Duration>,
    pub(crate) prompt_tokens: Option<usize>,
    cached_tokens: Option<usize>,
    generated_tokens: Option<usize>,
    first_token: Option<Duration>,
    /// The replies that have begun and not ended.
    running: usize,
    finish: Option<&'static str>,
}

impl Record {
    pub(crate) fn new(shared: Arc<Shared>, request: &Request) -> Self {
        let is_plain = |id: &&str| {
            (1..=LOGGED_BYTES).contains(&id.len())
                && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
        };
        let given_id = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_plain);
        Self {
            shared,
            method: request.method().clone(),
            route: request.extensions().get::<MatchedPath>().map(|route| route.as_str().to_owned()),
            path: request.uri().path().chars().take(LOGGED_BYTES).flat_map(char::escape_default).collect(),
            given_id: given_id.map(str::to_owned),
            start: Instant::now(),
            facts: Facts { id: id::fresh("req_"), ..Facts::default() }.into(),
        }
    }

    pub(crate) fn facts(&self) -> MutexGuard<'_, Facts> {
        self.facts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn start(&self) -> Instant {
        self.start
    }

    /// The id for the response's header.
    pub(crate) fn request_id(&self) -> String {
        self.given_id.clone().unwrap_or_else(|| self.facts().id.clone())
    }

    pub(crate) fn note_start(&self, replies: usize, prompt_tokens: usize) {
        let mut facts = self.facts();
        facts.running = replies;
        facts.prompt_tokens = Some(prompt_tokens);
        facts.generated_tokens = Some(0);
    }

    pub(crate) fn note_delta(&self, delta: &Delta) {
        let mut facts = self.facts();
        *facts.generated_tokens.get_or_insert(0) += delta.tokens.len();
        facts.first_token.get_or_insert_with(|| self.start.elapsed());
        let Some(end) = &delta.end else { return };
        facts.running -= 1;
        facts.cached_tokens.get_or_insert(end.usage.cached_tokens);
        facts.finish = Some(match end.finish {
            Finish::Length => "length",
            Finish::Loop => "loop",
            _ => "stop",
        });
    }

    pub(crate) fn note_failure(&self) {
        let mut facts = self.facts();
        (facts.running, facts.finish) = (0, Some("error"));
    }

    /// Probes and the page's own files would drown the other lines.
    fn is_routine(&self, status: u16) -> bool {
        status < 400 && (matches!(&*self.path, "/health" | "/metrics") || page::serves(&self.path))
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let (facts, time) = (self.facts(), self.start.elapsed());
        let status = facts.status.map_or(CLIENT_LEFT, |status| status.as_u16());
        let model = facts.model.as_deref();
        self.shared.metrics.request(
            model.unwrap_or(""),
            self.route.as_deref().unwrap_or("other"),
            status,
            time,
        );

        let milliseconds = |time: Duration| time.as_micros() as f64 / 1000.0;
        macro_rules! log {
            ($level:expr) => {
                tracing::event!(
                    $level,
                    method = %self.method,
                    route = %self.route.as_deref().unwrap_or(&self.path),
                    status,
                    id = %facts.id,
                    request_id = self.given_id,
                    model,
                    prompt_tokens = facts.prompt_tokens,
                    cached_tokens = facts.cached_tokens,
                    generated_tokens = facts.generated_tokens,
                    finish = if facts.running > 0 { Some("cancelled") } else { facts.finish },
                    load_ms = facts.load.filter(|time| time.as_millis() > 0).map(milliseconds),
                    first_token_ms = facts.first_token.map(milliseconds),
                    total_ms = milliseconds(time),
                )
            };
        }
        // A level must be a constant.
        if self.shared.options.log_requests && !self.is_routine(status) {
            log!(Level::INFO)
        } else {
            log!(Level::DEBUG)
        }
    }
}
