//! What a backend or a plugin supplies to turn a plan into launches, and how a kernel is registered for an op.

use anyhow::Result;
use celer_core::Call;

use crate::builder::Builder;
use crate::launch::Launch;
use crate::step::DeviceStep;

/// The [set](celer_core::Provider::set) of providers whose kernels run on both CUDA and HIP.
pub const PORTABLE: &str = "gpu";

/// The name of this crate's own providers.
pub(crate) const NAME: &str = "gpu-portable";

/// Prepares one call of a plan, once, at load. This is the type of
/// [`Provider::build`](celer_core::Provider::build) for GPU kernels.
pub type Build = fn(&mut Builder, &Call) -> Result<Launcher>;

/// Adds one call's launches for a step. It isn't asked when the call has no rows.
///
/// The launches are kept and replayed for later steps of the same shape, so they may depend on nothing else.
/// To find the kernels that it needs, it may also be asked about steps that never run.
pub type Launcher = Box<dyn Fn(&DeviceStep, &mut Vec<Launch>) + Send + Sync>;

/// Registers a [`Build`] function for an op, under a name, on both CUDA and HIP. A priority and a
/// [test of support](celer_core::Provider::supports) may follow.
#[macro_export]
macro_rules! provide {
    ($op:expr, $name:expr, $build:expr) => {
        $crate::provide!($op, $name, $build, 0, |_| Ok(()));
    };
    ($op:expr, $name:expr, $build:expr, $priority:expr, $supports:expr) => {
        $crate::celer_core::inventory::submit!($crate::celer_core::Provider {
            set: $crate::PORTABLE,
            op: $op.name,
            name: $name,
            priority: $priority,
            supports: $supports,
            build: &($build as $crate::Build),
        });
    };
}

/// Rewrites a run of a step's launches as a whole, such as by merging some into one.
pub type Linker = Box<dyn Fn(Vec<Launch>) -> Result<Vec<Launch>> + Send + Sync>;

/// Makes a backend's [`Linker`] for one program.
pub type BuildLinker = fn(&mut Builder) -> Result<Linker>;
