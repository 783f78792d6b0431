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
mod client;
mod download;
mod files;
mod repo;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

pub use crate::cache::CachedModel;
use crate::cache::RepoCache;
use crate::client::Client;
pub use crate::files::Files;
use crate::repo::Repo;

/// The hub and its local cache.
#[derive(Clone, Debug)]
pub struct Hub {
    settings: celer_env_config::Hub,
    check_config: ConfigCheck,
}

/// Judges a model by the config file at this path.
pub type ConfigCheck = fn(&Path) -> Result<()>;

impl Hub {
    pub fn new(settings: &celer_env_config::Hub) -> Self {
        Self { settings: settings.clone(), check_config: |_| Ok(()) }
    }

    /// Downloads a model's weights only if its config passes this check.
    pub fn with_config_check(self, check_config: ConfigCheck) -> Self {
        Self { check_config, ..self }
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
            bail!("there is no model at {path:?}; give a folder, or a Hugging Face name like owner/name");
        };
        let cache = RepoCache::new(self.cache_root()?, &repo);
        let commit = cache.commit(repo.revision());
        let snapshot =
            commit.as_deref().map(|commit| cache.snapshot(commit)).filter(|folder| folder.is_dir());
        let lacks = match snapshot.map(|folder| (files.lacking(&folder), folder)) {
            Some((None, folder)) => return Ok(folder),
            Some((Some(part), _)) => format!("the cached copy of {repo} lacks {part}"),
            None => {
                format!("{repo} is neither a folder nor in the cache at {}", self.cache_root()?.display())
            }
        };
        ensure!(!self.settings.offline, "{lacks}, and HF_HUB_OFFLINE is set; unset it to download the model");
        download::fetch(&Client::new(&self.settings, &repo)?, &cache, files, self.check_config)
    }

    /// Downloads a model, or brings its cached copy up to date, and returns its folder.
    pub fn pull(&self, model: &str) -> Result<PathBuf> {
        let repo: Repo = model.parse()?;
        ensure!(!self.settings.offline, "cannot download {repo} while HF_HUB_OFFLINE is set; unset it");
        let cache = RepoCache::new(self.cache_root()?, &repo);
        download::fetch(&Client::new(&self.settings, &repo)?, &cache, Files::Model, self.check_config)
    }

    /// Every model in the cache, by name.
    pub fn list(&self) -> Result<Vec<CachedModel>> {
        cache::list(self.cache_root()?)
    }

    /// Deletes a model from the cache, or only one revision if it names one. Returns the bytes freed.
    pub fn remove(&self, model: &str) -> Result<u64> {
        let (repo, root): (Repo, _) = (model.parse()?, self.cache_root()?);
        let freed = RepoCache::new(root, &repo).remove(repo.revision.as_deref());
        let freed = freed.with_context(|| format!("cannot remove {repo} from {}", root.display()))?;
        freed.with_context(|| format!("{repo} is not in the cache at {}", root.display()))
    }

    fn cache_root(&self) -> Result<&Path> {
        self.settings.cache.as_deref().context("there is no home folder to cache models in; set HF_HOME")
    }
}
