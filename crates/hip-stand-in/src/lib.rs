//! A stand-in for AMD's `libamdhip64` and `libhiprtc`, so that the unmodified ROCm backend and its kernel
//! text run with no GPU. It needs x86-64 Linux and a `c++` that has `_Float16` (GCC 12 or Clang 15).
//!
//! It checks host code, indexing and arithmetic. It says nothing of AMD's code generation, memory ordering,
//! driver or speed. The libraries themselves are the C++ in `runtime`.

mod cache;
mod libraries;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::cache::{create_once, digest};
use crate::libraries::{LIBRARIES, build};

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
        for library in LIBRARIES {
            fs::copy(built.join(library.name), folder.join(library.name))?;
        }
        // `read_card` of card.h reads the fields in this order.
        let Self { target, integrated, compute_units, memory, grants, hangs_in, skips, logs } = self;
        let hangs_in = hangs_in.as_deref().unwrap_or("-");
        let skips = skips.as_deref().unwrap_or("-");
        let built = built.display();
        let card = format!(
            "{target} {integrated} {compute_units} {memory} {grants} {hangs_in} {skips} {logs}\n{built}\n"
        );
        Ok(fs::write(folder.join("card"), card)?)
    }
}
