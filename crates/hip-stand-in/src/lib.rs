//! A stand-in for AMD's `libamdhip64` and `libhiprtc`, so that the unmodified ROCm backend and its kernel
//! text run with no GPU. It needs x86-64 Linux and a `c++` that has `_Float16` (GCC 12 or Clang 15).
//!
//! It checks host code, indexing and arithmetic. It says nothing of AMD's code generation, memory ordering,
//! driver or speed. The libraries themselves are the C++ in `runtime`.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

macro_rules! sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../runtime/", $name)))),*] };
}

const SOURCES: [(&str, &str); 10] = sources![
    "block.cpp",
    "card.h",
    "compiler.cpp",
    "device.cpp",
    "language.h",
    "memory.cpp",
    "module.h",
    "runtime.h",
    "stream.cpp",
    "targets.cpp"
];

const LIBRARIES: [(&str, &[&str]); 3] = [
    ("libamdhip64.so.7", &["block.cpp", "device.cpp", "memory.cpp", "stream.cpp"]),
    ("libhiprtc.so.7", &["compiler.cpp"]),
    ("libamd_comgr.so.3", &["targets.cpp"]),
];

/// The GPU that the stand-in plays.
#[derive(Clone, Debug, Hash)]
pub struct Card {
    /// Such as `gfx1151`. It decides the wave's width and the matrix layout.
    pub target: String,
    pub integrated: bool,
    pub compute_units: usize,
    /// The bytes that it says it has.
    pub memory: u64,
    /// An allocation past this many bytes in all fails, unless it is managed.
    pub grants: u64,
    /// A stream that reaches the kernel with this name never gets past it.
    pub hangs_in: Option<String>,
    /// The kernel with this name does nothing, so what follows it is wrong.
    pub skips: Option<String>,
    /// Writes each allocation, launch and wait to `calls.log` beside the libraries.
    pub logs: bool,
}

impl Card {
    pub fn new(target: &str) -> Self {
        Self {
            target: target.into(),
            integrated: target.starts_with("gfx115"),
            compute_units: 40,
            memory: 8 << 30,
            grants: 8 << 30,
            hangs_in: None,
            skips: None,
            logs: false,
        }
    }

    /// Gives a folder with the libraries, in which they play this card. They and the kernels that they
    /// compile are kept under `cache`.
    pub fn install(&self, cache: &Path) -> Result<PathBuf> {
        let built = build(cache)?;
        let folder = built.join(format!("{}-{}", self.target, digest(self)));
        create_once(&folder, |folder| self.write(&built, folder))?;
        Ok(folder)
    }

    /// The same in a folder of the caller's, which then shares no device and no log with any other.
    pub fn install_in(&self, cache: &Path, folder: &Path) -> Result<()> {
        self.write(&build(cache)?, folder)
    }

    fn write(&self, built: &Path, folder: &Path) -> Result<()> {
        // Copies, because the loader takes two links to one file for one library.
        for (library, _) in LIBRARIES {
            fs::copy(built.join(library), folder.join(library))?;
        }
        let Self { target, integrated, compute_units, memory, grants, hangs_in, skips, logs } = self;
        let [hangs_in, skips] = [hangs_in, skips].map(|kernel| kernel.as_deref().unwrap_or("-"));
        let built = built.display();
        let card = format!(
            "{target} {integrated} {compute_units} {memory} {grants} {hangs_in} {skips} {logs}\n{built}\n"
        );
        Ok(fs::write(folder.join("card"), card)?)
    }
}

fn build(cache: &Path) -> Result<PathBuf> {
    let built = std::path::absolute(cache)?.join(digest(&SOURCES));
    create_once(&built, |folder| {
        SOURCES.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))?;
        for (library, files) in LIBRARIES {
            let mut compiler = Command::new("c++");
            compiler.args(["-std=c++17", "-O2", "-march=native", "-shared", "-fPIC", "-fvisibility=hidden"]);
            // Fibers and the fault handler change stacks, which these defences would take for an attack.
            compiler.args(["-U_FORTIFY_SOURCE", "-fcf-protection=none", "-Wl,-z,nodelete", "-o", library]);
            let output = compiler.args(files).current_dir(folder).output().context("cannot start `c++`")?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        Ok(())
    })
    .context("the stand-in HIP runtime did not build; it needs x86-64 Linux, and GCC 12 or Clang 15")?;
    Ok(built)
}

/// Fills a folder unless it exists. Other threads and processes never see it half made.
fn create_once(folder: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let parent = folder.parent().context("the folder has no parent")?;
    fs::create_dir_all(parent)?;
    let lock = fs::File::create(parent.join("lock"))?;
    lock.lock()?;
    if !folder.exists() {
        let draft = tempfile::tempdir_in(parent)?;
        fill(draft.path())?;
        fs::rename(draft.path(), folder)?;
    }
    Ok(())
}

fn digest(value: &impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
