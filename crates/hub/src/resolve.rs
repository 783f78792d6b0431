//! From any way to write a model's name to the one way that the rest of this crate takes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::repo::{Repo, quote};
use crate::short_name::{Candidate, Match, ShortName};
use crate::{Hub, cache, ollama};

/// What a name stands for.
pub(crate) enum Named {
    Repo(Repo),
    /// A model in Ollama's store, by what follows `ollama:`.
    Ollama(String),
}

impl Hub {
    /// A model's full name, found without the network.
    ///
    /// | Given | Its full name |
    /// |---|---|
    /// | A path that exists | That path |
    /// | `owner/name`, `hf.co/owner/name` or the address of a model's page, cached or not | `owner/name[:TYPE][@revision]` |
    /// | `ollama:NAME[:TAG]` | `ollama:NAME:TAG` |
    /// | A name without its owner, or the first words of one, in any case | That of the one such model in the cache or in Ollama's store |
    pub fn resolve(&self, model: &Path) -> Result<PathBuf> {
        if model.exists() {
            return Ok(model.into());
        }
        Ok(match self.named(&model.to_string_lossy())? {
            Named::Repo(repo) => repo.to_string().into(),
            Named::Ollama(name) => self.ollama()?.full_name(&name)?.into(),
        })
    }

    /// For a model that is to be loaded, and that could have been a path.
    pub(crate) fn named(&self, given: &str) -> Result<Named> {
        let full_name = self.expand(given, Match::Start)?;
        if let Some(name) = full_name.strip_prefix(ollama::PREFIX) {
            return Ok(Named::Ollama(name.into()));
        }
        let is_file_name = |repo: &Repo| repo.tag.is_none() && given.ends_with(".gguf");
        let repo = self.repo(&full_name).ok().filter(|repo| !is_file_name(repo));
        repo.map(Named::Repo).with_context(|| {
            format!(
                "there is no model at {}; give a folder, a GGUF file, a name that `celer list` shows, or a \
                 Hugging Face name like owner/name to download",
                quote(given)
            )
        })
    }

    /// The repository to read or to download.
    pub(crate) fn repo(&self, name: &str) -> Result<Repo> {
        let mut repo: Repo = name.parse()?;
        // Ollama shows this tag on a name that was given with none.
        repo.tag.take_if(|tag| tag == ollama::USUAL_TAG);
        // The hub ignores case, so a name in another case is the cached repository and not a second one to download.
        let cached = self.cached_ids();
        if !cached.contains(&repo.id)
            && let Some(id) = cached.into_iter().find(|id| id.eq_ignore_ascii_case(&repo.id))
        {
            repo.id = id;
        }
        Ok(repo)
    }

    /// The full name for a short one. Any other comes back as it is.
    pub(crate) fn expand(&self, given: &str, needed: Match) -> Result<String> {
        let Some(short) = ShortName::new(given).filter(|_| !given.starts_with(ollama::PREFIX)) else {
            return Ok(given.into());
        };
        let mut candidates = self.ollama().map(|store| store.candidates(short.suffix())).unwrap_or_default();
        let tag = short.suffix().strip_prefix(':').filter(|&tag| tag != ollama::USUAL_TAG);
        for id in self.cached_ids() {
            // In `gemma3:4b`, the tag is Ollama's, and no GGUF type that a cached `gemma3` might be had in.
            if tag.is_none() || self.cache_root().is_ok_and(|root| cache::has_gguf(root, &id)) {
                let name = id.rsplit('/').next().unwrap_or_default();
                candidates.push(Candidate::new(name, format!("{id}{}", short.suffix())));
            }
        }
        Ok(short.choose(&candidates, needed)?.unwrap_or_else(|| given.into()))
    }

    /// A cache that can't be read is reported when a model is read from it.
    fn cached_ids(&self) -> Vec<String> {
        self.cache_root().and_then(cache::ids).unwrap_or_default()
    }

    pub(crate) fn ollama(&self) -> Result<ollama::Store<'_>> {
        self.settings
            .ollama
            .as_deref()
            .map(ollama::Store)
            .context("there is no home folder; set OLLAMA_MODELS")
    }
}
