//! Finds a model by its Hugging Face name, in the cache that the Python tools use or else on the hub. It also
//! finds the models in Ollama's store.
//!
//! ```no_run
//! use celer_hub::{Files, Hub};
//!
//! let hub = Hub::new(&celer_env_config::Settings::from_env().hub);
//! let folder = hub.fetch("HuggingFaceTB/SmolLM2-135M-Instruct", Files::Model)?;
//! # anyhow::Ok(())
//! ```

mod cache;
mod checksum;
mod client;
mod disk;
mod download;
mod files;
mod gguf;
mod ollama;
mod pipeline;
mod repo;
mod resolve;
mod retry;
mod short_name;
mod token;
mod transfer;
mod transport;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

pub use crate::cache::CachedModel;
use crate::cache::RepoCache;
use crate::client::{Client, Listing};
use crate::download::Download;
pub use crate::files::Files;
use crate::gguf::CachedGguf;
use crate::repo::Repo;
use crate::resolve::Named;
use crate::retry::Unavailable;
use crate::short_name::{Match, ShortName};
pub use transport::tls_config;

/// The hub and its local cache.
#[derive(Clone, Debug)]
pub struct Hub {
    settings: celer_env_config::Hub,
    check_config: ConfigCheck,
    first_retry_delay: Duration,
}

/// Where a model is on the disk.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Located {
    /// Its folder, or its one file.
    pub path: PathBuf,
    /// The `mmproj` file that was published with a GGUF file.
    pub projector: Option<PathBuf>,
    /// The JSON file in which Ollama keeps its sampling defaults.
    pub parameters: Option<PathBuf>,
    /// What was chosen where the name left a choice.
    choice: Option<String>,
}

impl Located {
    /// Logs what was chosen, if the name left a choice. Whoever locates a model several times calls this once.
    pub fn note_choice(&self) {
        if let Some(choice) = &self.choice {
            tracing::info!("using {choice}");
        }
    }

    /// Records the model that a partial name has led to.
    fn named_by(self, given: &str, full_name: &str) -> Self {
        let is_partial = ShortName::new(given).is_some_and(|short| !short.is_all_of(full_name));
        Self { choice: self.choice.or(is_partial.then(|| full_name.into())), ..self }
    }

    /// Records the GGUF file that a name with no type has led to.
    fn in_repo(self, repo: &Repo) -> Self {
        let file = self.path.file_name().filter(|_| repo.tag.is_none() && self.path.is_file());
        let choice = file.map(|file| format!("{}; name another type as in {}:Q8_0", file.display(), repo.id));
        Self { choice, ..self }
    }
}

impl From<PathBuf> for Located {
    fn from(path: PathBuf) -> Self {
        Self { path, projector: None, parameters: None, choice: None }
    }
}

/// Judges a model by the config file at this path.
pub type ConfigCheck = fn(&Path) -> Result<()>;

impl Hub {
    pub fn new(settings: &celer_env_config::Hub) -> Self {
        Self { settings: settings.clone(), check_config: |_| Ok(()), first_retry_delay: retry::FIRST_DELAY }
    }

    /// Downloads a model's weights only if its config passes this check.
    pub fn with_config_check(self, check_config: ConfigCheck) -> Self {
        Self { check_config, ..self }
    }

    /// Sets the wait before a request is first tried again. Each later wait is twice the one before.
    pub fn with_first_retry_delay(self, first_retry_delay: Duration) -> Self {
        Self { first_retry_delay, ..self }
    }

    /// The folder or the GGUF file of a model, by any name that [`resolve`](Self::resolve) takes.
    ///
    /// A path that exists comes back as it is. The network is used only if the cache lacks the files.
    pub fn fetch(&self, model: impl AsRef<Path>, files: Files) -> Result<PathBuf> {
        Ok(self.locate(model, files).inspect(Located::note_choice)?.path)
    }

    /// Like [`fetch`](Self::fetch), with the other files that go with a GGUF file.
    pub fn locate(&self, model: impl AsRef<Path>, files: Files) -> Result<Located> {
        let path = model.as_ref();
        if path.exists() {
            return Ok(path.to_owned().into());
        }
        let given = path.to_string_lossy();
        let repo = match self.named(&given)? {
            Named::Ollama(name) => {
                let located = self.ollama()?.locate(&name)?;
                return Ok(located.named_by(&given, &format!("{}{name}", ollama::PREFIX)));
            }
            Named::Repo(repo) => repo,
        };
        let located = match self.cached_gguf(&repo, files)? {
            Some(cached) if !cached.is_in_doubt || self.settings.offline => Ok(cached.located),
            Some(cached) => self.download_or(&repo, files, || Ok(cached.located)),
            None => self.locate_folder(&repo, files),
        };
        Ok(located?.in_repo(&repo).named_by(&given, &repo.id))
    }

    /// What is downloaded may yet turn out to be a GGUF file.
    fn locate_folder(&self, repo: &Repo, files: Files) -> Result<Located> {
        let cached = self.cached(repo, files);
        let in_doubt = if cached.is_ok() { self.file_in_doubt(repo, files)? } else { None };
        if cached.is_ok() && in_doubt.is_none() || self.settings.offline {
            return cached.map(Located::from).map_err(while_offline);
        }
        let client = self.client(repo)?;
        match (client.list(), in_doubt) {
            (Err(error), Some(name)) if error.is::<Unavailable>() => Err(error.context(format!(
                "the cached copy of {repo} may lack its {name}; set HF_HUB_OFFLINE=1 to use it as it is"
            ))),
            (listing, _) => self.download(&client, listing?, files),
        }
    }

    /// Downloads a model, or brings its cached copy up to date, and returns its folder or its GGUF file. Every file is
    /// checked, and a damaged one is fetched again. Without the hub, a cached copy that is intact will do.
    pub fn pull(&self, given: &str) -> Result<PathBuf> {
        let model = self.expand(given, Match::Start)?;
        ensure!(
            !model.starts_with(ollama::PREFIX),
            "celer only reads Ollama's store; use `ollama pull` to add to it"
        );
        let repo = self.repo(&model)?;
        let located = if self.settings.offline {
            self.cached_and_intact(&repo).map_err(while_offline)
        } else if self.cached_gguf(&repo, Files::Model)?.is_some() || self.cached(&repo, Files::Model).is_ok()
        {
            self.download_or(&repo, Files::Model, || self.cached_and_intact(&repo))
        } else {
            let client = self.client(&repo)?;
            self.download(&client, client.list()?, Files::Model)
        };
        let located = located?.in_repo(&repo).named_by(given, &repo.id);
        located.note_choice();
        Ok(located.path)
    }

    /// Every model in the cache by name, and then those in Ollama's store.
    pub fn list(&self) -> Result<Vec<CachedModel>> {
        let mut models = cache::list(self.cache_root()?)?;
        match self.ollama().ok().map(|store| store.list()) {
            Some(Ok(ollamas)) => models.extend(ollamas),
            Some(Err(error)) => tracing::warn!("{error:#}"),
            None => {}
        }
        Ok(models)
    }

    /// Deletes a model from the cache, or only one revision or one GGUF file if it names one. Returns the bytes freed.
    ///
    /// A short name must be the model's whole name, so that nothing is deleted on a guess.
    pub fn remove(&self, model: &str) -> Result<u64> {
        let model = self.expand(model, Match::Whole)?;
        ensure!(
            !model.starts_with(ollama::PREFIX),
            "celer only reads Ollama's store; use `ollama rm` to delete from it"
        );
        let (repo, root): (Repo, _) = (model.parse()?, self.cache_root()?);
        let cache = RepoCache::new(root, &repo);
        let freed = match (&repo.tag, repo.revision.as_deref()) {
            (Some(tag), revision) => cache.remove_gguf(tag, revision),
            (None, Some(revision)) => cache.remove_revision(revision),
            (None, None) => cache.remove_all(),
        };
        let freed = freed.with_context(|| format!("cannot remove {repo} from {}", root.display()))?;
        freed.with_context(|| format!("{repo} is not in the cache at {}", root.display()))
    }

    /// The GGUF file that the name stands for, if the cache has it. Without a type, a whole model of another format
    /// comes first.
    fn cached_gguf(&self, repo: &Repo, files: Files) -> Result<Option<CachedGguf>> {
        let cached = RepoCache::new(self.cache_root()?, repo).gguf(repo, files);
        Ok(cached.filter(|_| self.cached(repo, Files::Model).is_err()))
    }

    /// The revision's snapshot, if it has these files. The error says what it lacks.
    fn cached(&self, repo: &Repo, files: Files) -> Result<PathBuf> {
        let root = self.cache_root()?;
        let cache = RepoCache::new(root, repo);
        let snapshot = cache.commit(repo.revision()).map(|commit| cache.snapshot(&commit));
        let Some(snapshot) = snapshot.filter(|folder| folder.is_dir() && repo.tag.is_none()) else {
            bail!("{repo} is neither a folder nor in the cache at {}", root.display());
        };
        match files.lacking(&snapshot) {
            Some(part) => bail!("the cached copy of {repo} lacks {part}"),
            None => Ok(snapshot),
        }
    }

    /// One of the job's optional files that the cache neither has, nor knows the revision to be without.
    fn file_in_doubt(&self, repo: &Repo, files: Files) -> Result<Option<&'static str>> {
        let cache = RepoCache::new(self.cache_root()?, repo);
        let commit = cache.commit(repo.revision()).unwrap_or_default();
        let is_known =
            |name| cache.snapshot(&commit).join(name).exists() || cache.absence_mark(&commit, name).exists();
        Ok(files.optional().iter().copied().find(|name| !is_known(name)))
    }

    fn cached_and_intact(&self, repo: &Repo) -> Result<Located> {
        if let Some(CachedGguf { located, .. }) = self.cached_gguf(repo, Files::Model)? {
            return located.check_gguf(repo).map(|()| located);
        }
        let snapshot = self.cached(repo, Files::Model)?;
        let damaged = RepoCache::damaged_file(&snapshot);
        match damaged.with_context(|| format!("cannot read {}", snapshot.display()))? {
            Some(name) => bail!("the cached copy of {repo} has a damaged {name}"),
            None => Ok(snapshot.into()),
        }
    }

    fn client<'a>(&'a self, repo: &'a Repo) -> Result<Client<'a>> {
        Client::new(&self.settings, repo, self.first_retry_delay)
    }

    /// Makes do with the `cached` copy if the hub can't be reached.
    fn download_or(
        &self,
        repo: &Repo,
        files: Files,
        cached: impl FnOnce() -> Result<Located>,
    ) -> Result<Located> {
        let client = self.client(repo)?;
        match client.list() {
            Err(error) if error.is::<Unavailable>() => {
                tracing::warn!("{error}");
                cached().inspect(|_| {
                    tracing::warn!("using the cached copy of {repo}, which may not be the latest")
                })
            }
            listing => self.download(&client, listing?, files),
        }
    }

    fn download(&self, client: &Client, listing: Listing, files: Files) -> Result<Located> {
        let cache = &RepoCache::new(self.cache_root()?, client.repo);
        let reuse_shared_blobs = self.settings.reuse_shared_blobs;
        let download = Download { client, cache, commit: &listing.commit, reuse_shared_blobs };
        if client.repo.tag.is_some() || gguf::names::is_only_gguf(&listing.names) {
            return download.run_for_gguf(&listing.names, files);
        }
        download.run(&listing.names, files, self.check_config).map(Located::from)
    }

    fn cache_root(&self) -> Result<&Path> {
        self.settings.cache.as_deref().context("there is no home folder to cache models in; set HF_HOME")
    }
}

fn while_offline(error: anyhow::Error) -> anyhow::Error {
    anyhow!("{error:#}, and HF_HUB_OFFLINE is set; unset it to download the model")
}
