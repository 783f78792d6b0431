//! What a catalog knows of one model.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::Result;

use super::{ChatDetails, Description};
use crate::{LoadOptions, Model};

pub(super) struct Entry {
    /// It goes by the first.
    pub(super) names: Vec<String>,
    pub(super) adapters: Vec<String>,
    pub(super) description: Description,
    pub(super) source: Source,
    /// Its KV cache, if the catalog's models can all stay in memory together.
    pub(super) planned_cache: Option<u64>,
    details: OnceLock<ChatDetails>,
}

pub(super) enum Source {
    Files {
        model: PathBuf,
        options: Box<LoadOptions>,
    },
    /// It came loaded, and could not be loaded again.
    Running(Model),
}

impl Entry {
    /// From here on the model is only looked for in the cache.
    pub(super) fn of_files(
        names: Vec<String>,
        description: Description,
        model: PathBuf,
        mut options: LoadOptions,
    ) -> Self {
        options.settings.hub.offline = true;
        let adapters = options.adapters.iter().map(|(name, _)| name.clone()).collect();
        let source = Source::Files { model, options: options.into() };
        Self { names, adapters, description, source, planned_cache: None, details: OnceLock::new() }
    }

    pub(super) fn of_running(model: &Model, names: Vec<String>) -> Self {
        Self {
            names,
            adapters: model.adapters().map(str::to_owned).collect(),
            description: Description::of_running(model),
            source: Source::Running(model.clone()),
            planned_cache: None,
            details: OnceLock::new(),
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.names[0]
    }
}

/// A model of a [`Catalog`](super::Catalog), or one of its named adapters. It may not be loaded.
#[derive(Clone)]
pub struct ListedModel {
    pub(super) entry: Arc<Entry>,
    pub(super) adapter: Option<String>,
}

impl ListedModel {
    pub(super) fn of(entry: &Arc<Entry>) -> Self {
        Self { entry: entry.clone(), adapter: None }
    }

    pub(super) fn with_adapters(entry: &Arc<Entry>) -> impl Iterator<Item = Self> {
        let adapters = entry.adapters.iter().cloned().map(Some);
        [None].into_iter().chain(adapters).map(|adapter| Self { entry: entry.clone(), adapter })
    }

    pub fn name(&self) -> &str {
        &self.names()[0]
    }

    /// The name of the model whose weights it runs on. It differs from its own only for an adapter.
    pub fn base_name(&self) -> &str {
        self.entry.name()
    }

    pub fn is_adapter(&self) -> bool {
        self.adapter.is_some()
    }

    pub fn description(&self) -> &Description {
        &self.entry.description
    }

    /// What its tokenizer and its template show. The first call reads them, which can take a second.
    pub fn chat_details(&self) -> Result<&ChatDetails> {
        if let Some(details) = self.entry.details.get() {
            return Ok(details);
        }
        let details = match &self.entry.source {
            Source::Files { model, options } => ChatDetails::read(model, options)?,
            Source::Running(model) => ChatDetails::of(model.prompter()),
        };
        Ok(self.entry.details.get_or_init(|| details))
    }

    pub(super) fn names(&self) -> &[String] {
        self.adapter.as_ref().map_or(&self.entry.names, std::slice::from_ref)
    }
}
