//! The kinds of launch that the megakernel can run.

use celer_gpu_kernels::{Address, Launch, WARP_SIZE};

use super::forwarding::{Ports, Region};

/// The warps that do a phase's arithmetic. The order of a matmul's sums follows from this number.
pub(crate) const CONSUMER_WARPS: usize = 8;
pub(crate) const CONSUMER_THREADS: usize = CONSUMER_WARPS * WARP_SIZE;

/// How a launch runs inside the megakernel. A provider [attaches](Launch::attach) this to the launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// It reads its weights and inputs from the ring, so it can't run outside the megakernel. Its source
    /// defines a `Phase` type, as phase.cuh describes.
    Streaming { stage_bytes: usize, routing: Option<Routing>, ports: Ports },
    /// The prefetch warp prepares its shared memory while earlier phases run. Its source defines a `Phase`
    /// type too, and a kernel for when it runs alone.
    Prefetching { ports: Ports },
    /// An ordinary kernel, which runs as virtual_grid.cuh describes. Any [inlinable](Launch::inlinable) launch
    /// is one of these.
    Plain,
}

/// In place of a [`Phase`]: the launch shares that phase with another, which the later blocks run instead.
pub(crate) struct SideBySide {
    pub(crate) phase: Phase,
    pub(crate) other: Launch,
    /// The first of those blocks.
    pub(crate) first_block: usize,
}

/// The table in which a streaming phase groups its items by expert. Neighbouring phases whose tables are equal
/// share one, so that the second can read its weights ahead of the grid barrier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Routing {
    /// Each row's experts.
    pub(crate) ids: Address,
    pub(crate) experts: usize,
    pub(crate) items: usize,
    pub(crate) group_items: usize,
    pub(crate) table_bytes: usize,
}

impl Phase {
    /// The kind of phase that a launch can be, if any.
    pub(super) fn of(launch: &Launch) -> Option<Self> {
        let shared = launch.attachment::<SideBySide>().map(|both| &both.phase);
        match launch.attachment::<Self>().or(shared) {
            Some(&phase) => Some(phase),
            None if launch.inlinable => Some(Self::Plain),
            None => None,
        }
    }

    pub(super) fn routing(self) -> Option<Routing> {
        match self {
            Self::Streaming { routing, .. } => routing,
            Self::Prefetching { .. } | Self::Plain => None,
        }
    }

    pub(super) fn prefetches(self) -> bool {
        matches!(self, Self::Prefetching { .. })
    }

    /// The size of the ring's stages that it needs, or zero if it doesn't use the ring.
    pub(super) fn stage_bytes(self) -> usize {
        match self {
            Self::Streaming { stage_bytes, .. } => stage_bytes,
            Self::Prefetching { .. } | Self::Plain => 0,
        }
    }
}

/// A launch that has been accepted as a phase.
pub(super) struct PhaseLaunch {
    pub(super) phase: Phase,
    pub(super) launch: Launch,
}

impl PhaseLaunch {
    pub(super) fn side_by_side(&self) -> Option<&SideBySide> {
        self.launch.attachment()
    }

    pub(super) fn ports(&self) -> Ports {
        match self.phase {
            Phase::Streaming { ports, .. } | Phase::Prefetching { ports } => ports,
            Phase::Plain => {
                let Some(forwarded) = self.launch.forwarded else { return Ports::default() };
                let output = Region::of(forwarded.result, forwarded.rows);
                Ports { output, has_other_output: forwarded.has_other_results, ..Ports::default() }
            }
        }
    }
}
