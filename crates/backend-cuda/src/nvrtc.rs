//! NVIDIA's run-time compiler, wherever it is installed.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr;

use anyhow::{Context, Result, ensure};
use celer_gpu_kernels::{Compiler, SourceFile, kernel_file};
use libloading::Library;

use crate::target::{Code, Target};

pub(crate) const HEADERS: &[SourceFile] = &[
    kernel_file!("flash.cuh"),
    kernel_file!("job.cuh"),
    kernel_file!("merge.cuh"),
    kernel_file!("operand.cuh"),
    kernel_file!("phase.cuh"),
    kernel_file!("ptx.cuh"),
    kernel_file!("ring.cuh"),
    kernel_file!("vendor.cuh"),
];

/// One major version of NVRTC.
struct Release {
    major: i32,
    file: &'static str,
    /// As pip is asked for it.
    wheel: &'static str,
}

/// Newest first.
const RELEASES: [Release; 2] = [
    Release {
        major: 13,
        file: if cfg!(windows) { "nvrtc64_130_0.dll" } else { "libnvrtc.so.13" },
        wheel: "'nvidia-cuda-nvrtc==13.*'",
    },
    Release {
        major: 12,
        file: if cfg!(windows) { "nvrtc64_120_0.dll" } else { "libnvrtc.so.12" },
        wheel: "nvidia-cuda-nvrtc-cu12",
    },
];
const OLDEST: [c_int; 2] = [12, 1];

/// A driver can't load the code of a later major version than its own.
fn releases_for(driver: Option<i32>) -> &'static [Release] {
    let suits = |release: &Release| driver.is_none_or(|version| release.major <= version / 1000);
    &RELEASES[RELEASES.iter().position(suits).unwrap_or(RELEASES.len() - 1)..]
}

fn how_to_install(Release { major, file, wheel }: &Release) -> String {
    format!(
        "NVRTC, NVIDIA's run-time compiler, was not found in a version that suits the driver and the GPU. Install it with \
         `pip install --target ~/.local/share/celer {wheel}` or `conda install -c conda-forge \
         cuda-nvrtc={major}`, or set CELER_NVRTC_DIR to the folder that holds {file}"
    )
}

type Program = *mut c_void;
type Strings = *const *const c_char;

pub(crate) struct Nvrtc {
    library: Library,
    /// NVRTC opens these by name, which finds them in a folder off the loader's path only if they are loaded.
    _builtins: Option<Library>,
    version: [c_int; 2],
    target: Target,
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
        let releases = releases_for(crate::driver::version().ok());
        let usual = [Path::new(""), Path::new("/usr/local/cuda/lib64")];
        let folders = folders.iter().map(PathBuf::as_path).chain(usual);
        let paths = folders.flat_map(|folder| releases.iter().map(move |release| folder.join(release.file)));
        // No library is held while the search goes on, or the loader would give it again for its bare name.
        let open = |path: &Path| Self::open_at(path, architecture, hopper);
        let mut first_for_ptx = None;
        for path in paths {
            match open(&path) {
                Some(nvrtc) if nvrtc.target.code == Code::Cubin => return Ok(nvrtc.in_use(&path)),
                Some(nvrtc) => {
                    let (path_shown, version) = (path.display(), nvrtc.version());
                    tracing::info!("passing over {path_shown}: {version} lacks sm_{architecture}");
                    first_for_ptx.get_or_insert(path);
                }
                None => {}
            }
        }
        let nvrtc = first_for_ptx.and_then(|path| Some(open(&path)?.in_use(&path)));
        let nvrtc = nvrtc.with_context(|| how_to_install(&releases[0]))?;
        tracing::info!(
            "no NVRTC here has sm_{architecture}, so {} compiles to PTX for {} and the driver does the rest; with \
             a newer NVRTC, models start sooner",
            nvrtc.version(),
            nvrtc.target
        );
        Ok(nvrtc)
    }

    /// The library at `path`, unless it is missing or of no use to this GPU. A better one may be further on.
    fn open_at(path: &Path, architecture: u32, hopper: bool) -> Option<Self> {
        let library = load(path)?;
        let examine = || {
            let version @ [major, minor] = version_of(&library)?;
            ensure!(version >= OLDEST, "NVRTC {major}.{minor} is too old");
            let target = Target::choose(architecture, hopper, &architectures_of(&library)?);
            Ok((version, target.with_context(|| format!("NVRTC {major}.{minor} lacks sm_{architecture}"))?))
        };
        let pass_over =
            |reason: &anyhow::Error| tracing::info!("passing over {}: {reason:#}", path.display());
        let (version, target) = examine().inspect_err(pass_over).ok()?;
        Some(Self { library, _builtins: None, version, target })
    }

    /// Readies the library that the search has settled on.
    fn in_use(self, path: &Path) -> Self {
        let [major, minor] = self.version;
        tracing::debug!("NVRTC {major}.{minor} is {}", path.display());
        Self {
            _builtins: load(&path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"))),
            ..self
        }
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
            match self.target.code {
                Code::Cubin => {
                    call!(self.library, nvrtcGetCUBINSize(program => Program, &mut size => *mut usize))?
                }
                Code::Ptx => {
                    call!(self.library, nvrtcGetPTXSize(program => Program, &mut size => *mut usize))?
                }
            }
            let mut code = vec![0; size];
            let start = code.as_mut_ptr();
            match self.target.code {
                Code::Cubin => call!(self.library, nvrtcGetCUBIN(program => Program, start => *mut u8))?,
                Code::Ptx => call!(self.library, nvrtcGetPTX(program => Program, start => *mut u8))?,
            }
            Ok(code)
        }
    }
}

impl Compiler for Nvrtc {
    fn version(&self) -> String {
        format!("NVRTC {}.{}", self.version[0], self.version[1])
    }

    fn options(&self) -> Vec<String> {
        vec![
            format!("--gpu-architecture={}", self.target),
            format!("-DHOPPER={}", u8::from(self.target.hopper)),
            "--std=c++17".into(),
            // A variant leaves some of a header's constants unused.
            "--diag-suppress=177".into(),
            "--device-as-default-execution-space".into(),
            "--fmad=false".into(),
        ]
    }

    fn headers(&self) -> &'static [SourceFile] {
        HEADERS
    }

    fn compile(&self, name: &str, text: &str, headers: &[SourceFile], options: &[String]) -> Result<Vec<u8>> {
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

fn version_of(library: &Library) -> Result<[c_int; 2]> {
    let [mut major, mut minor] = [0; 2];
    // SAFETY: the signature is nvrtc.h's.
    unsafe { call!(library, nvrtcVersion(&mut major => *mut c_int, &mut minor => *mut c_int)) }?;
    Ok([major, minor])
}

/// The compute capabilities that it compiles for, such as 90.
fn architectures_of(library: &Library) -> Result<Vec<u32>> {
    let mut count = 0;
    // SAFETY: the signatures are nvrtc.h's, and the list has the length that was just asked for.
    unsafe {
        call!(library, nvrtcGetNumSupportedArchs(&mut count => *mut c_int))?;
        let mut architectures = vec![0u32; usize::try_from(count)?];
        call!(library, nvrtcGetSupportedArchs(architectures.as_mut_ptr().cast() => *mut c_int))?;
        Ok(architectures)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nvrtc_is_no_newer_than_the_driver_and_the_manual_gives_the_same_advice() {
        let majors = |driver| Vec::from_iter(releases_for(driver).iter().map(|release| release.major));
        assert_eq!(majors(Some(12_080)), [12]);
        assert_eq!([None, Some(13_000), Some(14_000)].map(majors), [[13, 12]; 3]);
        let manual = include_str!("../../../docs/installation.md");
        for advice in RELEASES.iter().map(how_to_install) {
            let commands: Vec<_> = advice.split('`').skip(1).step_by(2).collect();
            assert!(commands.len() == 2 && commands.iter().all(|line| manual.contains(line)), "{advice}");
        }
    }
}
