//! The model that serves one request.

use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use celer::{BadImage, Conversation, HeldModel, ImageAccess, ListedModel, PreparedChat, Tokenizer};

use crate::error::{Error, Result};
use crate::record::Record;
use crate::shared::Shared;

/// The model stays loaded for as long as this lives.
pub(crate) struct Service {
    pub(crate) model: HeldModel,
    pub(crate) record: Arc<Record>,
    pub(crate) shared: Arc<Shared>,
}

impl Service {
    /// Waits until the model is loaded. Dropping the future withdraws the request for it.
    pub(crate) async fn of(model: &ListedModel, shared: Arc<Shared>, record: Arc<Record>) -> Result<Self> {
        record.facts().model = Some(model.name().to_owned());
        let asked = Instant::now();
        let held = shared.catalog.hold(model).wait_async().await;
        record.facts().load = Some(asked.elapsed());
        let model = held.map_err(|error| {
            Error::internal(error).with_code(StatusCode::SERVICE_UNAVAILABLE, "model_unavailable")
        })?;
        if let Some(reader) = model.prompter().image_reader() {
            let seeing = shared.catalog.loaded().iter().filter(|loaded| loaded.sees).count();
            // Each adapter has a cache of its own.
            reader.limit_cache(
                shared.budget.picture_cache_bytes / seeing.max(1) / (1 + model.adapters().count()),
            );
        }
        Ok(Self { model, record, shared })
    }

    /// The name that responses give the model.
    pub(crate) fn name(&self) -> &str {
        self.model.listed().name()
    }

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        &self.model.prompter().tokenizer
    }

    pub(crate) fn sees(&self) -> bool {
        self.model.prompter().image_reader().is_some()
    }

    pub(crate) fn check_alive(&self) -> Result<()> {
        if self.model.is_alive() { Ok(()) } else { Err(Error::engine_failed()) }
    }

    /// Renders and encodes a conversation, however long.
    pub(crate) fn prepare_chat(&self, conversation: Conversation, cache_salt: &str) -> Result<PreparedChat> {
        if self.model.prompter().template.is_none() {
            return Err(Error::invalid(
                "the model has no chat template; send plain text to /v1/completions, or start the server with --chat-template FILE",
            ));
        }
        let start = Instant::now();
        let fetch = |url: &str| self.shared.fetcher.fetch(url, start);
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
    pub(crate) fn check_size(&self, texts: &[&str]) -> Result<()> {
        let context = self.model.context();
        match self.model.prompter().tokens_if_far_past(texts, context).map_err(Error::invalid)? {
            Some(tokens) => Err(Error::too_long(tokens, false, context)),
            None => Ok(()),
        }
    }
}
