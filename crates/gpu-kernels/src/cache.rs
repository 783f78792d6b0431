//! Compiled kernels, kept in memory for the process and on disk for the next.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::{fs, io, thread};

use anyhow::{Context, Result, anyhow};
use dashmap::DashMap;
use sha2::{Digest, Sha256};

use crate::source::HEADERS;
use crate::{Compiler, Driver, Handle, KernelSource, SourceFile};

type Loaded = OnceLock<Result<Handle, String>>;

pub(crate) struct KernelCache {
    compiler: Box<dyn Compiler>,
    headers: Vec<SourceFile>,
    folder: Option<PathBuf>,
    loaded: DashMap<KernelSource, Arc<Loaded>>,
}

impl KernelCache {
    pub(crate) fn new(compiler: Box<dyn Compiler>, folder: Option<PathBuf>) -> Self {
        let headers = [HEADERS, compiler.headers()].concat();
        Self { compiler, headers, folder, loaded: DashMap::new() }
    }

    /// The compiler, and what it compiles for.
    pub(crate) fn fingerprint(&self) -> String {
        format!("{} {}", self.compiler.version(), self.compiler.options().join(" "))
    }

    /// Each kernel's function. Those that are new are compiled side by side.
    pub(crate) fn functions(&self, driver: &dyn Driver, kernels: &[&KernelSource]) -> Result<Vec<Handle>> {
        let cell = |kernel: &KernelSource| {
            let known = self.loaded.get(kernel).map(|cell| cell.clone());
            known.unwrap_or_else(|| self.loaded.entry(kernel.clone()).or_default().clone())
        };
        let cells: Vec<_> = kernels.iter().map(|kernel| cell(kernel)).collect();
        let load = |index: usize| {
            let kernel = kernels[index];
            let load = || driver.load(&self.code(kernel)?, kernel.entry);
            cells[index]
                .get_or_init(|| load().map_err(|error| format!("kernel `{}`: {error:#}", kernel.entry)))
        };

        let mut missing: Vec<_> = (0..cells.len()).filter(|&index| cells[index].get().is_none()).collect();
        missing.sort_by_key(|&index| Arc::as_ptr(&cells[index]));
        missing.dedup_by_key(|index| Arc::as_ptr(&cells[*index]));
        let next = AtomicUsize::new(0);
        thread::scope(|scope| {
            for _ in 0..missing.len().min(thread::available_parallelism().map_or(1, usize::from)) {
                scope.spawn(|| {
                    while let Some(&index) = missing.get(next.fetch_add(1, Ordering::Relaxed)) {
                        load(index);
                    }
                });
            }
        });
        (0..cells.len()).map(|index| load(index).clone().map_err(|error| anyhow!(error))).collect()
    }

    fn code(&self, kernel: &KernelSource) -> Result<Vec<u8>> {
        for options in self.compiler.options_ahead().iter().filter(|_| self.folder.is_some()) {
            self.code_with(kernel, options).with_context(|| format!("compiling ahead with {options:?}"))?;
        }
        self.code_with(kernel, &self.compiler.options())
    }

    /// The key is a hash of exactly what the compiler is given, so it can't leave anything out.
    fn code_with(&self, kernel: &KernelSource, options: &[String]) -> Result<Vec<u8>> {
        let (name, text) = (kernel.file.name, kernel.text());
        let version = self.compiler.version();
        let headers = self.headers.iter().flat_map(|header| [header.name, header.text]);
        let mut key = Sha256::new();
        for part in
            [&version, name, &text].into_iter().chain(headers).chain(options.iter().map(String::as_str))
        {
            key.update((part.len() as u64).to_le_bytes());
            key.update(part);
        }
        let key: String = key.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        let path = self.folder.as_ref().map(|folder| folder.join(key));
        if let Some(code) = path.as_deref().and_then(read_entry) {
            return Ok(code);
        }
        tracing::debug!("compiling `{}` from {name}", kernel.entry);
        let code = self.compiler.compile(name, &text, &self.headers, options)?;
        if let Some(Err(error)) = path.map(|path| write_entry(&path, &code)) {
            tracing::debug!(
                "the kernel cache can't be written, so the next start will compile again: {error}"
            );
        }
        Ok(code)
    }
}

/// An entry is the code's hash and then the code. One that is damaged counts as missing.
fn read_entry(path: &Path) -> Option<Vec<u8>> {
    let entry = fs::read(path).ok()?;
    let (hash, code) = entry.split_at_checked(Sha256::output_size())?;
    (Sha256::digest(code)[..] == *hash).then(|| code.to_vec())
}

fn write_entry(path: &Path, code: &[u8]) -> io::Result<()> {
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
    use super::*;

    /// Its code is the number of times that it has run.
    struct Counting(Arc<AtomicUsize>, &'static str);

    impl Compiler for Counting {
        fn version(&self) -> String {
            "counting".into()
        }
        fn options(&self) -> Vec<String> {
            vec![self.1.into()]
        }
        fn headers(&self) -> &'static [SourceFile] {
            &[]
        }
        fn compile(&self, _: &str, _: &str, _: &[SourceFile], _: &[String]) -> Result<Vec<u8>> {
            Ok(vec![self.0.fetch_add(1, Ordering::Relaxed) as u8])
        }
    }

    #[test]
    fn the_disk_cache_tells_variants_apart_and_survives_damage() {
        let (folder, runs) = (tempfile::tempdir().unwrap(), Arc::default());
        let code = |target, text, dtype| {
            let cache =
                KernelCache::new(Box::new(Counting(Arc::clone(&runs), target)), Some(folder.path().into()));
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
