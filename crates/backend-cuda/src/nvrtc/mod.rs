//! NVRTC, NVIDIA's run-time compiler, as the [`Compiler`] of this backend's kernels.

mod library;
mod search;
mod target;

use std::path::PathBuf;

use anyhow::Result;
use celer_gpu_kernels::{Compiler, SourceFile};

use self::search::Installation;
use crate::headers::HEADERS;

pub(crate) struct Nvrtc(Installation);

impl Nvrtc {
    /// Finds a compiler for this GPU, looking in `folders` first.
    pub(crate) fn open(folders: &[PathBuf], architecture: u32, hopper: bool) -> Result<Self> {
        let mut installation = search::find(folders, architecture, hopper)?;
        installation.library.load_builtins();
        Ok(Self(installation))
    }
}

impl Compiler for Nvrtc {
    fn version(&self) -> String {
        self.0.library.version.to_string()
    }

    fn options(&self) -> Vec<String> {
        let target = self.0.target;
        vec![
            format!("--gpu-architecture={target}"),
            format!("-DHOPPER={}", u8::from(target.hopper)),
            "--std=c++17".into(),
            // This is the warning about unused declarations. A variant leaves some of a header's constants unused.
            "--diag-suppress=177".into(),
            "--device-as-default-execution-space".into(),
            // The kernels write each fused multiply-add out, so that a shared function rounds alike in all of them.
            "--fmad=false".into(),
        ]
    }

    fn headers(&self) -> &'static [SourceFile] {
        HEADERS
    }

    fn compile(&self, name: &str, text: &str, headers: &[SourceFile], options: &[String]) -> Result<Vec<u8>> {
        let program = self.0.library.create_program(name, text, headers)?;
        program.compile(options)?;
        program.code(self.0.target.code)
    }
}
