//! What all the programs on one GPU share.

use std::cmp::Reverse;
use std::sync::Arc;

use anyhow::Result;
use celer_core::Abilities;

use crate::buckets::Kernels;
use crate::cache::KernelCache;
use crate::driver::{Driver, Handle};
use crate::launch::Launch;

/// Clones share the device and its compiled kernels.
#[derive(Clone)]
pub(crate) struct GpuContext {
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) abilities: Abilities,
    pub(crate) kernels: Arc<KernelCache>,
}

impl GpuContext {
    /// Compiles and loads kernels before any step needs them.
    pub(crate) fn compile(&self, kernels: &Kernels) -> Result<()> {
        tracing::debug!("preparing {} kernels", kernels.len());
        // The longest start first, so that the cores finish together.
        let mut kernels = Vec::from_iter(kernels);
        kernels.sort_by_cached_key(|kernel| Reverse(kernel.text().len()));
        self.kernels.functions(&*self.driver, &kernels).map(drop)
    }

    /// Pairs each launch with its function, compiling what is new.
    pub(crate) fn resolve(&self, launches: Vec<Launch>) -> Result<Vec<(Handle, Launch)>> {
        let kernels: Vec<_> = launches.iter().map(|launch| &launch.kernel).collect();
        let functions = self.kernels.functions(&*self.driver, &kernels)?;
        Ok(functions.into_iter().zip(launches).collect())
    }
}
