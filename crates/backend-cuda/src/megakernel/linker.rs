//! Decides which of a step's launches are merged into a megakernel.

use std::mem;

use anyhow::Result;
use celer_gpu_kernels::{Builder, Launch, Linker};

use super::launch::Megakernel;
use super::phase::{CONSUMER_THREADS, Phase, PhaseLaunch};
use crate::ring::MIN_GOOD_STAGES;

/// The megakernel has one block on each SM, which takes a phase's blocks one after another. A launch with more
/// blocks for each SM than these limits is left as a kernel of its own.
const MAX_PLAIN_BLOCKS_PER_SM: usize = 2;
const MAX_PREFETCHING_BLOCKS_PER_SM: usize = 8;

/// The backend's [`Linker`].
pub(crate) fn linker(builder: &mut Builder) -> Result<Linker> {
    let megakernel = Megakernel::new(builder.hardware().clone(), |bytes| builder.zeroed(bytes))?;
    Ok(Box::new(move |launches| link(&megakernel, launches)))
}

fn link(megakernel: &Megakernel, launches: Vec<Launch>) -> Result<Vec<Launch>> {
    let stage_bytes = launches.iter().filter_map(Phase::of).map(Phase::stage_bytes).max().unwrap_or(0);
    let mut linked = Vec::new();
    let mut run = Vec::new();
    for launch in launches {
        match Phase::of(&launch) {
            Some(phase) if should_join(megakernel, phase, &launch, stage_bytes) => {
                run.push(PhaseLaunch { phase, launch });
            }
            _ => {
                linked.extend(merge(megakernel, mem::take(&mut run))?);
                linked.push(launch);
            }
        }
    }
    linked.extend(merge(megakernel, run)?);
    Ok(linked)
}

/// A streaming phase has no other way to run. The rest join it unless they are too large, or would leave the
/// ring too little room for stages of `stage_bytes`.
fn should_join(megakernel: &Megakernel, phase: Phase, launch: &Launch, stage_bytes: usize) -> bool {
    let max_blocks_per_sm = match phase {
        Phase::Streaming { .. } => return true,
        Phase::Prefetching { .. } => MAX_PREFETCHING_BLOCKS_PER_SM,
        Phase::Plain => MAX_PLAIN_BLOCKS_PER_SM,
    };
    let blocks = launch.grid.iter().product::<u32>() as usize;
    blocks <= megakernel.blocks() * max_blocks_per_sm
        && launch.threads as usize <= CONSUMER_THREADS
        && megakernel.ring_bytes(launch.shared as usize) >= MIN_GOOD_STAGES * stage_bytes
}

/// The launches for a run of phases. If none of them streams weights, there is nothing to gain by merging them.
fn merge(megakernel: &Megakernel, run: Vec<PhaseLaunch>) -> Result<Vec<Launch>> {
    if run.iter().any(|member| matches!(member.phase, Phase::Streaming { .. })) {
        Ok(vec![megakernel.launch(&run)?])
    } else {
        Ok(run.into_iter().map(|member| member.launch).collect())
    }
}

#[cfg(test)]
mod tests {
    use celer_gpu_kernels::{Address, Hardware, KernelSource, SourceFile};

    use super::*;
    use crate::megakernel::Ports;

    const PROCESSORS: usize = 132;

    fn kernel(entry: &'static str, blocks: usize) -> Launch {
        KernelSource::new(SourceFile { name: "test.cu", text: "" }, entry)
            .launch([blocks, 1, 1], 128)
            .arg(0u32)
    }

    fn streaming() -> Launch {
        kernel("streaming", PROCESSORS).attach(Phase::Streaming {
            stage_bytes: 20_000,
            routing: None,
            ports: Ports::default(),
        })
    }

    fn linked(launches: Vec<Launch>) -> Vec<&'static str> {
        let hardware = Hardware { name: "test".into(), processors: PROCESSORS, shared_memory: 228 << 10 };
        let linked = link(&Megakernel::new(hardware, |_| Ok(Address::NULL)).unwrap(), launches).unwrap();
        linked.iter().map(|launch| launch.kernel.entry).collect()
    }

    #[test]
    fn a_run_is_merged_only_if_it_streams_weights() {
        let plain = || kernel("plain", 1).inlinable();
        let prefetching = kernel("prefetching", 1).attach(Phase::Prefetching { ports: Ports::default() });
        let launches = vec![plain(), streaming(), prefetching, kernel("other", 1), plain(), plain()];
        assert_eq!(linked(launches), ["megakernel", "other", "plain", "plain"]);
    }

    #[test]
    fn a_launch_that_is_too_large_stays_a_kernel() {
        let many_blocks = kernel("many_blocks", 3 * PROCESSORS).inlinable();
        let much_memory = kernel("much_memory", 1).inlinable().shared(200 << 10);
        let launches = vec![streaming(), many_blocks, much_memory, streaming()];
        assert_eq!(linked(launches), ["megakernel", "many_blocks", "much_memory", "megakernel"]);
    }

    #[test]
    fn a_run_of_any_length_is_one_launch() {
        assert_eq!(linked((0..2000).map(|_| streaming()).collect()), ["megakernel"]);
    }
}
