//! Finds ROCm's libraries, and the calls in them.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use libloading::Library;

/// Declares a struct of a library's calls. One that names no result gives the library's status.
macro_rules! calls {
    ($calls:ident -> $status:ty { $(fn $function:ident($($parameter:ty),*) $(-> $result:ty)?;)* }) => {
        pub(crate) struct $calls {
            $(pub(crate) $function:
                unsafe extern "C" fn($($parameter),*) -> $crate::library::first!($($result,)? $status),)*
        }

        impl $calls {
            /// Each call's name, and its result's and parameters' types as they are written.
            #[cfg(test)]
            pub(crate) const DECLARED: &[(&str, &[&str])] = &[$((
                stringify!($function),
                &[[$(stringify!($result),)? stringify!($status)][0], $(stringify!($parameter)),*],
            )),*];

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

/// Looks in `folders`, then on the loader's path, then in ROCm's usual place. The library stays loaded for
/// good, since HIP's threads and exit handlers outlive any device.
pub(crate) fn load(stem: &str, versions: [u8; 2], folders: &[PathBuf]) -> Result<&'static Library> {
    for folder in folders.iter().map(PathBuf::as_path).chain(["", "/opt/rocm/lib"].map(Path::new)) {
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
pub(crate) fn text(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}
