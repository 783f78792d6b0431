//! Merges the launches of a few-row step into runs of chain.cu, one kernel that streams the weights without a pause.

use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use celer_gpu_kernels::{
    Address, Arg, Builder, Hardware, KernelSource, Launch, Linker, SourceFile, kernel_file,
};

use crate::nvrtc;

/// `MAX_STAGES` of ring.cuh.
pub(crate) const MOST_STAGES: usize = 24;
/// A kernel's parameters may take 4 KiB on any driver, and 32 KiB on those that we accept. Short chains use the
/// smaller size, which launches faster.
const RECORDS: [usize; 2] = [16, 156];
/// Shared memory for the driver, the ring's barriers and the guests' own variables.
const FIXED_SHARED: usize = 5 << 10;

/// Portable kernels that can run as guests, as phase.cuh defines them.
const GUESTS: &[&str] = &[
    "add",
    "causal_conv",
    "concat",
    "expert_sum",
    "gate",
    "gather_inputs",
    "rms_norm",
    "rope_append",
    "route",
    "select_rows",
];

/// `Record` of phase.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    variant: u16,
    threads: u16,
    grid: [u16; 6],
    args: [[u8; 32]; 6],
}

/// The warps that do a phase's work. The order of a product's sums follows from this.
pub(crate) const WORKER_WARPS: usize = 8;

/// The backend's [`Linker`].
pub(crate) fn linker(builder: &mut Builder) -> Result<Linker> {
    let chainer = Chainer { hardware: builder.hardware().clone(), barrier: builder.zeroed(8)? };
    Ok(Box::new(move |launches| chainer.link(launches)))
}

struct Chainer {
    hardware: Hardware,
    barrier: Address,
}

impl Chainer {
    fn link(&self, launches: Vec<Launch>) -> Result<Vec<Launch>> {
        let stage_bytes = launches.iter().map(|launch| launch.stage_bytes as usize).max().unwrap_or(0);
        let (mut linked, mut run) = (Vec::new(), Vec::new());
        for launch in launches {
            if self.can_be_phase(&launch, stage_bytes) {
                run.push(launch);
            } else {
                self.flush(&mut run, &mut linked)?;
                linked.push(launch);
            }
            if run.len() == RECORDS[1] {
                self.flush(&mut run, &mut linked)?;
            }
        }
        self.flush(&mut run, &mut linked)?;
        Ok(linked)
    }

    /// A product has no other way to run. The rest join it unless they would starve the ring or need more
    /// threads than there are.
    fn can_be_phase(&self, launch: &Launch, stage_bytes: usize) -> bool {
        let blocks = launch.grid.iter().product::<u32>() as usize;
        let few_blocks = blocks <= self.hardware.processors * if is_scouted(launch) { 8 } else { 2 };
        let fits =
            launch.threads as usize <= 32 * WORKER_WARPS && self.ring_bytes(launch.shared) >= 3 * stage_bytes;
        let suitable = is_scouted(launch) || GUESTS.contains(&launch.kernel.entry);
        launch.stage_bytes > 0 || suitable && few_blocks && fits
    }

    fn ring_bytes(&self, workers_own: u32) -> usize {
        (self.hardware.shared_memory - FIXED_SHARED)
            .saturating_sub(workers_own.next_multiple_of(128) as usize)
    }

    /// Ends a run. One with no product gains nothing from being a chain.
    fn flush(&self, run: &mut Vec<Launch>, linked: &mut Vec<Launch>) -> Result<()> {
        if run.iter().any(|launch| launch.stage_bytes > 0) {
            linked.push(self.chain(run)?);
            run.clear();
        }
        linked.append(run);
        Ok(())
    }

    fn chain(&self, phases: &[Launch]) -> Result<Launch> {
        let most =
            |size: fn(&Launch) -> u32| phases.iter().map(size).max().unwrap_or(0).next_multiple_of(128);
        let stage_bytes = most(|phase| phase.stage_bytes) as usize;
        let kept_start = most(|phase| if is_scouted(phase) { 0 } else { phase.shared });
        let ring_start = kept_start + most(|phase| if is_scouted(phase) { phase.shared } else { 0 });
        let stages = (self.ring_bytes(ring_start) / stage_bytes).min(MOST_STAGES);
        ensure!(stages > 0, "this GPU has too little shared memory for a matrix product");

        // Sorted, so that chains with the same variants share one compiled kernel.
        let mut variants: Vec<_> = phases.iter().map(|phase| &phase.kernel).collect();
        variants.sort_by_cached_key(|kernel| (kernel.entry, kernel.defines().collect::<Vec<_>>()));
        variants.dedup();
        let mut records = vec![Record::zeroed(); RECORDS[usize::from(phases.len() > RECORDS[0])]];
        for (record, phase) in records.iter_mut().zip(phases) {
            let args = phase.packed_args()?;
            let room = record.args.as_flattened_mut().get_mut(..args.len());
            room.with_context(|| format!("`{}` has too many arguments", phase.kernel.entry))?
                .copy_from_slice(&args);
            record.variant = variants.iter().position(|&kernel| *kernel == phase.kernel).unwrap_or(0) as u16;
            record.threads = phase.threads as u16;
            record.grid[..3].copy_from_slice(&phase.grid.map(|blocks| blocks as u16));
        }

        let kernel = KernelSource::new(kernel_file!("chain.cu"), "chain")
            .define("WORKER_WARPS", WORKER_WARPS)
            .define("RECORDS", records.len())
            .preceded_by(&source(&variants)?);
        let mut launch = kernel.launch([self.hardware.processors, 1, 1], 32 * (WORKER_WARPS + 3));
        launch.cooperative = true;
        let launch =
            launch.shared(ring_start as usize + stages * stage_bytes).arg(self.barrier).int(phases.len());
        let launch = launch.arg([kept_start, ring_start, stages as u32, stage_bytes as u32]);
        Ok(launch.arg(Arg::Bytes(bytemuck::cast_slice(&records).to_vec())))
    }
}

fn is_scouted(launch: &Launch) -> bool {
    launch.kernel.entry == "attend_short"
}

/// Each variant in a namespace of its own, with its own macros and its own copy of the headers that use them.
fn source(variants: &[&KernelSource]) -> Result<String> {
    let mut text = "#include \"phase.cuh\"\n#define IN_CHAIN\n#undef KERNEL\n".to_owned();
    text += "#define KERNEL(...) DEVICE void\n";
    let mut list = String::new();
    for (number, kernel) in variants.iter().enumerate() {
        let guest = GUESTS.contains(&kernel.entry);
        let namespace = format!("{}variant{number}", if guest { "guest::" } else { "" });
        // A guest's barriers and block sizes differ from the host's, so it can't share the helpers that use them.
        let mut included = vec!["vendor.cuh"];
        if !guest {
            included.extend(["common.cuh", "gate.cuh", "ptx.cuh", "step.cuh"]);
        }
        write!(text, "namespace {namespace} {{\n{}", kernel.prelude())?;
        inline(kernel.file, &mut included, &mut text)?;
        if guest {
            writeln!(text, "struct Phase : Guest<{}> {{}};", kernel.entry)?;
        }
        for (name, _) in kernel.defines() {
            writeln!(text, "#undef {name}")?;
        }
        text += "}\n";
        write!(list, " X({number}, {namespace}::Phase)")?;
    }
    Ok(format!("{text}#undef KERNEL\n#define KERNEL LAUNCHED_KERNEL\n#define EACH_VARIANT(X){list}\n"))
}

/// Appends a file with its headers written out, except those that are `included` already.
fn inline(file: SourceFile, included: &mut Vec<&'static str>, text: &mut String) -> Result<()> {
    for line in file.text.lines().filter(|&line| line != "#pragma once") {
        match line.strip_prefix("#include \"").and_then(|rest| rest.strip_suffix('"')) {
            Some(name) if included.contains(&name) => {}
            Some(name) => {
                let mut headers = celer_gpu_kernels::HEADERS.iter().chain(nvrtc::HEADERS);
                let header = headers
                    .find(|header| header.name == name)
                    .with_context(|| format!("no header {name}"))?;
                included.push(name);
                inline(*header, included, text)?;
            }
            None => writeln!(text, "{line}")?,
        }
    }
    Ok(())
}
