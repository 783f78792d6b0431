//! Compiled kernels, kept in memory for the process and on disk for the next.

use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::{fs, io};

use anyhow::{Context, Error, Result};
use dashmap::DashMap;
use sha2::{Digest, Sha256};

use crate::source::HEADERS;
use crate::{Compiler, Driver, Handle, KernelSource, SourceFile, parallel};

struct Entry {
    kernel: KernelSource,
    /// A failure is kept too, because compiling again would only be slow.
    function: OnceLock<Result<Handle, String>>,
}

pub(crate) struct KernelCache {
    compiler: Box<dyn Compiler>,
    headers: Vec<SourceFile>,
    folder: Option<PathBuf>,
    entries: DashMap<KernelSource, Arc<Entry>>,
}

impl KernelCache {
    pub(crate) fn new(compiler: Box<dyn Compiler>, folder: Option<PathBuf>) -> Self {
        let headers = [HEADERS, compiler.headers()].concat();
        Self { compiler, headers, folder, entries: DashMap::new() }
    }

    /// The compiler, and what it compiles for.
    pub(crate) fn fingerprint(&self) -> String {
        format!("{} {}", self.compiler.version(), self.compiler.options().join(" "))
    }

    /// Each kernel's function. Those that are new are compiled side by side.
    pub(crate) fn functions(&self, driver: &dyn Driver, kernels: &[&KernelSource]) -> Result<Vec<Handle>> {
        let entries: Vec<_> = kernels.iter().map(|kernel| self.entry(kernel)).collect();
        let mut seen = HashSet::new();
        let mut missing = Vec::new();
        for entry in &entries {
            if entry.function.get().is_none() && seen.insert(Arc::as_ptr(entry)) {
                missing.push(&**entry);
            }
        }
        if !missing.is_empty() {
            parallel::map(&missing, |entry| self.load(driver, entry));
        }
        entries.iter().map(|entry| self.load(driver, entry).clone().map_err(Error::msg)).collect()
    }

    fn entry(&self, kernel: &KernelSource) -> Arc<Entry> {
        // Nearly every lookup finds its kernel, and this way doesn't copy the key.
        if let Some(entry) = self.entries.get(kernel) {
            return entry.clone();
        }
        let new = || Arc::new(Entry { kernel: kernel.clone(), function: OnceLock::new() });
        self.entries.entry(kernel.clone()).or_insert_with(new).clone()
    }

    /// Compiles and loads a kernel, unless that has been tried. A thread that comes second waits for the first.
    fn load<'a>(&self, driver: &dyn Driver, entry: &'a Entry) -> &'a Result<Handle, String> {
        let kernel = &entry.kernel;
        entry.function.get_or_init(|| {
            let function = self.code(kernel).and_then(|code| driver.load(&code, kernel.entry));
            function.map_err(|error| format!("kernel `{}`: {error:#}", kernel.entry))
        })
    }

    /// The kernel's code for this device. Its code for any other targets is left in the disk cache.
    fn code(&self, kernel: &KernelSource) -> Result<Vec<u8>> {
        if self.folder.is_some() {
            for options in self.compiler.options_ahead() {
                self.code_with(kernel, &options)
                    .with_context(|| format!("compiling ahead with {options:?}"))?;
            }
        }
        self.code_with(kernel, &self.compiler.options())
    }

    fn code_with(&self, kernel: &KernelSource, options: &[String]) -> Result<Vec<u8>> {
        let name = kernel.file.name;
        let text = kernel.text();
        let path = self.folder.as_ref().map(|folder| folder.join(self.key(name, &text, options)));
        if let Some(path) = &path
            && let Some(code) = read_code(path)
        {
            return Ok(code);
        }
        tracing::debug!("compiling `{}` from {name}", kernel.entry);
        let code = self.compiler.compile(name, &text, &self.headers, options)?;
        if let Some(path) = &path
            && let Err(error) = write_code(path, &code)
        {
            tracing::debug!(
                "the kernel cache can't be written, so the next start will compile again: {error}"
            );
        }
        Ok(code)
    }

    /// A hash of exactly what the compiler is given, so it can't leave anything out.
    fn key(&self, name: &str, text: &str, options: &[String]) -> String {
        let mut hash = Sha256::new();
        // Each part follows its length, so that the boundaries between parts count too.
        let mut add = |part: &str| {
            hash.update((part.len() as u64).to_le_bytes());
            hash.update(part);
        };
        add(&self.compiler.version());
        add(name);
        add(text);
        for header in &self.headers {
            add(header.name);
            add(header.text);
        }
        for option in options {
            add(option);
        }
        format!("{:x}", hash.finalize())
    }
}

/// A file of the disk cache is the code's hash and then the code. One that is damaged counts as missing.
fn read_code(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (hash, code) = file.split_at_checked(Sha256::output_size())?;
    if Sha256::digest(code)[..] != *hash {
        return None;
    }
    Some(code.to_vec())
}

fn write_code(path: &Path, code: &[u8]) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::NotFound)?;
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&Sha256::digest(code))?;
    file.write_all(code)?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    /// Its code is the number of times that it has run.
    struct Counting {
        runs: Arc<AtomicUsize>,
        target: &'static str,
    }

    impl Compiler for Counting {
        fn version(&self) -> String {
            "counting".into()
        }
        fn options(&self) -> Vec<String> {
            vec![self.target.into()]
        }
        fn headers(&self) -> &'static [SourceFile] {
            &[]
        }
        fn compile(&self, _: &str, _: &str, _: &[SourceFile], _: &[String]) -> Result<Vec<u8>> {
            Ok(vec![self.runs.fetch_add(1, Ordering::Relaxed) as u8])
        }
    }

    #[test]
    fn the_disk_cache_tells_variants_apart_and_survives_damage() {
        let folder = tempfile::tempdir().unwrap();
        let runs = Arc::default();
        let code = |target, text, dtype| {
            let compiler = Counting { runs: Arc::clone(&runs), target };
            let cache = KernelCache::new(Box::new(compiler), Some(folder.path().into()));
            cache.code(&KernelSource::new(SourceFile { name: "k.cu", text }, "k").define("X", dtype)).unwrap()
                [0]
        };
        assert_eq!([code("a", "one", "f32"), code("a", "one", "f32")], [0, 0]);
        assert_eq!([code("b", "one", "f32"), code("a", "two", "f32"), code("a", "one", "bf16")], [1, 2, 3]);
        for entry in fs::read_dir(&folder).unwrap() {
            fs::write(entry.unwrap().path(), [7; 40]).unwrap();
        }
        assert_eq!([code("a", "one", "f32"), code("a", "one", "f32")], [4, 4]);
    }
}
