//! The functions of nvrtc.h, in a library that is loaded at run time.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::{fmt, ptr};

use anyhow::{Context, Result, ensure};
use celer_gpu_kernels::{CStrings, SourceFile};
use libloading::Library;

use super::target::Code;

type RawProgram = *mut c_void;
type RawStrings = *const *const c_char;

/// Calls the function with this name and these parameters, and checks its status.
macro_rules! call {
    ($library:expr, $name:expr, $($value:expr => $type:ty),+) => {{
        let name: &str = $name;
        let function = $library.get::<unsafe extern "C" fn($($type),+) -> c_int>(name.as_bytes())?;
        check(name, function($($value),+))
    }};
}

fn check(function: &str, status: c_int) -> Result<()> {
    ensure!(status == 0, "{function} failed with status {status}");
    Ok(())
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version {
    pub(super) major: c_int,
    pub(super) minor: c_int,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NVRTC {}.{}", self.major, self.minor)
    }
}

pub(super) struct NvrtcLibrary {
    pub(super) version: Version,
    path: PathBuf,
    library: Library,
    _builtins: Option<Library>,
}

impl NvrtcLibrary {
    /// Gives `None` if the loader finds no library at `path`.
    pub(super) fn load(path: &Path) -> Result<Option<Self>> {
        let Some(library) = load_library(path) else { return Ok(None) };
        let mut version = Version::default();
        // SAFETY: the signature is that of nvrtc.h.
        unsafe {
            call!(library, "nvrtcVersion", &mut version.major => *mut c_int, &mut version.minor => *mut c_int)?;
        }
        Ok(Some(Self { version, path: path.to_owned(), library, _builtins: None }))
    }

    /// Readies the library for compiling. NVRTC opens its builtins by name, so if its folder is not on the loader's
    /// path, it finds them only when they are loaded already.
    pub(super) fn load_builtins(&mut self) {
        tracing::debug!("{} is {}", self.version, self.path.display());
        let Version { major, minor } = self.version;
        self._builtins =
            load_library(&self.path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}")));
    }

    /// The compute capabilities that it compiles for, such as 90.
    pub(super) fn architectures(&self) -> Result<Vec<u32>> {
        let mut count = 0;
        // SAFETY: the signatures are those of nvrtc.h, and the list has the length that was just asked for.
        unsafe {
            call!(self.library, "nvrtcGetNumSupportedArchs", &mut count => *mut c_int)?;
            let mut architectures = vec![0u32; usize::try_from(count)?];
            call!(self.library, "nvrtcGetSupportedArchs", architectures.as_mut_ptr().cast() => *mut c_int)?;
            Ok(architectures)
        }
    }

    pub(super) fn create_program(
        &self,
        name: &str,
        text: &str,
        headers: &[SourceFile],
    ) -> Result<NvrtcProgram<'_>> {
        let sources = Sources {
            name: CString::new(name)?,
            text: CString::new(text)?,
            header_names: CStrings::new(headers.iter().map(|header| header.name))?,
            header_texts: CStrings::new(headers.iter().map(|header| header.text))?,
        };
        let mut raw = ptr::null_mut();
        // SAFETY: the signature is that of nvrtc.h, and the strings live as long as the program.
        unsafe {
            call!(
                self.library,
                "nvrtcCreateProgram",
                &mut raw => *mut RawProgram,
                sources.text.as_ptr() => *const c_char,
                sources.name.as_ptr() => *const c_char,
                headers.len() as c_int => c_int,
                sources.header_texts.as_ptr() => RawStrings,
                sources.header_names.as_ptr() => RawStrings
            )?;
        }
        Ok(NvrtcProgram { library: &self.library, raw, _sources: sources })
    }
}

fn load_library(path: &Path) -> Option<Library> {
    // SAFETY: these are NVIDIA's libraries, whose initialisers ask nothing of us.
    unsafe { Library::new(path) }.ok()
}

/// One source file and its headers.
struct Sources {
    name: CString,
    text: CString,
    header_names: CStrings,
    header_texts: CStrings,
}

pub(super) struct NvrtcProgram<'a> {
    library: &'a Library,
    raw: RawProgram,
    _sources: Sources,
}

impl NvrtcProgram<'_> {
    /// If it fails, the error holds the compiler's messages.
    pub(super) fn compile(&self, options: &[String]) -> Result<()> {
        let options = CStrings::new(options.iter().map(String::as_str))?;
        // SAFETY: the signature is that of nvrtc.h, and the program is live.
        let compiled = unsafe {
            call!(
                self.library,
                "nvrtcCompileProgram",
                self.raw => RawProgram,
                options.count() => c_int,
                options.as_ptr() => RawStrings
            )
        };
        let log = self.read("nvrtcGetProgramLog")?;
        let log = String::from_utf8_lossy(&log);
        let log = log.trim_end_matches(['\0', '\n']);
        compiled.with_context(|| log.to_owned())?;
        if !log.is_empty() {
            tracing::debug!("{log}");
        }
        Ok(())
    }

    /// The result of [`Self::compile`].
    pub(super) fn code(&self, kind: Code) -> Result<Vec<u8>> {
        match kind {
            Code::Cubin => self.read("nvrtcGetCUBIN"),
            Code::Ptx => self.read("nvrtcGetPTX"),
        }
    }

    /// Calls a function that copies out some bytes. Each has a partner, with `Size` after its name, that says how many.
    fn read(&self, function: &str) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the callers name functions with these signatures, and the buffer has the size that was asked for.
        unsafe {
            call!(self.library, &format!("{function}Size"), self.raw => RawProgram, &mut size => *mut usize)?;
            let mut bytes = vec![0; size];
            call!(self.library, function, self.raw => RawProgram, bytes.as_mut_ptr() => *mut u8)?;
            Ok(bytes)
        }
    }

    fn destroy(&mut self) -> Result<()> {
        // SAFETY: the signature is that of nvrtc.h, and only `drop` calls this.
        unsafe { call!(self.library, "nvrtcDestroyProgram", &mut self.raw => *mut RawProgram) }
    }
}

impl Drop for NvrtcProgram<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.destroy() {
            tracing::debug!("{error:#}");
        }
    }
}
