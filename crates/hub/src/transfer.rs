//! Downloads one blob. It is resumed where it broke off, and takes its name only once its checksum is right.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::path::Path;

use anyhow::{Result, bail};
use indicatif::ProgressBar;

use crate::cache::RepoCache;
use crate::checksum::{CHUNK_BYTES, Checksum, is_intact};
use crate::client::{Client, RemoteFile};
use crate::retry::{Failure, Transient};
use crate::transport;

/// The first may have built on bad bytes that an earlier run left.
const DOWNLOADS_OF_A_DAMAGED_FILE: usize = 2;

pub(crate) struct Transfer<'a> {
    pub(crate) client: &'a Client<'a>,
    pub(crate) cache: &'a RepoCache,
    pub(crate) commit: &'a str,
    pub(crate) file: &'a RemoteFile,
    pub(crate) bar: &'a ProgressBar,
}

impl Transfer<'_> {
    pub(crate) fn run(&self) -> Result<()> {
        let Self { cache, file, .. } = self;
        let disk = |error| cache.write_error(&error);
        let _lock = cache.lock(&file.etag).map_err(disk)?;
        // Another program may have fetched it while this one waited.
        if is_intact(&cache.blob(&file.etag), &file.etag, file.size) {
            return Ok(());
        }
        let path = cache.partial_blob(&file.etag);
        for _ in 0..DOWNLOADS_OF_A_DAMAGED_FILE {
            let mut partial = Partial::open(&path, file).map_err(disk)?;
            while partial.len < file.size {
                self.client.retrying(|| self.advance(&mut partial))?;
            }
            partial.file.sync_all().map_err(disk)?;
            if !partial.checksum.can_tell() {
                tracing::warn!("the hub gives no checksum for {}, so only its size was checked", file.name);
            }
            if partial.checksum.matches() {
                return cache.install_blob(&path, &file.etag).map_err(disk);
            }
            fs::remove_file(&path).map_err(disk)?;
        }
        bail!(
            "{} from {} arrived damaged, with a wrong checksum; try again, and check any mirror or proxy",
            file.name,
            self.client.repo
        )
    }

    /// Appends what one connection gives. A break is a failure only if nothing was gained before it.
    fn advance(&self, partial: &mut Partial) -> Result<(), Failure> {
        let before = partial.len;
        match self.receive(partial)? {
            Some(broken) if partial.len == before => {
                let name = &self.file.name;
                let repo = self.client.repo;
                let reason = transport::explain(&broken.into());
                let cause = format!("the download of {name} from {repo} broke off ({reason})");
                Err(Transient::new(cause, "run the command again to resume it").into())
            }
            _ => Ok(()),
        }
    }

    /// Returns why the connection stopped, if that was before the file's end.
    fn receive(&self, partial: &mut Partial) -> Result<Option<io::Error>, Failure> {
        let (start, body) = self.client.open(self.commit, &self.file.name, partial.len)?;
        let mut body = body.take(self.file.size - start);
        // A server that cannot skip sends again what is already here.
        if let Err(broken) = io::copy(&mut body.by_ref().take(partial.len - start), &mut io::sink()) {
            return Ok(Some(broken));
        }
        let mut chunk = vec![0; CHUNK_BYTES];
        while partial.len < self.file.size {
            celer_allowance::check().map_err(anyhow::Error::from)?;
            match body.read(&mut chunk) {
                Ok(0) => return Ok(Some(ErrorKind::UnexpectedEof.into())),
                Ok(count) => {
                    partial.append(&chunk[..count]).map_err(|error| self.cache.write_error(&error))?;
                    self.bar.inc(count as u64);
                }
                Err(broken) => return Ok(Some(broken)),
            }
        }
        Ok(None)
    }
}

/// An unfinished blob, with the checksum of what it holds so far.
struct Partial<'a> {
    file: File,
    len: u64,
    checksum: Checksum<'a>,
}

impl<'a> Partial<'a> {
    fn open(path: &Path, remote: &'a RemoteFile) -> io::Result<Self> {
        let mut file = File::options().read(true).append(true).create(true).open(path)?;
        if file.metadata()?.len() > remote.size {
            file.set_len(0)?;
        }
        let len = file.metadata()?.len();
        let mut checksum = Checksum::new(&remote.etag, remote.size);
        file.rewind()?;
        checksum.update_from((&file).take(len))?;
        Ok(Self { file, len, checksum })
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.checksum.update(bytes);
        self.len += bytes.len() as u64;
        self.file.write_all(bytes)
    }
}
