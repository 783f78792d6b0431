//! AMD's run-time compiler.

#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::ptr;

use anyhow::{Result, anyhow};
use celer_env_config::rocm::RocmSettings;
use celer_gpu_kernels::{CStrings, Compiler, SourceFile, kernel_file};

use crate::library::{self, c_text, calls};
use crate::target::{self, Target};
use crate::{comgr, hip};

const HEADERS: &[SourceFile] = &[
    kernel_file!("bf16x8.cuh"),
    kernel_file!("gemv.cuh"),
    kernel_file!("kv_tile.cuh"),
    kernel_file!("mma.cuh"),
    kernel_file!("vendor.cuh"),
    kernel_file!("weight_fragment.cuh"),
    kernel_file!("work.cuh"),
];

type hiprtcProgram = *mut c_void;
type hiprtcResult = c_uint;

calls!(Api -> hiprtcResult {
    fn hiprtcVersion(*mut c_int, *mut c_int);
    fn hiprtcCreateProgram(
        *mut hiprtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char
    );
    fn hiprtcCompileProgram(hiprtcProgram, c_int, *const *const c_char);
    fn hiprtcGetProgramLogSize(hiprtcProgram, *mut usize);
    fn hiprtcGetProgramLog(hiprtcProgram, *mut c_char);
    fn hiprtcGetCodeSize(hiprtcProgram, *mut usize);
    fn hiprtcGetCode(hiprtcProgram, *mut c_char);
    fn hiprtcDestroyProgram(*mut hiprtcProgram);
});

pub(crate) struct Hiprtc {
    api: Api,
    version: String,
    processor: String,
    /// Other processors, which are compiled for ahead of time.
    ahead: Vec<String>,
}

/// Makes a call, and checks its status.
macro_rules! call {
    ($api:expr, $name:ident($($value:expr),*)) => {
        match ($api.$name)($($value),*) {
            0 => Ok(()),
            status => Err(anyhow!("{} failed with status {status}", stringify!($name))),
        }
    };
}

impl Hiprtc {
    pub(crate) fn open(settings: &RocmSettings, target: &Target) -> Result<Self> {
        let hip = hip::Api::find(&settings.library_dirs)?;
        let library = library::load("libhiprtc", [7, 6], &settings.library_dirs)?;
        // SAFETY: the signatures are hiprtc.h's.
        let api = unsafe { Api::of(library)? };
        Ok(Self {
            version: version(&api, &hip)?,
            api,
            processor: target.processor.clone(),
            ahead: processors_ahead(settings, target)?,
        })
    }

    /// Compiles a program that has been created, and gives its code.
    ///
    /// # Safety
    /// `program` is live.
    unsafe fn compile_program(&self, program: hiprtcProgram, options: &[String]) -> Result<Vec<u8>> {
        let api = &self.api;
        let options = CStrings::new(options.iter().map(String::as_str))?;
        // SAFETY: the caller's promise, and the buffer has the size that was just asked for.
        unsafe {
            if let Err(error) = call!(api, hiprtcCompileProgram(program, options.count(), options.as_ptr())) {
                return Err(error.context(self.log(program)?));
            }
            let mut size = 0;
            call!(api, hiprtcGetCodeSize(program, &mut size))?;
            let mut code = vec![0u8; size];
            call!(api, hiprtcGetCode(program, code.as_mut_ptr().cast()))?;
            Ok(code)
        }
    }

    /// What the compiler said about a program.
    ///
    /// # Safety
    /// `program` is live.
    unsafe fn log(&self, program: hiprtcProgram) -> Result<String> {
        let mut size = 0;
        // SAFETY: the caller's promise, and the buffer has the size that was just asked for.
        unsafe {
            call!(self.api, hiprtcGetProgramLogSize(program, &mut size))?;
            let mut log = vec![0u8; size + 1];
            call!(self.api, hiprtcGetProgramLog(program, log.as_mut_ptr().cast()))?;
            Ok(c_text(&log).trim_end().to_owned())
        }
    }
}

/// hipRTC's own number stays the same from release to release, so HIP's is added.
fn version(api: &Api, hip: &hip::Api) -> Result<String> {
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: each call writes integers.
    let runtime = unsafe {
        call!(api, hiprtcVersion(&mut major, &mut minor))?;
        hip.output(|version| (hip.hipRuntimeGetVersion)(version))?
    };
    Ok(format!("hiprtc {major}.{minor} of HIP {runtime}"))
}

/// The other processors that the settings name. hipRTC crashes on one that it doesn't know, so they are held
/// against the list of its code object manager.
fn processors_ahead(settings: &RocmSettings, target: &Target) -> Result<Vec<String>> {
    let mut wanted: Vec<_> = settings.targets.iter().flat_map(|id| target::processors(id)).collect();
    wanted.retain(|&other| other != target.processor);
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    let mut known = comgr::processors(&settings.library_dirs)?;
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
    vec![
        format!("--offload-arch={processor}"),
        "-O3".into(),
        "-std=c++17".into(),
        // Kernels write `fmaf` where they mean it, so that two which share a function are bit-identical.
        "-ffp-contract=off".into(),
    ]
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

    fn headers(&self) -> &'static [SourceFile] {
        HEADERS
    }

    fn compile(&self, name: &str, text: &str, headers: &[SourceFile], options: &[String]) -> Result<Vec<u8>> {
        let name = CString::new(name)?;
        let text = CString::new(text)?;
        let texts = CStrings::new(headers.iter().map(|header| header.text))?;
        let names = CStrings::new(headers.iter().map(|header| header.name))?;
        let mut program = ptr::null_mut();
        let api = &self.api;
        // SAFETY: the strings outlive the program, and it is destroyed once.
        unsafe {
            call!(
                api,
                hiprtcCreateProgram(
                    &mut program,
                    text.as_ptr(),
                    name.as_ptr(),
                    names.count(),
                    texts.as_ptr(),
                    names.as_ptr()
                )
            )?;
            let code = self.compile_program(program, options);
            call!(api, hiprtcDestroyProgram(&mut program))?;
            code
        }
    }
}
