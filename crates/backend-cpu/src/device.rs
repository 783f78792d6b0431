//! The host processor as a device.

use std::num::NonZero;
use std::thread;

use anyhow::{Result, ensure};
use celer_core::{Abilities, Backend, DType, Device, DeviceOptions, Plan, Precision, Program, inventory};
use sysinfo::{CpuRefreshKind, System};

use crate::SET;
use crate::matrix::{DENSE_CHUNK_COLS, STRIP_ROWS};
use crate::program::CpuProgram;
use crate::simd::Level;

inventory::submit!(Backend { name: "cpu", priority: i32::MIN, open });

struct Cpu {
    abilities: Abilities,
    level: Level,
    threads: usize,
}

fn open(options: &DeviceOptions) -> Result<Box<dyn Device>> {
    // This heeds the affinity mask and a container's quota. Threads beyond it would only hold each other up.
    let allowed = thread::available_parallelism().map_or(1, NonZero::get);
    let asked = options.threads.unwrap_or(allowed);
    ensure!(asked > 0, "the CPU backend needs at least one thread");
    if asked > allowed {
        tracing::info!(
            "using {allowed} threads rather than {asked}, since this process may run no more at once"
        );
    }
    let cap = options.settings.cpu_level;
    let level = Level::detect(cap);
    let mut features = level.features();
    if let Some(cap) = cap.map(|cap| cap.name()).filter(|cap| !features.contains(cap)) {
        tracing::info!("this processor lacks what the {cap} kernels need; using the {} ones", features[0]);
    }
    features.push(Abilities::REFERENCE);
    if options.settings.cpu_fp8_inputs && options.precision == Precision::Fast {
        features.push(Abilities::FP8_INPUTS);
    }
    let abilities = Abilities {
        kernel_sets: &[SET],
        features,
        precision: options.precision,
        activation: DType::F32,
        cache: if options.precision == Precision::F32 { DType::F32 } else { DType::F16 },
        default_switches: &[],
        bit_identical_switches: true,
        batch_invariant_rows: usize::MAX,
        deterministic: true,
        asynchronous: false,
        step_rows: 512,
        max_patches: usize::MAX,
        matrix_alignment: [STRIP_ROWS, DENSE_CHUNK_COLS],
        lazy_state: true,
        settings: options.settings.clone(),
    };
    Ok(Box::new(Cpu { abilities, level, threads: asked.min(allowed) }))
}

impl Device for Cpu {
    fn describe(&self) -> String {
        let mut system = System::new();
        system.refresh_cpu_list(CpuRefreshKind::nothing());
        let brand = system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|brand| !brand.is_empty());
        let threads = if self.threads == 1 { "1 thread".into() } else { format!("{} threads", self.threads) };
        format!("{}, {threads}, {}", brand.unwrap_or(std::env::consts::ARCH), self.level.features().join(" "))
    }

    fn fingerprint(&self) -> String {
        self.describe()
    }

    fn abilities(&self) -> &Abilities {
        &self.abilities
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(celer_host_memory::available())
    }

    fn load(&self, plan: Plan) -> Result<Box<dyn Program>> {
        Ok(Box::new(CpuProgram::load(plan, &self.abilities, self.level, self.threads)?))
    }
}
