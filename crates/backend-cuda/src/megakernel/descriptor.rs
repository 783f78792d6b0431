//! What the megakernel is told about each of its phases, and about how it follows the one before.

use anyhow::{Result, bail, ensure};
use celer_gpu_kernels::{Address, Launch, kernel_struct};

use super::forwarding::{self, ForwardedCopy, Ports};
use super::phase::{Phase, PhaseLaunch, SideBySide};
use super::source::Variants;

/// The room for a phase's arguments.
const ARGS_WORDS: usize = 27;
/// Running more blocks than this one after another takes longer than the grid barrier that it would save.
const MAX_REPLICATED_BLOCKS: u32 = 2;

/// When a routed phase fills the routing table, as phase.cuh numbers it.
#[derive(Clone, Copy, PartialEq)]
enum RoutingTime {
    /// The phase is not routed, or the previous one left the table that it needs.
    Never,
    AfterBarrier,
    /// The previous phase is replicated, so the block has seen all the choices that there are.
    BeforeBarrier,
}

kernel_struct! {
    /// A launch that has become a phase.
    #[derive(Default)]
    pub(super) struct PhaseDescriptor {
        /// Each phase has two descriptors. The blocks from this one on take the second.
        first_block: u32,
        threads: u16,
        grid: [u16; 3],
        /// Its index among the megakernel's variants.
        variant: u8,
        /// A `RoutingTime`.
        routing: u8,
        /// Of the number of earlier phases that filled the routing table, or that prefetched, if this one does.
        parity: u8,
        /// One if every block runs its whole grid.
        is_replicated: u8,
        /// The size of the copy that `input` is part of.
        received_bytes: u32,
        /// With this, a descriptor is a whole number of 16-byte loads, and its arguments start with one.
        padding: u32,
        input: ForwardedCopy,
        args: [u64; ARGS_WORDS],
        output: ForwardedCopy,
    }
}

pub(super) fn describe(
    phases: &[PhaseLaunch],
    variants: &Variants,
    forwarding_buffers: Address,
) -> Result<Vec<PhaseDescriptor>> {
    let times = Vec::from_iter((0..phases.len()).map(|index| routing_time(phases, index)));
    let ports = Vec::from_iter((0..phases.len()).map(|index| usable_ports(phases, index, times[index])));
    let links = forwarding::links(&ports, forwarding_buffers);

    let (mut routing_parity, mut prefetch_parity) = (0, 0);
    let mut descriptors = Vec::new();
    for (index, member @ PhaseLaunch { phase, launch }) in phases.iter().enumerate() {
        let first = PhaseDescriptor {
            threads: launch.threads as u16,
            grid: launch.grid.map(|blocks| blocks as u16),
            variant: variants.index_of(&launch.kernel) as u8,
            routing: times[index] as u8,
            parity: if phase.prefetches() { prefetch_parity } else { routing_parity },
            is_replicated: (times.get(index + 1) == Some(&RoutingTime::BeforeBarrier)).into(),
            received_bytes: links[index].bytes as u32,
            input: links[index].copy,
            output: links.get(index + 1).map(|link| link.copy).unwrap_or_default(),
            args: args_of(launch)?,
            ..PhaseDescriptor::default()
        };
        let second = match member.side_by_side() {
            Some(SideBySide { other, first_block, .. }) => PhaseDescriptor {
                first_block: *first_block as u32,
                variant: variants.index_of(&other.kernel) as u8,
                args: args_of(other)?,
                ..first
            },
            None => first,
        };
        descriptors.extend([first, second]);
        routing_parity ^= u8::from(times[index] != RoutingTime::Never);
        prefetch_parity ^= u8::from(phase.prefetches());
    }
    Ok(descriptors)
}

fn usable_ports(phases: &[PhaseLaunch], index: usize, time: RoutingTime) -> Ports {
    let phase = phases[index].phase;
    // A phase that has yet to route doesn't know which of its inputs it needs.
    let must_route = time != RoutingTime::Never;
    // Attention uses its mailboxes ahead of the barrier, and all attentions share those.
    let shares_mailboxes = phase.prefetches() && index > 0 && phases[index - 1].phase.prefetches();
    let ports = phases[index].ports();
    Ports { input: ports.input.filter(|_| !must_route && !shares_mailboxes), ..ports }
}

fn routing_time(phases: &[PhaseLaunch], index: usize) -> RoutingTime {
    let routing = phases[index].phase.routing();
    let previous = phases[..index].last();
    if routing.is_none() || previous.is_some_and(|previous| previous.phase.routing() == routing) {
        RoutingTime::Never
    } else if previous.is_some_and(can_replicate) {
        RoutingTime::BeforeBarrier
    } else {
        RoutingTime::AfterBarrier
    }
}

fn can_replicate(PhaseLaunch { phase, launch }: &PhaseLaunch) -> bool {
    *phase == Phase::Plain
        && launch.replicable
        && launch.grid.iter().product::<u32>() <= MAX_REPLICATED_BLOCKS
}

fn args_of(launch: &Launch) -> Result<[u64; ARGS_WORDS]> {
    let entry = launch.kernel.entry;
    let [args] = &launch.args[..] else { bail!("`{entry}` must take one argument struct to be a phase") };
    let args = args.bytes()?;
    let mut words = [0; ARGS_WORDS];
    let room: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
    ensure!(args.len() <= room.len(), "the arguments of `{entry}` are too large for a phase");
    room[..args.len()].copy_from_slice(&args);
    Ok(words)
}
