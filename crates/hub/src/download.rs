//! Downloads a snapshot. Blobs are resumed and checked, and are linked only when all have arrived.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use ring::digest;

use crate::ConfigCheck;
use crate::cache::RepoCache;
use crate::client::{Client, RemoteFile};
use crate::files::{self, Files};

const CONNECTIONS: usize = 4;
/// How many times in a row a connection may break with nothing gained.
const ATTEMPTS: usize = 3;
const CHUNK_BYTES: usize = 1 << 20;
const BAR: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

/// Fetches what the cache lacks of the repository's current commit, and returns its snapshot.
pub(crate) fn fetch(
    client: &Client,
    cache: &RepoCache,
    files: Files,
    check_config: ConfigCheck,
) -> Result<PathBuf> {
    let (commit, listed) = client.list()?;
    files.check(&client.repo.id, &listed)?;
    let describe = |names: Vec<String>| in_parallel(&names, |name| client.describe(&commit, name));

    let mut wanted = describe(files.small(&listed))?;
    if files == Files::Model {
        for config in wanted.iter().filter(|file| file.name == "config.json") {
            Transfer { client, cache, bar: ProgressBar::hidden() }.blob(config)?;
            check_config(&cache.blob(&config.etag))
                .with_context(|| format!("{} can't run, so its weights were not downloaded", client.repo))?;
        }
        let index = wanted.iter().find(|file| file.name == files::INDEX);
        if let Some(index) = index {
            Transfer { client, cache, bar: ProgressBar::hidden() }.blob(index)?;
        }
        let index = index.map(|index| cache.blob(&index.etag));
        wanted.extend(describe(files::weights(&listed, index.as_deref()).into_iter().collect())?);
    }
    // A cache that was copied without its links has the files in the snapshot itself.
    wanted.retain(|file| size_of(&cache.snapshot(&commit).join(&file.name)) != Some(file.size));
    download_all(client, cache, &wanted)?;

    let linked = wanted.iter().try_for_each(|file| cache.link(&commit, &file.name, &file.etag));
    linked
        .and_then(|()| cache.set_commit(client.repo.revision(), &commit))
        .map_err(|e| disk_error(cache, &e))?;
    Ok(cache.snapshot(&commit))
}

fn download_all(client: &Client, cache: &RepoCache, files: &[RemoteFile]) -> Result<()> {
    let missing = files.iter().filter(|file| size_of(&cache.blob(&file.etag)) != Some(file.size));
    let missing: Vec<_> =
        missing.map(|file| (&file.etag, file)).collect::<BTreeMap<_, _>>().into_values().collect();
    if missing.is_empty() {
        return Ok(());
    }
    let left = |file: &&RemoteFile| file.size.saturating_sub(size_of(&partial(cache, file)).unwrap_or(0));
    let needed = missing.iter().map(left).fold(0, u64::saturating_add);
    // Some network file systems report no room at all, whatever they have.
    let free = cache.folder.ancestors().find_map(|folder| fs4::statvfs(folder).ok());
    if let Some(free) = free.filter(|disk| disk.total_space() > 0).map(|disk| disk.available_space()) {
        ensure!(
            needed <= free,
            "{} needs {} but the disk of {} has {} free; free some space or set HF_HOME to another disk",
            client.repo,
            HumanBytes(needed),
            cache.folder.display(),
            HumanBytes(free)
        );
    }
    tracing::info!("downloading {} ({})", client.repo, HumanBytes(needed));
    let bar = ProgressBar::new(needed)
        .with_style(ProgressStyle::with_template(BAR)?)
        .with_message(client.repo.to_string())
        .with_finish(ProgressFinish::AndClear);
    let transfer = Transfer { client, cache, bar };
    in_parallel(&missing, |file| transfer.blob(file)).map(drop)
}

struct Transfer<'a> {
    client: &'a Client<'a>,
    cache: &'a RepoCache,
    bar: ProgressBar,
}

impl Transfer<'_> {
    fn blob(&self, file: &RemoteFile) -> Result<()> {
        let disk = |error| disk_error(self.cache, &error);
        let _lock = self.cache.lock(&file.etag).map_err(disk)?;
        let (blob, partial) = (self.cache.blob(&file.etag), partial(self.cache, file));
        if size_of(&blob) == Some(file.size) {
            return Ok(());
        }
        let mut out = Partial::open(&partial, file.size).map_err(disk)?;
        let mut fruitless = 0;
        while out.len < file.size {
            let before = out.len;
            let Some(broken) = self.receive(file, &mut out)? else { break };
            fruitless = if out.len > before { 0 } else { fruitless + 1 };
            ensure!(
                fruitless < ATTEMPTS,
                "the download of {} from {} broke off ({broken}); run the command again to resume it",
                file.name,
                self.client.repo
            );
        }
        out.file.sync_all().map_err(disk)?;
        let hash: String = out.hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        if file.etag.len() == hash.len() && file.etag != hash {
            fs::remove_file(&partial).map_err(disk)?;
            bail!(
                "{} from {} arrived damaged, with a wrong checksum; try again",
                file.name,
                self.client.repo
            );
        }
        fs::rename(partial, blob).map_err(disk)
    }

    /// Appends what one connection gives, and returns why it stopped if that was before the end.
    fn receive(&self, file: &RemoteFile, out: &mut Partial) -> Result<Option<io::Error>> {
        let disk = |error| disk_error(self.cache, &error);
        let (start, body) = self.client.open(file, out.len)?;
        let mut body = body.take(file.size - start);
        // A server that cannot skip sends again what is already here.
        if let Err(broken) = io::copy(&mut body.by_ref().take(out.len - start), &mut io::sink()) {
            return Ok(Some(broken));
        }
        let mut chunk = vec![0; CHUNK_BYTES];
        while out.len < file.size {
            match body.read(&mut chunk) {
                Ok(0) => return Ok(Some(ErrorKind::UnexpectedEof.into())),
                Ok(count) => {
                    out.append(&chunk[..count]).map_err(disk)?;
                    self.bar.inc(count as u64);
                }
                Err(broken) => return Ok(Some(broken)),
            }
        }
        Ok(None)
    }
}

/// An unfinished blob, with the hash of what it holds so far.
struct Partial {
    file: File,
    len: u64,
    hash: digest::Context,
}

impl Partial {
    fn open(path: &Path, size: u64) -> io::Result<Self> {
        let mut file = File::options().read(true).append(true).create(true).open(path)?;
        if file.metadata()?.len() > size {
            file.set_len(0)?;
        }
        let (len, mut hash) = (file.metadata()?.len(), digest::Context::new(&digest::SHA256));
        file.rewind()?;
        let (mut earlier, mut chunk) = ((&file).take(len), vec![0; CHUNK_BYTES]);
        while let count @ 1.. = earlier.read(&mut chunk)? {
            hash.update(&chunk[..count]);
        }
        Ok(Self { file, len, hash })
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hash.update(bytes);
        self.len += bytes.len() as u64;
        self.file.write_all(bytes)
    }
}

fn partial(cache: &RepoCache, file: &RemoteFile) -> PathBuf {
    cache.blob(&format!("{}.incomplete", file.etag))
}

fn size_of(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|metadata| metadata.len())
}

fn disk_error(cache: &RepoCache, error: &io::Error) -> Error {
    let folder = cache.folder.display();
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => anyhow!(
            "the disk of {folder} is full; free some space and run the command again, or set HF_HOME to another disk"
        ),
        _ => anyhow!("cannot write to {folder} ({error}); set HF_HOME to a folder that you can write to"),
    }
}

/// Maps the items in order on a few threads. After a failure no more are started.
fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let mut results: Vec<Option<Result<R>>> = items.iter().map(|_| None).collect();
    let queue = Mutex::new(items.iter().zip(&mut results));
    std::thread::scope(|scope| {
        for _ in 0..CONNECTIONS.min(items.len()) {
            scope.spawn(|| {
                while let Some((item, slot)) = queue.lock().ok().and_then(|mut queue| queue.next()) {
                    if slot.insert(work(item)).is_err() {
                        queue.lock().into_iter().for_each(|mut queue| queue.by_ref().for_each(drop));
                    }
                }
            });
        }
    });
    results.into_iter().flatten().collect()
}
