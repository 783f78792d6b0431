//! The choice of a backend.

use std::ops::Deref;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use celer_core::{Backend, DeviceOptions};

use crate::LoadOptions;

/// A started backend. Cloning shares it.
#[derive(Clone)]
pub struct Device {
    backend: &'static Backend,
    device: Arc<dyn celer_core::Device>,
}

impl Device {
    /// Starts the backend that the options name, or else the best one that can start, and says which.
    pub fn choose(options: &LoadOptions) -> Result<Self> {
        let device = match &options.backend {
            Some(name) => Self::named(name, options)?,
            None => Self::best(options)?,
        };
        tracing::info!("using {}: {}", device.backend.name, device.describe());
        Ok(device)
    }

    /// The hardware, in a line.
    pub fn describe(&self) -> String {
        self.device.describe()
    }

    /// Starts this backend, with no notice.
    #[doc(hidden)]
    pub fn open(backend: &'static Backend, options: &LoadOptions) -> Result<Self> {
        let LoadOptions { precision, threads, .. } = *options;
        let (settings, by_name) =
            (options.settings.clone(), options.backend.as_deref() == Some(backend.name));
        let device = (backend.open)(&DeviceOptions { settings, precision, threads, by_name })?;
        Ok(Self { backend, device: device.into() })
    }

    #[doc(hidden)]
    pub fn backend(&self) -> &'static Backend {
        self.backend
    }

    fn named(name: &str, options: &LoadOptions) -> Result<Self> {
        let all = Backend::all();
        let Some(backend) = all.iter().find(|backend| backend.name == name) else {
            let names: Vec<_> = all.iter().map(|backend| backend.name).collect();
            bail!("this build has no {name} backend; use one of: {}", names.join(", "));
        };
        Self::open(backend, options).with_context(|| format!("the {name} backend can't start"))
    }

    fn best(options: &LoadOptions) -> Result<Self> {
        for backend in Backend::all() {
            match Self::open(backend, options) {
                Ok(device) => return Ok(device),
                Err(reason) => tracing::info!("passing over {}: {reason:#}", backend.name),
            }
        }
        bail!("no backend can start; `celer doctor` says why")
    }
}

#[doc(hidden)]
impl Deref for Device {
    type Target = dyn celer_core::Device;

    fn deref(&self) -> &Self::Target {
        &*self.device
    }
}
