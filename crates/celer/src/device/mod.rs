//! The choice of a backend.

mod check;
mod records;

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
    /// Models run on it with no check of their kernels.
    exempt: bool,
}

impl Device {
    /// Starts the backend that the options name, or else the best one that can start, and says which.
    pub fn choose(options: &LoadOptions) -> Result<Self> {
        let device = match &options.backend {
            Some(name) => Self::named(name, options)?,
            None => Self::best_below(None, options)?,
        };
        device.announce();
        Ok(device)
    }

    pub(crate) fn announce(&self) {
        tracing::info!("using {}: {}", self.backend.name, self.describe());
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
        Ok(Self { backend, device: device.into(), exempt: false })
    }

    /// The same device, for a caller that judges the results itself and so needs no check beforehand.
    #[doc(hidden)]
    pub fn unchecked(self) -> Self {
        Self { exempt: true, ..self }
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

    /// Starts the best backend that can start, of those that rank below a `rejected` one.
    pub(crate) fn best_below(rejected: Option<&Self>, options: &LoadOptions) -> Result<Self> {
        let all = Backend::all();
        let rank_of = |device: &Self| all.iter().position(|&backend| std::ptr::eq(backend, device.backend));
        for &backend in &all[rejected.and_then(rank_of).map_or(0, |rank| rank + 1)..] {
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
