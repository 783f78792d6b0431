//! AMD's run-time compiler.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use anyhow::{Context, Result, ensure};
use celer_env_config::Rocm as Settings;
use celer_gpu_kernels::{Compiler, File, kernel_file};
use libloading::Library;

use crate::hip::{self, Api};
use crate::target::{self, Target};

const HEADERS: &[File] = &[
    kernel_file!("gemv.cuh"),
    kernel_file!("matrix.cuh"),
    kernel_file!("piece.cuh"),
    kernel_file!("share.cuh"),
    kernel_file!("vendor.cuh"),
    kernel_file!("work.cuh"),
];

type Program = *mut c_void;
type Strings = *const *const c_char;

pub(crate) struct Hiprtc {
    library: &'static Library,
    version: String,
    processor: String,
    /// Other processors, which are compiled for ahead of time.
    ahead: Vec<String>,
}

/// Calls the function with this name and these parameters, and checks its status.
macro_rules! call {
    ($library:expr, $name:ident($($value:expr => $type:ty),*)) => {{
        let function = $library.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name));
        function.map_err(anyhow::Error::from).and_then(|function| {
            let status = function($($value),*);
            ensure!(status == 0, "{} failed with status {status}", stringify!($name));
            Ok(())
        })
    }};
}

impl Hiprtc {
    pub(crate) fn open(settings: &Settings, target: &Target) -> Result<Self> {
        let (api, library) =
            (Api::find(&settings.library_dirs)?, hip::load("libhiprtc", [7, 6], &settings.library_dirs)?);
        let [mut major, mut minor] = [0; 2];
        // SAFETY: the signature is hiprtc.h's, and each call writes integers.
        let runtime = unsafe {
            call!(library, hiprtcVersion(&mut major => *mut c_int, &mut minor => *mut c_int))?;
            api.output(|version| (api.hipRuntimeGetVersion)(version))?
        };
        Ok(Self {
            library,
            // hipRTC's own number stays the same from release to release.
            version: format!("hiprtc {major}.{minor} of HIP {runtime}"),
            processor: target.processor.clone(),
            ahead: ahead(settings, target)?,
        })
    }

    /// Compiles a program that has been created, and gives its code.
    ///
    /// # Safety
    /// `program` is live.
    unsafe fn code(&self, program: Program, options: &[String]) -> Result<Vec<u8>> {
        let options = CStrings::new(options.iter().map(String::as_str))?;
        let (library, mut size) = (self.library, 0);
        // SAFETY: the signatures are hiprtc.h's, and each buffer has the size that was just asked for.
        unsafe {
            let compiled = call!(
                library,
                hiprtcCompileProgram(program => Program, options.count() => c_int, options.as_ptr() => Strings)
            );
            if let Err(error) = compiled {
                call!(library, hiprtcGetProgramLogSize(program => Program, &mut size => *mut usize))?;
                let mut log = vec![0; size + 1];
                call!(library, hiprtcGetProgramLog(program => Program, log.as_mut_ptr() => *mut u8))?;
                return Err(error).context(hip::text(&log).trim_end().to_owned());
            }
            call!(library, hiprtcGetCodeSize(program => Program, &mut size => *mut usize))?;
            let mut code = vec![0; size];
            call!(library, hiprtcGetCode(program => Program, code.as_mut_ptr() => *mut u8))?;
            Ok(code)
        }
    }
}

/// The other processors that the settings name. hipRTC crashes on one that it doesn't know, so they are held
/// against the list of its code object manager.
fn ahead(settings: &Settings, target: &Target) -> Result<Vec<String>> {
    let mut wanted: Vec<_> = settings.targets.iter().flat_map(|id| target::processors(id)).collect();
    wanted.retain(|&other| other != target.processor);
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    let (comgr, mut count) = (hip::load("libamd_comgr", [3, 2], &settings.library_dirs)?, 0);
    let mut known = Vec::new();
    // SAFETY: the signatures are amd_comgr.h's, and each name is a static string.
    unsafe {
        call!(comgr, amd_comgr_get_isa_count(&mut count => *mut usize))?;
        for index in 0..count {
            let mut name = ptr::null();
            call!(comgr, amd_comgr_get_isa_name(index => usize, &mut name => *mut *const c_char))?;
            known.extend(CStr::from_ptr(name).to_str()?.strip_prefix("amdgcn-amd-amdhsa--"));
        }
    }
    // The kernels are written for gfx9 and later.
    known.retain(|name| name.starts_with("gfx9") || name.starts_with("gfx1"));
    let (usable, unknown): (Vec<_>, Vec<_>) = wanted.into_iter().partition(|name| known.contains(name));
    if !unknown.is_empty() {
        tracing::warn!(
            "[ROCm] MLX_ROCM_ARCHITECTURES: skipping {}, which can't be compiled for here",
            unknown.join(", ")
        );
    }
    Ok(usable.into_iter().map(String::from).collect())
}

/// With no features such as `xnack` named, the code loads in any mode of its processor.
fn options(processor: &str) -> Vec<String> {
    vec![format!("--offload-arch={processor}"), "-O3".into(), "-std=c++17".into(), "-ffp-contract=off".into()]
}

impl Compiler for Hiprtc {
    fn version(&self) -> String {
        self.version.clone()
    }

    fn options(&self) -> Vec<String> {
        options(&self.processor)
    }

    fn options_ahead(&self) -> Vec<Vec<String>> {
        self.ahead.iter().map(|processor| options(processor)).collect()
    }

    fn headers(&self) -> &'static [File] {
        HEADERS
    }

    fn compile(&self, name: &str, text: &str, headers: &[File], options: &[String]) -> Result<Vec<u8>> {
        let (name, text) = (CString::new(name)?, CString::new(text)?);
        let texts = CStrings::new(headers.iter().map(|header| header.text))?;
        let names = CStrings::new(headers.iter().map(|header| header.name))?;
        let mut program = ptr::null_mut();
        // SAFETY: the signatures are hiprtc.h's, the strings outlive the program, and it is destroyed once.
        unsafe {
            call!(self.library, hiprtcCreateProgram(
                &mut program => *mut Program,
                text.as_ptr() => *const c_char,
                name.as_ptr() => *const c_char,
                names.count() => c_int,
                texts.as_ptr() => Strings,
                names.as_ptr() => Strings
            ))?;
            let code = self.code(program, options);
            call!(self.library, hiprtcDestroyProgram(&mut program => *mut Program)).and(code)
        }
    }
}

/// A C array of C strings.
struct CStrings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Self> {
        let owners = texts.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners })
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }

    fn as_ptr(&self) -> Strings {
        self.pointers.as_ptr()
    }
}
