//! Finds a model by its Hugging Face name, in the cache that the Python tools use or else on the hub.
//!
//! ```no_run
//! use celer_hub::{Files, Hub};
//!
//! let hub = Hub::new(&celer_env_config::Settings::from_env().hub);
//! let folder = hub.resolve("HuggingFaceTB/SmolLM2-135M-Instruct", Files::Model)?;
//! # anyhow::Ok(())
//! ```

mod cache;
mod checksum;
mod client;
mod disk;
mod download;
mod files;
mod pipeline;
mod repo;
mod retry;
mod token;
mod transfer;
mod transport;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

pub use crate::cache::CachedModel;
use crate::cache::RepoCache;
use crate::client::{Client, Listing};
use crate::download::Download;
pub use crate::files::Files;
use crate::repo::Repo;
use crate::retry::Unavailable;
pub use transport::tls_config;

/// The hub and its local cache.
#[derive(Clone, Debug)]
pub struct Hub {
    settings: celer_env_config::Hub,
    check_config: ConfigCheck,
    first_retry_delay: Duration,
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

    /// The folder of a model given as a path or as `owner/name[@revision]`.
    ///
    /// A path that exists comes back as it is. The network is used only if the cache lacks the files.
    pub fn resolve(&self, model: impl AsRef<Path>, files: Files) -> Result<PathBuf> {
        let path = model.as_ref();
        if path.exists() {
            return Ok(path.to_owned());
        }
        let Some(repo) = path.to_str().and_then(|name| name.parse::<Repo>().ok()) else {
            let given = repo::quote(&path.to_string_lossy());
            bail!("there is no model at {given}; give a folder, or a Hugging Face name like owner/name");
        };
        let cached = self.cached(&repo, files);
        let in_doubt = if cached.is_ok() { self.file_in_doubt(&repo, files)? } else { None };
        if cached.is_ok() && in_doubt.is_none() || self.settings.offline {
            return cached.map_err(while_offline);
        }
        let client = self.client(&repo)?;
        match (client.list(), in_doubt) {
            (Err(error), Some(name)) if error.is::<Unavailable>() => Err(error.context(format!(
                "the cached copy of {repo} may lack its {name}; set HF_HUB_OFFLINE=1 to use it as it is"
            ))),
            (listing, _) => self.download(&client, listing?, files),
        }
    }

    /// Downloads a model, or brings its cached copy up to date, and returns its folder. Every file is checked,
    /// and a damaged one is fetched again. Without the hub, a cached copy that is intact will do.
    pub fn pull(&self, model: &str) -> Result<PathBuf> {
        let repo: Repo = model.parse()?;
        if self.settings.offline {
            return self.cached_and_intact(&repo).map_err(while_offline);
        }
        let client = self.client(&repo)?;
        match client.list() {
            Err(error) if error.is::<Unavailable>() && self.cached(&repo, Files::Model).is_ok() => {
                tracing::warn!("{error}");
                let folder = self.cached_and_intact(&repo)?;
                tracing::warn!("using the cached copy of {repo}, which may not be the latest");
                Ok(folder)
            }
            listing => self.download(&client, listing?, Files::Model),
        }
    }

    /// Every model in the cache, by name.
    pub fn list(&self) -> Result<Vec<CachedModel>> {
        cache::list(self.cache_root()?)
    }

    /// Deletes a model from the cache, or only one revision if it names one. Returns the bytes freed.
    pub fn remove(&self, model: &str) -> Result<u64> {
        let (repo, root): (Repo, _) = (model.parse()?, self.cache_root()?);
        let cache = RepoCache::new(root, &repo);
        let freed = match &repo.revision {
            Some(revision) => cache.remove_revision(revision),
            None => cache.remove_all(),
        };
        let freed = freed.with_context(|| format!("cannot remove {repo} from {}", root.display()))?;
        freed.with_context(|| format!("{repo} is not in the cache at {}", root.display()))
    }

    /// The revision's snapshot, if it has these files. The error says what it lacks.
    fn cached(&self, repo: &Repo, files: Files) -> Result<PathBuf> {
        let root = self.cache_root()?;
        let cache = RepoCache::new(root, repo);
        let snapshot = cache.commit(repo.revision()).map(|commit| cache.snapshot(&commit));
        let Some(snapshot) = snapshot.filter(|folder| folder.is_dir()) else {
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

    fn cached_and_intact(&self, repo: &Repo) -> Result<PathBuf> {
        let snapshot = self.cached(repo, Files::Model)?;
        let damaged = RepoCache::damaged_file(&snapshot);
        match damaged.with_context(|| format!("cannot read {}", snapshot.display()))? {
            Some(name) => bail!("the cached copy of {repo} has a damaged {name}"),
            None => Ok(snapshot),
        }
    }

    fn client<'a>(&'a self, repo: &'a Repo) -> Result<Client<'a>> {
        Client::new(&self.settings, repo, self.first_retry_delay)
    }

    fn download(&self, client: &Client, listing: Listing, files: Files) -> Result<PathBuf> {
        let cache = &RepoCache::new(self.cache_root()?, client.repo);
        let reuse_shared_blobs = self.settings.reuse_shared_blobs;
        let download = Download { client, cache, commit: &listing.commit, reuse_shared_blobs };
        download.run(&listing.names, files, self.check_config)
    }

    fn cache_root(&self) -> Result<&Path> {
        self.settings.cache.as_deref().context("there is no home folder to cache models in; set HF_HOME")
    }
}

fn while_offline(error: anyhow::Error) -> anyhow::Error {
    anyhow!("{error:#}, and HF_HUB_OFFLINE is set; unset it to download the model")
}
