//! Translates kernels to the Metal Shading Language, and holds them to Metal's limits. It needs no GPU.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use celer_conformance::{Level, Options};
use celer_core::{Abilities, Batch, Device, DeviceOptions, Plan, Precision, Program, Sampling, StepResult};
use dashmap::DashSet;
use naga::back::msl;
use naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::adapter::Hardware;
use crate::blueprint::Blueprint;
use crate::source::{FILES, Source};

/// An M-series GPU, as wgpu's Metal backend reports it.
const APPLE: Hardware = Hardware {
    least_subgroup: 4,
    likely_subgroup: 32,
    matrix_side: Some(8),
    binding_bytes: 0xffff_ff00,
    bindings: 29,
    checked: false,
    unrolled: true,
};
const THREADGROUP_BYTES: u32 = 32 << 10;
const THREADGROUP_THREADS: u32 = 1024;
/// Metal takes 4 KiB of arguments, but Vulkan promises only this much.
const ARG_BYTES: usize = 128;

/// Gathers the kernels of each plan that it is given, and runs none.
struct Gatherer {
    abilities: Abilities,
    sources: Arc<DashSet<Source>>,
}

impl Device for Gatherer {
    fn describe(&self) -> String {
        "no GPU".into()
    }

    fn fingerprint(&self) -> String {
        self.describe()
    }

    fn abilities(&self) -> &Abilities {
        &self.abilities
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(0)
    }

    fn load(&self, plan: Plan) -> Result<Box<dyn Program>> {
        let blueprint = Blueprint::new(&plan, APPLE, &self.abilities)?;
        for dispatch in blueprint.dispatches.iter().chain(&blueprint.sampler).chain(&blueprint.tally) {
            self.sources.insert(dispatch.kernel.source());
        }
        Ok(Box::new(Idle::default()))
    }
}

/// Gives every output the same logit, so that the suite goes on to its next plan.
#[derive(Default)]
struct Idle(VecDeque<usize>);

impl Program for Idle {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        self.0.push_back(batch.outputs.len());
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<StepResult>> {
        Ok(vec![StepResult::Logits(vec![1.0]); self.0.pop_front().context("no step is waiting")?])
    }

    fn can_sample(&self, _: &Sampling) -> bool {
        false
    }
}

/// Every variant that the conformance suite's plans need on an Apple GPU.
fn variants(level: Level, precision: Precision) -> Vec<Source> {
    let abilities =
        crate::device::abilities(&APPLE, &DeviceOptions { precision, ..DeviceOptions::default() });
    let device = Gatherer { abilities, sources: Arc::default() };
    let report =
        celer_conformance::run(&device, &device, &Options { level, ..Options::default() }, |_, _, _| ());
    assert!(report.passed(), "{report}");
    device.sources.iter().map(|source| source.clone()).collect()
}

fn translate(source: &Source) -> Result<String> {
    let text = source.text(APPLE.unrolled)?;
    let module = naga::front::wgsl::parse_str(&text).map_err(|error| anyhow!(error.emit_to_string(&text)))?;
    let capabilities = Capabilities::IMMEDIATES
        | Capabilities::SHADER_FLOAT16
        | Capabilities::SUBGROUP
        | Capabilities::COOPERATIVE_MATRIX;
    let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
    let info = info.map_err(|error| anyhow!(error.emit_to_string(&text)))?;

    let shared =
        module.global_variables.iter().filter(|(_, global)| global.space == naga::AddressSpace::WorkGroup);
    // Metal rounds each threadgroup allocation up to 16 bytes.
    let bytes: u32 = shared
        .map(|(_, global)| module.types[global.ty].inner.size(module.to_ctx()).next_multiple_of(16))
        .sum();
    ensure!(bytes <= THREADGROUP_BYTES, "it takes {bytes} bytes of threadgroup memory");
    ensure!(
        module.entry_points[0].workgroup_size.iter().product::<u32>() <= THREADGROUP_THREADS,
        "it has too many threads"
    );
    ensure!(source.arg_bytes <= ARG_BYTES, "it takes {} bytes of arguments", source.arg_bytes);

    // The oldest version that has cooperative matrices, which came with macOS 11.
    let options = msl::Options {
        lang_version: (2, 3),
        zero_initialize_workgroup_memory: false,
        ..msl::Options::default()
    };
    let (text, translation) = msl::write_string(&module, &info, &options, &msl::PipelineOptions::default())?;
    translation.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;
    Ok(text)
}

fn translate_all(sources: &[Source]) {
    let check = |source: &Source| match translate(source) {
        Ok(text) => {
            assert_eq!(text.contains("simdgroup_multiply_accumulate"), source.file.starts_with("coop_"))
        }
        Err(error) => panic!("{}: {error:#}", source.file),
    };
    let share = sources.len().div_ceil(thread::available_parallelism().map_or(1, usize::from));
    thread::scope(|scope| {
        for sources in sources.chunks(share) {
            scope.spawn(move || sources.iter().for_each(check));
        }
    });
    let translated: BTreeSet<_> = sources.iter().map(|source| source.file).collect();
    let kernels = FILES.iter().filter(|(_, text)| text.contains("@compute")).map(|&(name, _)| name);
    assert_eq!(translated, kernels.collect());
}

#[test]
#[ignore = "needs a minute; `cargo xtask verify` runs it"]
fn every_variant_translates_to_msl() {
    let sources = [variants(Level::Full, Precision::Fast), variants(Level::Quick, Precision::F32)].concat();
    let sources = Vec::from_iter(HashSet::<_>::from_iter(sources));
    println!("{} variants", sources.len());
    translate_all(&sources);
}

#[test]
fn every_kernel_translates_to_msl() {
    let mut sources = variants(Level::Quick, Precision::Fast);
    sources.sort_by(|a, b| (a.file, &a.header).cmp(&(b.file, &b.header)));
    sources.dedup_by_key(|source| source.file);
    translate_all(&sources);
}
