//! What every route shares: the models, the queue and the budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use axum::http::StatusCode;
use celer::{Catalog, ListedModel, Task, UnknownModel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::budget::Budget;
use crate::error::{Error, Result};
use crate::fetch::Fetcher;
use crate::metrics::Metrics;
use crate::store::Store;
use crate::{Options, id};

pub(crate) struct Shared {
    pub(crate) catalog: Catalog,
    pub(crate) options: Options,
    pub(crate) budget: Budget,
    pub(crate) metrics: Metrics,
    pub(crate) started: u64,
    /// Recent replies of `/v1/responses`.
    pub(crate) store: Arc<Store>,
    pub(crate) fetcher: Fetcher,
    /// Places for requests that are being parsed and tokenized, or that wait for their model.
    preparing: Arc<Semaphore>,
    /// One request at a time reads the files of models that are not loaded.
    reading_files: Arc<Semaphore>,
    groups: AtomicU64,
}

impl Shared {
    pub(crate) fn new(catalog: Catalog, options: Options) -> anyhow::Result<Self> {
        let places = options.parallel.saturating_add(options.queue).min(Semaphore::MAX_PERMITS);
        let budget = Budget::new(&catalog, &options)?;
        Ok(Self {
            catalog,
            fetcher: Fetcher::new(options.image_hosts.clone()),
            options,
            metrics: Metrics::new()?,
            started: id::now(),
            store: Store::new(budget.store_bytes).into(),
            budget,
            groups: AtomicU64::new(0),
            preparing: Semaphore::new(places).into(),
            reading_files: Semaphore::new(1).into(),
        })
    }

    /// Every model and adapter, as the cache has them now.
    pub(crate) async fn list(self: &Arc<Self>) -> Result<Vec<ListedModel>> {
        self.refresh().await?;
        Ok(self.catalog.list())
    }

    /// The model that a request means, if it can do the `task`. It may have been downloaded since the server started.
    pub(crate) async fn find(
        self: &Arc<Self>,
        name: Option<&str>,
        task: Option<Task>,
    ) -> Result<ListedModel> {
        let mut found = self.catalog.find(name, task);
        if found.is_err() {
            self.refresh().await?;
            found = self.catalog.find(name, task);
        }
        let model = found.map_err(|unknown| self.unknown(&unknown))?;
        task.map_or(Ok(()), |task| require(&model.description().tasks, task))?;
        Ok(model)
    }

    /// The model that has just this name.
    pub(crate) async fn named(self: &Arc<Self>, name: &str) -> Result<ListedModel> {
        self.refresh().await?;
        self.catalog.named(name).map_err(|unknown| self.unknown(&unknown))
    }

    fn unknown(&self, unknown: &UnknownModel) -> Error {
        if unknown.is_ambiguous {
            return Error::in_field("model", unknown);
        }
        let advice = match self.catalog.follows_cache() {
            true => "a request downloads nothing, so run `celer pull` on the server to add a model",
            false => "ask for a name in this list, or add one with --alias",
        };
        Error::in_field("model", format!("{unknown}; {advice}"))
            .with_code(StatusCode::NOT_FOUND, "model_not_found")
    }

    async fn refresh(self: &Arc<Self>) -> Result<()> {
        if !self.catalog.follows_cache() {
            return Ok(());
        }
        let shared = self.clone();
        self.read_files(move || shared.catalog.refresh()).await
    }

    /// Does work that is the server's own, and so comes out of no request's allowance.
    pub(crate) async fn read_files<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.reading_files.clone().acquire_owned().await;
        let done = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work()
        });
        done.await.map_err(Error::internal)?.map_err(|error| {
            // The reason names the server's files, so clients are not told it.
            tracing::error!("{error:#}");
            Error::internal("the server can't read a model's files; its log says why")
        })
    }

    /// A place in which to prepare a request.
    pub(crate) fn enter(&self) -> Result<OwnedSemaphorePermit> {
        self.preparing.clone().try_acquire_owned().map_err(|_| self.busy())
    }

    pub(crate) fn busy(&self) -> Error {
        let message =
            format!("the queue is at its limit of {} requests; try again shortly", self.options.queue);
        Error::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    /// A number for the replies to one request, which the engine treats as one caller's.
    pub(crate) fn fresh_group(&self) -> u64 {
        self.groups.fetch_add(1, Ordering::Relaxed)
    }

    /// The replies that one model may have, running or waiting.
    pub(crate) fn capacity(&self) -> usize {
        self.options.parallel.saturating_add(self.options.queue)
    }
}

/// Refuses a route that is for another kind of model, and names the routes for this one.
fn require(tasks: &[Task], task: Task) -> Result<()> {
    if tasks.contains(&task) {
        return Ok(());
    }
    let abilities = Vec::from_iter(tasks.iter().map(Task::to_string)).join(" and ");
    let routes = Vec::from_iter(tasks.iter().copied().map(route_for)).join(" or ");
    Err(Error::invalid(format!("the model can {abilities}, but it can't {task}; use {routes}")))
}

fn route_for(task: Task) -> &'static str {
    match task {
        Task::Embed => "/v1/embeddings",
        Task::Rerank => "/v1/rerank",
        _ => "/v1/chat/completions or /v1/completions",
    }
}
