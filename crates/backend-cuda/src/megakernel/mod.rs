//! Runs a step of a few rows as one kernel, which streams the weights without a pause. megakernel.cu says how.
//!
//! Providers describe ordinary launches, and say which of them can be a [`Phase`]. The [`linker`] then merges
//! each run of those into one launch, whose source it generates from theirs.

mod descriptor;
mod forwarding;
mod launch;
mod linker;
mod phase;
mod source;

pub(crate) use forwarding::{Ports, Region};
pub(crate) use linker::linker;
pub(crate) use phase::{CONSUMER_THREADS, CONSUMER_WARPS, Phase, Routing, SideBySide};
