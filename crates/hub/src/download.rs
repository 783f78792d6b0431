//! Brings a snapshot up to date. What the cache holds is checked, and files are linked only when all are there.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{DecimalBytes, HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::ConfigCheck;
use crate::cache::RepoCache;
use crate::checksum::is_intact;
use crate::client::{Client, RemoteFile};
use crate::disk;
use crate::files::{self, Files};
use crate::pipeline;
use crate::repo::is_plain;
use crate::transfer::Transfer;

const CONNECTIONS: usize = 4;
/// The hub serves a larger file only through Xet's own protocol.
const MAX_HTTP_BYTES: u64 = 50_000_000_000;
const BAR: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

pub(crate) struct Download<'a> {
    pub(crate) client: &'a Client<'a>,
    pub(crate) cache: &'a RepoCache,
    pub(crate) commit: &'a str,
    pub(crate) reuse_shared_blobs: bool,
}

impl Download<'_> {
    /// Fetches those of the listed files that the job needs and that the cache lacks or holds damaged.
    pub(crate) fn run(
        &self,
        listed: &files::Names,
        files: Files,
        check_config: ConfigCheck,
    ) -> Result<PathBuf> {
        let repo = self.client.repo;
        files.check(&repo.id, listed)?;
        let mut wanted = self.describe(files.small(listed))?;
        if let Some(modules) =
            wanted.iter().find(|file| file.name == pipeline::MODULES && files.needs_config())
        {
            let steps = pipeline::step_files(&self.fetch_one(modules)?, files >= Files::Weights);
            let steps = steps.intersection(listed).filter(|name| name.split('/').all(is_plain));
            wanted.splice(..0, self.describe(steps.cloned().collect())?);
        }
        if files >= Files::Weights {
            let fetch_first =
                |name| wanted.iter().find(|file| file.name == name).map(|file| self.fetch_one(file));
            if let Some(config) = fetch_first(files::CONFIG) {
                check_config(&config?)
                    .with_context(|| format!("{repo} can't run, so its weights were not downloaded"))?;
            }
            let index = fetch_first(files::INDEX).transpose()?;
            wanted.extend(self.describe(files::weights(listed, index.as_deref()).into_iter().collect())?);
        }
        self.fetch_and_link(&wanted)?;
        let looked_for =
            files.needs_config().then_some(&pipeline::MODULES).into_iter().chain(files.optional());
        self.finish(looked_for.copied(), listed)?;
        Ok(self.cache.snapshot(self.commit))
    }

    /// The files appear in the snapshot in their order, once all are there.
    pub(crate) fn fetch_and_link(&self, wanted: &[RemoteFile]) -> Result<()> {
        let copies = in_parallel(wanted, |file| Ok(self.intact_copy(file)))?;
        let mut missing = Vec::new();
        let mut unlinked = Vec::new();
        for (file, copy) in wanted.iter().zip(copies) {
            if copy.is_none() {
                missing.push(file);
            }
            if copy != Some(self.entry(file)) {
                unlinked.push(file);
            }
        }
        self.fetch_all(missing.into_iter())?;

        let link = |file: &RemoteFile| self.cache.link(self.commit, &file.name, &file.etag);
        unlinked.into_iter().try_for_each(link).map_err(|error| self.cache.write_error(&error))
    }

    /// Notes which of the files that were looked for the repository lacks, and points the revision to this commit.
    pub(crate) fn finish<'n>(
        &self,
        looked_for: impl Iterator<Item = &'n str>,
        listed: &files::Names,
    ) -> Result<()> {
        let Self { cache, commit, client, .. } = self;
        looked_for
            .filter(|&name| !listed.contains(name))
            .try_for_each(|name| cache.note_absent(commit, name))
            .and_then(|()| cache.set_commit(client.repo.revision(), commit))
            .map_err(|error| cache.write_error(&error))
    }

    pub(crate) fn describe(&self, names: Vec<String>) -> Result<Vec<RemoteFile>> {
        in_parallel(&names, |name| self.client.describe(self.commit, name))
    }

    /// The file's place in the snapshot.
    fn entry(&self, file: &RemoteFile) -> PathBuf {
        self.cache.snapshot(self.commit).join(&file.name)
    }

    /// Where the cache has the right bytes: at the snapshot's entry, or else at the blob.
    fn intact_copy(&self, file: &RemoteFile) -> Option<PathBuf> {
        // A cache that was copied without its links has the files in the snapshot itself.
        let entry = self.entry(file);
        let blob = self.cache.blob(&file.etag);
        if is_intact(&entry, &file.etag, file.size) {
            return Some(entry);
        }
        if entry.exists() {
            tracing::warn!("the cached {} differs from the hub's, so it will be replaced", file.name);
        }
        let has_blob = !disk::is_same(&entry, &blob) && is_intact(&blob, &file.etag, file.size);
        (has_blob || self.reuse_shared_blobs && self.cache.link_shared_blob(file)).then_some(blob)
    }

    /// Returns where the file can be read.
    fn fetch_one(&self, file: &RemoteFile) -> Result<PathBuf> {
        let entry = self.entry(file);
        if is_intact(&entry, &file.etag, file.size) {
            return Ok(entry);
        }
        self.check_size(file)?;
        self.transfer(file, &ProgressBar::hidden())?;
        Ok(self.cache.blob(&file.etag))
    }

    fn fetch_all<'f>(&self, files: impl Iterator<Item = &'f RemoteFile>) -> Result<()> {
        let by_blob: BTreeMap<_, _> = files.map(|file| (&file.etag, file)).collect();
        let files: Vec<_> = by_blob.into_values().collect();
        if files.is_empty() {
            return Ok(());
        }
        files.iter().try_for_each(|file| self.check_size(file))?;
        let begun = |file: &RemoteFile| disk::own_size(&self.cache.partial_blob(&file.etag)).unwrap_or(0);
        let needed = files.iter().map(|file| file.size.saturating_sub(begun(file))).sum();
        self.check_room(needed)?;
        tracing::info!("downloading {} ({})", self.client.repo, HumanBytes(needed));
        let bar = ProgressBar::new(needed)
            .with_style(ProgressStyle::with_template(BAR)?)
            .with_message(self.client.repo.to_string())
            .with_finish(ProgressFinish::AndClear);
        in_parallel(&files, |file| self.transfer(file, &bar)).map(drop)
    }

    fn transfer(&self, file: &RemoteFile, bar: &ProgressBar) -> Result<()> {
        Transfer { client: self.client, cache: self.cache, commit: self.commit, file, bar }.run()
    }

    fn check_size(&self, file: &RemoteFile) -> Result<()> {
        if file.size <= MAX_HTTP_BYTES {
            return Ok(());
        }
        let repo = self.client.repo;
        let revision = repo.revision.as_ref().map_or(String::new(), |name| format!(" --revision {name}"));
        let alone = if file.name.ends_with(".gguf") { format!(" {}", file.name) } else { String::new() };
        bail!(
            "{} of {repo} is {}, and the hub serves a file over 50 GB only through Xet, which celer does not use; \
             run `pip install huggingface_hub hf_xet` and `hf download {}{alone}{revision}`, and celer will find it in the cache",
            file.name,
            DecimalBytes(file.size),
            repo.id
        )
    }

    fn check_room(&self, needed: u64) -> Result<()> {
        let disk = self.cache.folder.ancestors().find_map(|folder| fs4::statvfs(folder).ok());
        // Some network file systems report no room at all, whatever they have.
        let Some(disk) = disk.filter(|disk| disk.total_space() > 0) else { return Ok(()) };
        ensure!(
            needed <= disk.available_space(),
            "{} needs {} but the disk of {} has {} free; free some space or set HF_HOME to another disk",
            self.client.repo,
            HumanBytes(needed),
            self.cache.folder.display(),
            HumanBytes(disk.available_space())
        );
        Ok(())
    }
}

/// Maps the items in order on a few threads. After a failure no more are started, and cancelling the caller cancels them all.
fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let mut results: Vec<Option<Result<R>>> = items.iter().map(|_| None).collect();
    let queue = Mutex::new(items.iter().zip(&mut results));
    let cancellation = celer_allowance::cancellation();
    let work = |item| celer_allowance::within(usize::MAX, &cancellation, || work(item))?;
    std::thread::scope(|scope| {
        for _ in 0..CONNECTIONS.min(items.len()) {
            scope.spawn(|| {
                while let Some((item, slot)) = queue.lock().ok().and_then(|mut queue| queue.next()) {
                    if slot.insert(work(item)).is_err()
                        && let Ok(mut queue) = queue.lock()
                    {
                        queue.by_ref().for_each(drop);
                    }
                }
            });
        }
    });
    results.into_iter().flatten().collect()
}
