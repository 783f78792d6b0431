//! Finds ROCm's libraries, and the calls in them.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use libloading::Library;

/// A call, with its types as they are written in Rust. A test holds it against AMD's headers.
#[cfg(test)]
#[derive(Clone, Copy)]
pub(crate) struct Signature {
    pub(crate) name: &'static str,
    pub(crate) result: &'static str,
    pub(crate) parameters: &'static [&'static str],
}

/// Declares a struct of a library's calls. One that names no result gives the library's status.
macro_rules! calls {
    ($calls:ident -> $status:ty { $(fn $function:ident($($parameter:ty),*) $(-> $result:ty)?;)* }) => {
        pub(crate) struct $calls {
            $(pub(crate) $function:
                unsafe extern "C" fn($($parameter),*) -> $crate::library::first!($($result,)? $status),)*
        }

        impl $calls {
            #[cfg(test)]
            pub(crate) const SIGNATURES: &[$crate::library::Signature] = &[$($crate::library::Signature {
                name: stringify!($function),
                result: [$(stringify!($result),)? stringify!($status)][0],
                parameters: &[$(stringify!($parameter)),*],
            }),*];

            /// # Safety
            /// The library's calls have the declared signatures.
            #[cfg_attr(feature = "hip-sys", allow(dead_code))]
            unsafe fn of(library: &'static libloading::Library) -> anyhow::Result<Self> {
                // SAFETY: the caller's promise, and the library is never unloaded.
                unsafe { Ok(Self { $($function: *library.get(stringify!($function))?,)* }) }
            }
        }
    };
}

/// The first of its types.
macro_rules! first {
    ($first:ty $(, $default:ty)?) => {
        $first
    };
}

pub(crate) use {calls, first};

/// The folders to look in: the given ones, then the loader's path, then ROCm's usual place.
pub(crate) fn search_path(folders: &[PathBuf]) -> impl Iterator<Item = &Path> {
    let loaders_path = Path::new("");
    folders.iter().map(PathBuf::as_path).chain([loaders_path, Path::new("/opt/rocm/lib")])
}

/// Loads the first of these versions that the [search path](search_path) has. The library stays loaded for
/// good, since HIP's threads and exit handlers outlive any device.
pub(crate) fn load(stem: &str, versions: [u8; 2], folders: &[PathBuf]) -> Result<&'static Library> {
    for folder in search_path(folders) {
        for version in versions {
            let path = folder.join(format!("{stem}.so.{version}"));
            // SAFETY: loading one of ROCm's libraries runs only its own initialisers.
            match unsafe { Library::new(&path) } {
                Ok(library) => return Ok(Box::leak(Box::new(library))),
                Err(error) if path.is_file() => {
                    return Err(anyhow!(error).context(format!("{} does not load", path.display())));
                }
                Err(_) => {}
            }
        }
    }
    bail!("ROCm 6 or 7 is not installed ({stem} was not found); if it is somewhere unusual, set ROCM_PATH")
}

/// A C string in a buffer of fixed size.
pub(crate) fn c_text(buffer: &[u8]) -> String {
    let length = buffer.iter().position(|&byte| byte == 0).unwrap_or(buffer.len());
    String::from_utf8_lossy(&buffer[..length]).into_owned()
}
