//! What every route shares: the model, the queue and the budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use axum::http::StatusCode;
use celer::{BadImage, Conversation, ImageAccess, Model, PreparedChat, Task, Tokenizer};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::budget::Budget;
use crate::error::{Error, Result};
use crate::fetch::Fetcher;
use crate::metrics::Metrics;
use crate::store::Store;
use crate::{Options, id};

pub(crate) struct Service {
    pub(crate) model: Model,
    pub(crate) options: Options,
    pub(crate) budget: Budget,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) started: u64,
    /// Recent replies of `/v1/responses`.
    pub(crate) store: Arc<Store>,
    fetcher: Fetcher,
    /// Places for requests that are being parsed and tokenized.
    preparing: Arc<Semaphore>,
    groups: AtomicU64,
}

impl Service {
    pub(crate) fn new(model: Model, options: Options) -> anyhow::Result<Self> {
        for warning in model.chat_warnings()? {
            tracing::warn!("{warning}");
        }
        let places = options.parallel.saturating_add(options.queue).min(Semaphore::MAX_PERMITS);
        let budget = Budget::new(&model, &options)?;
        Ok(Self {
            model,
            fetcher: Fetcher::new(options.image_hosts.clone()),
            options,
            metrics: Metrics::new()?.into(),
            started: id::now(),
            store: Store::new(budget.store_bytes).into(),
            budget,
            groups: AtomicU64::new(0),
            preparing: Semaphore::new(places).into(),
        })
    }

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        &self.model.prompter().tokenizer
    }

    pub(crate) fn sees(&self) -> bool {
        self.model.prompter().image_reader().is_some()
    }

    pub(crate) fn check_alive(&self) -> Result<()> {
        if !self.model.is_alive() {
            return Err(Error::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the engine has failed; restart the server",
            ));
        }
        Ok(())
    }

    /// Refuses a route that is for another kind of model, and names the routes for this one.
    pub(crate) fn require(&self, task: Task) -> Result<()> {
        let prompter = self.model.prompter();
        prompter.require(task).map_err(|error| {
            let routes = Vec::from_iter(prompter.tasks().into_iter().map(route_for));
            Error::invalid(format!("{error}; use {}", routes.join(" or ")))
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

    /// Renders and encodes a conversation, however long.
    pub(crate) fn prepare_chat(&self, conversation: Conversation, cache_salt: &str) -> Result<PreparedChat> {
        self.require(Task::Generate)?;
        if self.model.prompter().template.is_none() {
            return Err(Error::invalid(
                "the model has no chat template; send plain text to /v1/completions, or start the server with --chat-template FILE",
            ));
        }
        let start = Instant::now();
        let fetch = |url: &str| self.fetcher.fetch(url, start);
        let mut access = ImageAccess::default();
        (access.fetch, access.cache_salt) = (&fetch, cache_salt);
        self.model.prepare_chat_with(conversation, access).map_err(|error| {
            match error.downcast_ref::<BadImage>() {
                Some(image) => Error::invalid(image).about(&image.name),
                None => Error::invalid(error),
            }
        })
    }

    /// Refuses megabytes of text that can't fit, from as small a part of it as shows that.
    pub(crate) fn check_size<'a>(&self, texts: impl Iterator<Item = &'a str> + Clone) -> Result<()> {
        /// Less than this is quick to count exactly.
        const QUICK_BYTES: usize = 512 << 10;
        const PART_BYTES: usize = 32 << 10;
        let total = texts.clone().map(str::len).sum::<usize>();
        let context = self.model.context();
        // Likewise, text of an ordinary size for the context is not worth counting twice.
        if total < QUICK_BYTES.max(context * 6) {
            return Ok(());
        }
        let (mut tokens, mut bytes) = (0, 0);
        for mut rest in texts {
            while !rest.is_empty() {
                let part;
                (part, rest) = rest.split_at(rest.floor_char_boundary(PART_BYTES));
                tokens += self.tokenizer().encode(part).map_err(Error::invalid)?.len();
                bytes += part.len();
                // The margin covers the tokens that cutting adds.
                if tokens > context + context / 8 {
                    return Err(Error::too_long(tokens * total / bytes, false, context));
                }
            }
        }
        Ok(())
    }

    /// A number for the replies to one request, which the engine treats as one caller's.
    pub(crate) fn fresh_group(&self) -> u64 {
        self.groups.fetch_add(1, Ordering::Relaxed)
    }

    pub(crate) fn capacity(&self) -> usize {
        self.options.parallel.saturating_add(self.options.queue)
    }
}

fn route_for(task: Task) -> &'static str {
    match task {
        Task::Embed => "/v1/embeddings",
        Task::Rerank => "/v1/rerank",
        _ => "/v1/chat/completions or /v1/completions",
    }
}
