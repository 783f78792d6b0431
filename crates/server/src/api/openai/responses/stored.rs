//! What is kept of a response, so that a later request can continue it or refer to its items.
//!
//! Each item is kept by itself too. A client that refers to them all on every turn then keeps them in use, while
//! the much larger responses that they came in are forgotten.

use std::cell::Cell;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use celer_allowance::JsonSize;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::input::History;
use crate::access::Client;
use crate::error::{Error, Result};
use crate::field::Field;
use crate::respond::{self, Json};
use crate::service::Service;
use crate::shared::Shared;
use crate::store::Store;
use crate::{body, limits};

const FORGOTTEN: &str = "is not among the recent replies that the server keeps in memory for this API key; send the \
    whole conversation as `input`, with `store` set to false";

/// An item's id and a response's are kept apart, so that neither is read as the other.
fn key(kind: &str, id: &str) -> String {
    format!("{kind}/{id}")
}

/// Keeps a response once it has ended.
pub(super) struct Keeper {
    store: Arc<Store>,
    client: Client,
    /// What led to it, as JSON.
    history: String,
}

impl Keeper {
    pub(super) fn new(store: Arc<Store>, client: Client, history: &History) -> Self {
        Self { store, client, history: serde_json::to_string(history).unwrap_or_default() }
    }

    pub(super) fn bytes(&self) -> usize {
        self.history.len()
    }

    pub(super) fn keep(self, response: &Value) {
        let id = |of: &Value| of["id"].as_str().unwrap_or_default().to_owned();
        for item in response["output"].as_array().into_iter().flatten() {
            self.store.put(self.client, &key("item", &id(item)), item.to_string());
        }
        self.store.put(
            self.client,
            &key("response", &id(response)),
            format!("[{},{response}]", self.history),
        );
    }
}

/// Reads what one request refers to.
pub(super) struct Lookup<'a> {
    store: &'a Store,
    client: Client,
    /// A small request could otherwise refer to one large item many times.
    max_bytes: usize,
    taken_bytes: Cell<usize>,
}

impl<'a> Lookup<'a> {
    pub(super) fn new(service: &'a Service, client: Client) -> Self {
        let max_bytes = limits::REFERENCED_BODIES * service.shared.budget.body_bytes;
        Self { store: &service.shared.store, client, max_bytes, taken_bytes: Cell::new(0) }
    }

    fn get(&self, kind: &str, id: &Field) -> Result<Arc<str>> {
        let text =
            self.store.get(self.client, &key(kind, id.required()?)).ok_or_else(|| id.error(FORGOTTEN))?;
        self.taken_bytes.update(|bytes| bytes + text.len());
        if self.taken_bytes.get() > self.max_bytes {
            return Err(id.error(format!(
                "brings what the request refers to over the limit of {} bytes",
                self.max_bytes
            )));
        }
        body::spend_on_parsing(&JsonSize::of_text(text.as_bytes()))?;
        Ok(text)
    }

    pub(super) fn item(&self, id: &Field) -> Result<Value> {
        serde_json::from_str(&self.get("item", id)?).map_err(Error::internal)
    }

    /// What led to a response, and its output.
    pub(super) fn response(&self, id: &Field) -> Result<(History, Value)> {
        let (history, mut response): (_, Value) = parse(&self.get("response", id)?)?;
        Ok((history, response["output"].take()))
    }
}

fn parse<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T> {
    serde_json::from_str(text).map_err(Error::internal)
}

fn found(text: Option<Arc<str>>) -> Result<Arc<str>> {
    text.ok_or_else(|| Error::new(StatusCode::NOT_FOUND, format!("the response {FORGOTTEN}")))
}

pub(crate) async fn retrieve(
    State(shared): State<Arc<Shared>>,
    Extension(client): Extension<Client>,
    Path(id): Path<String>,
) -> Result<impl IntoResponse> {
    let text = found(shared.store.get(client, &key("response", &id)))?;
    let budget = &shared.budget;
    let lane = budget.workers.lane_for(text.len());
    let reservation = budget.replies.empty_reservation();
    let copy = move || {
        let (IgnoredAny, response): (_, &RawValue) = parse(&text)?;
        respond::reserved(response.get().into(), reservation)
    };
    Ok((respond::JSON_HEADERS, lane.run(copy).await?))
}

pub(crate) async fn delete(
    State(shared): State<Arc<Shared>>,
    Extension(client): Extension<Client>,
    Path(id): Path<String>,
) -> Result<Json> {
    #[derive(Deserialize)]
    struct Response {
        output: Vec<Item>,
    }
    #[derive(Deserialize)]
    struct Item {
        id: String,
    }

    // At once, since work in a lane would stop if the client hung up, and leave the items behind.
    let (IgnoredAny, Response { output }) = parse(&found(shared.store.take(client, &key("response", &id)))?)?;
    output.iter().for_each(|item| _ = shared.store.take(client, &key("item", &item.id)));
    Ok(Json(json!({"id": id, "object": "response.deleted", "deleted": true})))
}
