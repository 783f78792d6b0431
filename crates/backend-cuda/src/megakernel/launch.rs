//! The launch of megakernel.cu for a run of phases: its shared memory and its arguments.

use anyhow::{Result, ensure};
use celer_gpu_kernels::{
    Address, Arg, Hardware, KernelSource, KernelValue, Launch, WARP_SIZE, kernel_file, kernel_struct,
};

use super::descriptor::{PhaseDescriptor, describe};
use super::forwarding;
use super::phase::{CONSUMER_WARPS, PhaseLaunch};
use super::source::Variants;
use crate::ring::MAX_STAGES;

/// The weight producer, the prefetch warp and the control warp.
const HELPER_WARPS: usize = 3;
/// Shared memory for the driver, the ring's barriers and the phases' static variables.
const STATIC_SHARED_BYTES: usize = 5632;
/// The TMA is slower with addresses that are less aligned than this.
const SHARED_ALIGNMENT: usize = 128;

kernel_struct! {
    /// The kernel's second parameter is the address of its descriptors.
    struct MegakernelArgs {
        grid_barrier: Address as "GridBarrier*",
        forwarding_buffers: Address as "u8*",
        phase_count: i32,
        layout: SharedLayout,
    }

    /// A barrier for all the blocks. Both counts are zero between launches.
    struct GridBarrier {
        arrivals: u32,
        departures: u32,
    }

    /// Offsets in dynamic shared memory, and the ring's size. megakernel.cu has a diagram.
    struct SharedLayout {
        routing_start: i32,
        prefetch_start: i32,
        ring_start: i32,
        stage_count: i32,
        stage_bytes: i32,
    }
}

/// What all the megakernel launches of one program share.
pub(super) struct Megakernel {
    hardware: Hardware,
    grid_barrier: Address,
    forwarding_buffers: Address,
}

impl Megakernel {
    /// `zeroed` allocates device memory.
    pub(super) fn new(hardware: Hardware, mut zeroed: impl FnMut(usize) -> Result<Address>) -> Result<Self> {
        let grid_barrier = zeroed(size_of::<GridBarrier>())?;
        Ok(Self { hardware, grid_barrier, forwarding_buffers: zeroed(forwarding::MEMORY_BYTES)? })
    }

    /// There is one block on each SM.
    pub(super) fn blocks(&self) -> usize {
        self.hardware.processors
    }

    /// The shared memory that is left for the ring when the phases take `phase_bytes`.
    pub(super) fn ring_bytes(&self, phase_bytes: usize) -> usize {
        let dynamic_bytes = self.hardware.shared_memory - STATIC_SHARED_BYTES;
        dynamic_bytes.saturating_sub(phase_bytes.next_multiple_of(SHARED_ALIGNMENT))
    }

    /// One launch that runs all these phases, of which at least one is streaming.
    pub(super) fn launch(&self, phases: &[PhaseLaunch]) -> Result<Launch> {
        let layout = self.shared_layout(phases)?;
        let variants = Variants::of(phases);
        let descriptors = describe(phases, &variants, self.forwarding_buffers)?;
        let descriptors = Vec::from_iter(descriptors.iter().flat_map(KernelValue::to_bytes));

        let kernel = KernelSource::new(kernel_file!("megakernel.cu"), "megakernel")
            .define("IN_MEGAKERNEL", true)
            .define("CONSUMER_WARPS", CONSUMER_WARPS)
            .define("MAX_STAGES", MAX_STAGES)
            .define("FORWARDING_BUFFERS", forwarding::BUFFERS)
            .define("FORWARDING_BUFFER_BYTES", forwarding::BUFFER_BYTES)
            .declare::<GridBarrier>()
            .declare::<PhaseDescriptor>()
            .preceded_by(&variants.source());
        let args = MegakernelArgs {
            grid_barrier: self.grid_barrier,
            forwarding_buffers: self.forwarding_buffers,
            phase_count: phases.len() as i32,
            layout,
        };
        let mut launch = kernel
            .launch([self.blocks(), 1, 1], (CONSUMER_WARPS + HELPER_WARPS) * WARP_SIZE)
            .shared((layout.ring_start + layout.stage_count * layout.stage_bytes) as usize)
            .args(args)
            .arg(Arg::Table(descriptors));
        launch.cooperative = true;
        Ok(launch)
    }

    fn shared_layout(&self, phases: &[PhaseLaunch]) -> Result<SharedLayout> {
        let mut running_bytes = 0;
        let mut routing_bytes = 0;
        let mut prefetch_bytes = 0;
        let mut stage_bytes = 0;
        for PhaseLaunch { phase, launch } in phases {
            let own_bytes = (launch.shared as usize).next_multiple_of(SHARED_ALIGNMENT);
            if phase.prefetches() {
                prefetch_bytes = prefetch_bytes.max(own_bytes);
            } else {
                running_bytes = running_bytes.max(own_bytes);
            }
            if let Some(routing) = phase.routing() {
                routing_bytes = routing_bytes.max(routing.table_bytes.next_multiple_of(SHARED_ALIGNMENT));
            }
            stage_bytes = stage_bytes.max(phase.stage_bytes().next_multiple_of(SHARED_ALIGNMENT));
        }

        let prefetch_start = running_bytes + routing_bytes;
        let ring_start = prefetch_start + prefetch_bytes;
        let stage_count = (self.ring_bytes(ring_start) / stage_bytes).min(MAX_STAGES);
        ensure!(stage_count > 0, "this GPU has too little shared memory for a matmul");
        Ok(SharedLayout {
            routing_start: running_bytes as i32,
            prefetch_start: prefetch_start as i32,
            ring_start: ring_start as i32,
            stage_count: stage_count as i32,
            stage_bytes: stage_bytes as i32,
        })
    }
}
