//! The choice of a backend.

mod check;
mod kernel_tests;
mod records;

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use celer_core::{Abilities, Backend, DeviceOptions, NoSuchGpu};

pub use self::kernel_tests::{KernelTestOptions, KernelTestResult, TestStatus};
use crate::{LoadOptions, Precision};

/// A backend that has started. Cloning shares it.
#[derive(Clone)]
pub struct Device {
    backend: &'static Backend,
    device: Arc<dyn celer_core::Device>,
    /// Models run on it with no check of their kernels.
    exempt: bool,
    /// What stands for its free memory while a model is sized that others will make room for.
    assumed_free: Option<u64>,
}

impl Device {
    /// The names of this build's backends, in the order that automatic choice tries them.
    pub fn backend_names() -> Vec<&'static str> {
        Backend::all().iter().map(|backend| backend.name).collect()
    }

    /// Starts the backend that the options name, or else the best one that can start, and logs which it is.
    pub fn choose(options: &LoadOptions) -> Result<Self> {
        let device = match &options.backend {
            Some(name) => Self::start(find_backend(name)?, options)
                .with_context(|| format!("the {name} backend can't start"))?,
            None => Self::best_below(None, options)?,
        };
        device.announce();
        Ok(device)
    }

    /// Starts the backend with this name, whichever one the options name, and logs nothing.
    pub fn open(backend: &str, options: &LoadOptions) -> Result<Self> {
        Self::start(find_backend(backend)?, options)
    }

    /// Starts the device that all others are compared with, which is the CPU in f32.
    pub fn reference(options: &LoadOptions) -> Result<Self> {
        // The backend of last resort is the one that has a plain kernel for every op.
        let backend = Backend::all().pop().context("no backend is linked")?;
        Self::start(backend, &LoadOptions { precision: Precision::F32, ..options.clone() })
    }

    /// The same device, without the check of each model's kernels at first use. It is for a caller that checks the
    /// results itself.
    pub fn unchecked(self) -> Self {
        Self { exempt: true, ..self }
    }

    /// The name that [`LoadOptions::backend`] takes, such as `cuda`.
    pub fn backend_name(&self) -> &'static str {
        self.backend.name
    }

    /// The hardware, in one line.
    pub fn describe(&self) -> String {
        self.device.describe()
    }

    /// The bytes that weights, the KV cache and scratch memory could still take.
    pub fn free_memory(&self) -> Result<u64> {
        self.assumed_free.map_or_else(|| self.device.free_memory(), Ok)
    }

    pub(crate) fn assuming_free(self, bytes: Option<u64>) -> Self {
        Self { assumed_free: bytes, ..self }
    }

    /// Starts the same backend once more.
    pub(crate) fn sibling(&self, options: &LoadOptions) -> Result<Self> {
        Self::start(self.backend, options)
    }

    pub(crate) fn abilities(&self) -> &Abilities {
        self.device.abilities()
    }

    pub(crate) fn announce(&self) {
        tracing::info!("using {}: {}", self.backend.name, self.describe());
    }

    /// Starts the best backend that can start, of those that rank below a `rejected` one.
    pub(crate) fn best_below(rejected: Option<&Self>, options: &LoadOptions) -> Result<Self> {
        let mut candidates = Backend::all();
        if let Some(rejected) = rejected
            && let Some(rank) = candidates.iter().position(|&backend| std::ptr::eq(backend, rejected.backend))
        {
            candidates.drain(..=rank);
        }
        for backend in candidates {
            match Self::start(backend, options) {
                Ok(device) => return Ok(device),
                Err(reason) if reason.is::<NoSuchGpu>() => {
                    tracing::debug!("passing over {}: {reason:#}", backend.name)
                }
                // The machine may have such a GPU, so its owner will want to know why it is not used.
                Err(reason) => tracing::info!("passing over {}: {reason:#}", backend.name),
            }
        }
        bail!("no backend can start; `celer doctor` says why")
    }

    fn start(backend: &'static Backend, options: &LoadOptions) -> Result<Self> {
        let device = (backend.open)(&DeviceOptions {
            settings: options.settings.clone(),
            precision: options.precision,
            threads: options.threads,
            by_name: options.backend.as_deref() == Some(backend.name),
        })?;
        Ok(Self { backend, device: device.into(), exempt: false, assumed_free: None })
    }
}

/// The backend's own interface, for the workspace's crates.
impl AsRef<dyn celer_core::Device> for Device {
    fn as_ref(&self) -> &(dyn celer_core::Device + 'static) {
        &*self.device
    }
}

fn find_backend(name: &str) -> Result<&'static Backend> {
    Backend::all().into_iter().find(|backend| backend.name == name).with_context(|| {
        format!("this build has no {name} backend; use one of: {}", Device::backend_names().join(", "))
    })
}
