//! Translates kernels to the Metal Shading Language, and holds them to Metal's limits. It needs no GPU.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::sync::Arc;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use celer_conformance::{Level, Options};
use celer_core::{Abilities, Batch, Device, DeviceOptions, Plan, Precision, Program, Sampling, StepResult};
use dashmap::DashSet;
use naga::back::msl;
use naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::adapter::Hardware;
use crate::lower::lower;
use crate::source::Variant;

/// An M-series GPU, as wgpu's Metal backend reports it.
const APPLE: Hardware = Hardware {
    min_subgroup_size: 4,
    expected_subgroup_size: 32,
    fragment_size: Some(8),
    max_binding_bytes: 0xffff_ff00,
    max_bindings: 29,
    check_bounds: false,
    unroll_loops: true,
};
const THREADGROUP_BYTES: u32 = 32 << 10;
const THREADGROUP_THREADS: u32 = 1024;
/// Metal takes 4 KiB of arguments, but Vulkan promises only this much.
const ARG_BYTES: usize = 128;

/// Collects the kernels of each plan that it is given, and runs none.
struct VariantCollector {
    abilities: Abilities,
    variants: Arc<DashSet<Variant>>,
}

impl Device for VariantCollector {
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
        let lowered = lower(&plan, APPLE, &self.abilities).expect("every plan must fit an Apple GPU");
        let of_graphs = lowered.graphs.iter().flat_map(|graph| graph.calls.iter().chain(&graph.sampler));
        for dispatch in of_graphs.chain(&lowered.pass_counter) {
            self.variants.insert(dispatch.shader.variant());
        }
        Ok(Box::new(IdleProgram::default()))
    }
}

/// Gives every output the same logit, so that the suite goes on to its next plan.
#[derive(Default)]
struct IdleProgram(VecDeque<usize>);

impl Program for IdleProgram {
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
fn variants_for(level: Level, precision: Precision) -> Vec<Variant> {
    let abilities =
        crate::device::abilities(&APPLE, &DeviceOptions { precision, ..DeviceOptions::default() });
    let device = VariantCollector { abilities, variants: Arc::default() };
    let mut report =
        celer_conformance::run(&device, &device, &Options { level, ..Options::default() }, |_, _, _| ());
    // The cases of several graphs compare with values from the host, which a device that runs nothing can't match.
    report.outcomes.retain(|outcome| !outcome.case.starts_with("graphs/"));
    assert!(report.passed(), "{report}");
    device.variants.iter().map(|variant| variant.clone()).collect()
}

fn translate(variant: &Variant) -> Result<String> {
    let text = variant.text(APPLE.unroll_loops)?;
    let module = naga::front::wgsl::parse_str(&text).map_err(|error| anyhow!(error.emit_to_string(&text)))?;
    let capabilities = Capabilities::IMMEDIATES
        | Capabilities::SHADER_FLOAT16
        | Capabilities::SUBGROUP
        | Capabilities::COOPERATIVE_MATRIX;
    let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
    let info = info.map_err(|error| anyhow!(error.emit_to_string(&text)))?;

    let bytes = threadgroup_bytes(&module);
    ensure!(bytes <= THREADGROUP_BYTES, "it takes {bytes} bytes of threadgroup memory");
    ensure!(
        module.entry_points[0].workgroup_size.iter().product::<u32>() <= THREADGROUP_THREADS,
        "it has too many threads"
    );
    ensure!(variant.arg_bytes <= ARG_BYTES, "it takes {} bytes of arguments", variant.arg_bytes);

    // The oldest version that has cooperative matrices, which came with macOS 11.
    let options = msl::Options {
        lang_version: (2, 3),
        zero_initialize_workgroup_memory: false,
        ..msl::Options::default()
    };
    let (text, translation) = msl::write_string(&module, &info, &options, &msl::PipelineOptions::default())?;
    for name in translation.entry_point_names {
        name?;
    }
    Ok(text)
}

fn threadgroup_bytes(module: &naga::Module) -> u32 {
    let mut bytes = 0;
    for (_, global) in module.global_variables.iter() {
        if global.space == naga::AddressSpace::WorkGroup {
            // Metal rounds each threadgroup allocation up to 16 bytes.
            bytes += module.types[global.ty].inner.size(module.to_ctx()).next_multiple_of(16);
        }
    }
    bytes
}

fn translate_all(variants: &[Variant]) {
    let check = |variant: &Variant| match translate(variant) {
        Ok(text) => {
            assert_eq!(
                text.contains("simdgroup_multiply_accumulate"),
                variant.kernel.name.starts_with("coop_")
            )
        }
        Err(error) => panic!("{}: {error:#}", variant.kernel.name),
    };
    let share = variants.len().div_ceil(thread::available_parallelism().map_or(1, usize::from));
    thread::scope(|scope| {
        for variants in variants.chunks(share) {
            scope.spawn(move || variants.iter().for_each(check));
        }
    });
    let translated: BTreeSet<_> = variants.iter().map(|variant| variant.kernel.name.to_owned()).collect();
    assert_eq!(translated, kernel_files());
}

/// The names of the WGSL files that have an entry point.
fn kernel_files() -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels")).unwrap() {
        let path = entry.unwrap().path();
        if fs::read_to_string(&path).unwrap().contains("@compute") {
            names.insert(path.file_stem().unwrap().to_string_lossy().into_owned());
        }
    }
    names
}

#[test]
#[ignore = "needs a minute; `cargo xtask verify` runs it"]
fn every_variant_translates_to_msl() {
    let variants =
        [variants_for(Level::Full, Precision::Fast), variants_for(Level::Quick, Precision::F32)].concat();
    let variants = Vec::from_iter(HashSet::<_>::from_iter(variants));
    println!("{} variants", variants.len());
    translate_all(&variants);
}

#[test]
fn every_kernel_translates_to_msl() {
    let mut variants = variants_for(Level::Quick, Precision::Fast);
    variants.sort_by(|a, b| (a.kernel.name, &a.header).cmp(&(b.kernel.name, &b.header)));
    variants.dedup_by_key(|variant| variant.kernel.name);
    translate_all(&variants);
}
