//! Compiles the C++ in `runtime` into the libraries, once for each version of it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cache::{create_once, digest};

#[derive(Hash)]
struct SourceFile {
    name: &'static str,
    text: &'static str,
}

macro_rules! sources {
    ($($name:literal),*) => {
        &[$(SourceFile { name: $name, text: include_str!(concat!("../runtime/", $name)) }),*]
    };
}

const SOURCES: &[SourceFile] = sources![
    "block.h",
    "card.h",
    "compiler.cpp",
    "device.cpp",
    "fiber.cpp",
    "fiber.h",
    "grid.cpp",
    "language.h",
    "matrix_core.h",
    "memory.cpp",
    "module.h",
    "runtime.h",
    "stream.cpp",
    "targets.cpp"
];

/// One of AMD's libraries, and the files that stand in for it.
pub(crate) struct Library {
    pub(crate) name: &'static str,
    files: &'static [&'static str],
}

pub(crate) const LIBRARIES: &[Library] = &[
    Library {
        name: "libamdhip64.so.7",
        files: &["device.cpp", "fiber.cpp", "grid.cpp", "memory.cpp", "stream.cpp"],
    },
    Library { name: "libhiprtc.so.7", files: &["compiler.cpp"] },
    Library { name: "libamd_comgr.so.3", files: &["targets.cpp"] },
];

/// Gives the folder under `cache` that holds the sources and the libraries.
pub(crate) fn build(cache: &Path) -> Result<PathBuf> {
    let built = std::path::absolute(cache)?.join(digest(&SOURCES));
    create_once(&built, build_in)
        .context("the stand-in HIP runtime did not build; it needs x86-64 Linux, and GCC 12 or Clang 15")?;
    Ok(built)
}

fn build_in(folder: &Path) -> Result<()> {
    for source in SOURCES {
        fs::write(folder.join(source.name), source.text)?;
    }
    for library in LIBRARIES {
        let mut compiler = Command::new("c++");
        compiler.args(["-std=c++17", "-O2", "-march=native", "-shared", "-fPIC", "-fvisibility=hidden"]);
        // Fibers and the fault handler change stacks, which these defences would take for an attack.
        compiler.args(["-U_FORTIFY_SOURCE", "-fcf-protection=none"]);
        compiler.args(["-Wl,-z,nodelete", "-o", library.name]).args(library.files);
        let output = compiler.current_dir(folder).output().context("cannot start `c++`")?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    Ok(())
}
