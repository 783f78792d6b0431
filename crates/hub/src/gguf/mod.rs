//! A model that the hub has as GGUF. Only the one file that was asked for is fetched.

pub(crate) mod names;

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::cache::RepoCache;
use crate::download::Download;
use crate::files::{Files, Names};
use crate::repo::Repo;
use crate::{Located, disk};

/// A file that the cache has, with all its parts.
pub(crate) struct CachedGguf {
    pub(crate) located: Located,
    /// Whether the hub might have a better choice, or a vision tower that the job wants.
    pub(crate) is_in_doubt: bool,
}

impl RepoCache {
    pub(crate) fn gguf(&self, repo: &Repo, files: Files) -> Option<CachedGguf> {
        let commit = self.commit(repo.revision())?;
        let snapshot = self.snapshot(&commit);
        let whole = whole_files(&snapshot);
        let model = names::choose(&whole, repo.tag.as_deref())?;
        let located = located(&snapshot, &whole, model);
        let mut rivals = if repo.tag.is_none() { names::rivals(model) } else { Vec::new() };
        rivals.extend((files == Files::Vision && located.projector.is_none()).then(names::any_projector));
        let is_in_doubt = rivals.iter().any(|name| !self.absence_mark(&commit, name).exists());
        Some(CachedGguf { located, is_in_doubt })
    }
}

impl Download<'_> {
    /// Fetches the model's file, and its vision tower's if the job is to see.
    pub(crate) fn run_for_gguf(&self, listed: &Names, files: Files) -> Result<Located> {
        let repo = self.client.repo;
        let model = names::require(listed, repo)?;
        let projector = names::projector(listed);
        // A vision tower that is there already is kept up to date.
        let has_projector =
            self.cache.gguf(repo, files).is_some_and(|cached| cached.located.projector.is_some());
        let wanted = projector.filter(|_| files == Files::Vision || has_projector).into_iter().chain([model]);
        let parts = Vec::from_iter(wanted.flat_map(names::parts));
        for part in &parts {
            ensure!(listed.contains(part), "{} lacks the part {part}", repo.id);
        }
        self.fetch_and_link(&self.describe(parts)?)?;

        let usual = names::choose(listed, None).filter(|_| names::is_only_gguf(listed));
        let mut absent = usual.map(names::rivals).unwrap_or_default();
        absent.extend(projector.is_none().then(names::any_projector));
        self.finish(absent.iter().map(String::as_str), listed)?;
        let snapshot = self.cache.snapshot(self.commit);
        Ok(located(&snapshot, &whole_files(&snapshot), model))
    }
}

impl Located {
    /// Fails if one of its files does not match the checksum in its blob's name.
    pub(crate) fn check_gguf(&self, repo: &Repo) -> Result<()> {
        for first in self.projector.iter().chain([&self.path]) {
            for part in names::parts(disk::name_of(first).context("a cached file has no name")?) {
                let is_intact = RepoCache::matches_its_blob(&first.with_file_name(&part));
                ensure!(is_intact, "the cached copy of {repo} has a damaged {part}");
            }
        }
        Ok(())
    }
}

/// The names in a snapshot, without those of split files that lack a part.
pub(crate) fn whole_files(snapshot: &Path) -> Names {
    let mut present = disk::names_under(snapshot).unwrap_or_default();
    present.retain(|name| names::parts(name).iter().all(|part| snapshot.join(part).is_file()));
    present
}

fn located(snapshot: &Path, whole: &Names, model: &str) -> Located {
    let projector = names::projector(whole).map(|name| snapshot.join(name));
    Located { projector, ..snapshot.join(model).into() }
}
