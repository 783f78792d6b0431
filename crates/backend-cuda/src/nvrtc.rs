//! NVIDIA's run-time compiler, wherever it is installed.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr;

use anyhow::{Context, Result, ensure};
use celer_gpu_kernels::{Compiler, File, kernel_file};
use libloading::Library;

pub(crate) const HEADERS: &[File] = &[
    kernel_file!("flash.cuh"),
    kernel_file!("job.cuh"),
    kernel_file!("merge.cuh"),
    kernel_file!("operand.cuh"),
    kernel_file!("phase.cuh"),
    kernel_file!("ptx.cuh"),
    kernel_file!("ring.cuh"),
    kernel_file!("vendor.cuh"),
];

const NAMES: &[&str] = if cfg!(windows) {
    &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
} else {
    &["libnvrtc.so.13", "libnvrtc.so.12"]
};

const HOW_TO_INSTALL: &str = "NVRTC, NVIDIA's run-time compiler, was not found. Install it with `pip install \
     nvidia-cuda-nvrtc` (nvidia-cuda-nvrtc-cu12 for a CUDA 12 driver), from conda's cuda-nvrtc or with the CUDA \
     toolkit. If it is somewhere unusual, set CELER_NVRTC_DIR to the folder that holds libnvrtc";

type Program = *mut c_void;
type Strings = *const *const c_char;

pub(crate) struct Nvrtc {
    library: Library,
    /// NVRTC opens these by name, which finds them in a folder off the loader's path only if they are loaded.
    _builtins: Vec<Library>,
    version: [c_int; 2],
    architecture: u32,
    hopper: bool,
}

/// Calls the function of nvrtc.h with this name and these parameters, and checks its status.
macro_rules! call {
    ($library:expr, $name:ident($($value:expr => $type:ty),*)) => {{
        let function = $library.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name).as_bytes());
        function.map_err(anyhow::Error::from).and_then(|function| {
            let status = function($($value),*);
            ensure!(status == 0, "{} failed with status {status}", stringify!($name));
            Ok(())
        })
    }};
}

impl Nvrtc {
    /// Looks in `folders`, then on the loader's path, then in the toolkit's usual place.
    pub(crate) fn open(folders: &[PathBuf], architecture: u32, hopper: bool) -> Result<Self> {
        let usual = [Path::new(""), Path::new("/usr/local/cuda/lib64")];
        let folders = folders.iter().map(PathBuf::as_path).chain(usual);
        let mut places = folders.flat_map(|folder| NAMES.iter().map(move |name| (folder, name)));
        let found = places.find_map(|(folder, name)| Some((folder, load(&folder.join(name))?)));
        let (folder, library) = found.context(HOW_TO_INSTALL)?;
        let [mut major, mut minor] = [0; 2];
        // SAFETY: the signature is nvrtc.h's.
        unsafe { call!(library, nvrtcVersion(&mut major => *mut c_int, &mut minor => *mut c_int))? };
        ensure!([major, minor] >= [12, 1], "NVRTC {major}.{minor} is too old; install 12.1 or later");
        let builtins = load(&folder.join(format!("libnvrtc-builtins.so.{major}.{minor}")));
        Ok(Self {
            library,
            _builtins: Vec::from_iter(builtins),
            version: [major, minor],
            architecture,
            hopper,
        })
    }

    /// Compiles a program that has been created, and gives its code.
    ///
    /// # Safety
    /// `program` is live.
    unsafe fn code(&self, program: Program, options: &[String]) -> Result<Vec<u8>> {
        let (_owner, options) = c_strings(options.iter().map(String::as_str))?;
        let mut size = 0;
        // SAFETY: the signatures are nvrtc.h's, and each buffer has the size that was just asked for.
        unsafe {
            let compiled = call!(
                self.library,
                nvrtcCompileProgram(program => Program, options.len() as c_int => c_int, options.as_ptr() => Strings)
            );
            call!(self.library, nvrtcGetProgramLogSize(program => Program, &mut size => *mut usize))?;
            let mut log = vec![0; size];
            call!(self.library, nvrtcGetProgramLog(program => Program, log.as_mut_ptr() => *mut u8))?;
            let log = String::from_utf8_lossy(&log);
            let log = log.trim_end_matches(['\0', '\n']);
            compiled.with_context(|| log.to_owned())?;
            if !log.is_empty() {
                tracing::debug!("{log}");
            }
            call!(self.library, nvrtcGetCUBINSize(program => Program, &mut size => *mut usize))?;
            let mut code = vec![0; size];
            call!(self.library, nvrtcGetCUBIN(program => Program, code.as_mut_ptr() => *mut u8))?;
            Ok(code)
        }
    }
}

impl Compiler for Nvrtc {
    fn version(&self) -> String {
        format!("nvrtc {}.{}", self.version[0], self.version[1])
    }

    fn options(&self) -> Vec<String> {
        vec![
            format!("--gpu-architecture=sm_{}{}", self.architecture, if self.hopper { "a" } else { "" }),
            format!("-DHOPPER={}", u8::from(self.hopper)),
            "--std=c++17".into(),
            // A variant leaves some of a header's constants unused.
            "--diag-suppress=177".into(),
            "--device-as-default-execution-space".into(),
            "--fmad=false".into(),
        ]
    }

    fn headers(&self) -> &'static [File] {
        HEADERS
    }

    fn compile(&self, name: &str, text: &str, headers: &[File], options: &[String]) -> Result<Vec<u8>> {
        let (name, text) = (CString::new(name)?, CString::new(text)?);
        let (_text_owner, texts) = c_strings(headers.iter().map(|header| header.text))?;
        let (_name_owner, names) = c_strings(headers.iter().map(|header| header.name))?;
        let mut program = ptr::null_mut();
        // SAFETY: the signatures are nvrtc.h's, the strings outlive the program, and it is destroyed once.
        unsafe {
            call!(self.library, nvrtcCreateProgram(
                &mut program => *mut Program,
                text.as_ptr() => *const c_char,
                name.as_ptr() => *const c_char,
                headers.len() as c_int => c_int,
                texts.as_ptr() => Strings,
                names.as_ptr() => Strings
            ))?;
            let code = self.code(program, options);
            call!(self.library, nvrtcDestroyProgram(&mut program => *mut Program))?;
            code
        }
    }
}

fn load(path: &Path) -> Option<Library> {
    // SAFETY: these are NVIDIA's libraries, whose initialisers ask nothing of us.
    unsafe { Library::new(path) }.ok()
}

/// C strings, and pointers to them.
fn c_strings<'a>(texts: impl Iterator<Item = &'a str>) -> Result<(Vec<CString>, Vec<*const c_char>)> {
    let strings = texts.map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let pointers = strings.iter().map(|string| string.as_ptr()).collect();
    Ok((strings, pointers))
}
