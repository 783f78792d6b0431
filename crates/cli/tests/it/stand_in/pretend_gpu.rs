//! The check at first use, through the library, with the CPU playing a GPU that has faults.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use celer::{KvCache, LoadOptions, Loader, Precision, Settings};
use celer_checkpoint::{BindOptions, Checkpoint};
use celer_conformance::{SpotCheck, Verdict};
use celer_core::{
    Abilities, Backend, Batch, Device, DeviceOptions, Plan, PlanOptions, Program, Sampling, StepResult,
    inventory,
};

use crate::fixture::{Place, pooled_cases, tiny};

const NAME: &str = "pretend";

inventory::submit!(Backend { name: NAME, priority: i32::MAX, open });

/// A test's cache folder holds the files `fault` and `driver`, which the device reads, and `checked`, which it writes.
struct Pretend {
    cpu: Box<dyn Device>,
    abilities: Abilities,
    folder: PathBuf,
}

fn open(options: &DeviceOptions) -> Result<Box<dyn Device>> {
    let folder = options.settings.kernel_cache.clone().unwrap_or_default();
    ensure!(folder.join("driver").is_file(), "it is only for its own tests");
    let cpu = (Backend::all().pop().unwrap().open)(options)?;
    let mut abilities = cpu.abilities().clone();
    abilities.features.retain(|&feature| feature != Abilities::REFERENCE);
    Ok(Box::new(Pretend { cpu, abilities, folder }))
}

impl Pretend {
    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.join(name)).unwrap_or_default()
    }
}

impl Device for Pretend {
    fn describe(&self) -> String {
        "a pretend GPU".into()
    }

    fn fingerprint(&self) -> String {
        self.read("driver")
    }

    fn abilities(&self) -> &Abilities {
        &self.abilities
    }

    fn free_memory(&self) -> Result<u64> {
        self.cpu.free_memory()
    }

    fn load(&self, plan: Plan) -> Result<Box<dyn Program>> {
        let fault = self.read("fault");
        ensure!(fault != "full", "out of memory");
        if plan.limits.outputs != SEQUENCES {
            fs::write(self.folder.join("checked"), "")?;
        }
        let has_fault = plan.calls().any(|call| call.node.op == fault);
        let wrong_at = match &*fault {
            "one row" => 1..2,
            "many rows" => 100..usize::MAX,
            _ if has_fault => 0..usize::MAX,
            _ => 0..0,
        };
        Ok(Box::new(Skewed { program: self.cpu.load(plan)?, wrong_at, is_wrong: false }))
    }
}

/// A program whose logits are a fifth too large in steps of some sizes.
struct Skewed {
    program: Box<dyn Program>,
    wrong_at: std::ops::Range<usize>,
    is_wrong: bool,
}

impl Program for Skewed {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        self.is_wrong = self.wrong_at.contains(&batch.tokens.len());
        self.program.submit(batch)
    }

    fn collect(&mut self) -> Result<Vec<StepResult>> {
        let mut results = self.program.collect()?;
        for result in &mut results {
            if self.is_wrong
                && let StepResult::Logits(logits) = result
            {
                logits.iter_mut().for_each(|logit| *logit *= 1.2);
            }
        }
        Ok(results)
    }

    fn can_sample(&self, _: &Sampling) -> bool {
        false
    }
}

/// No step of the check has this many outputs, so the device can tell a model's own program from the check's.
const SEQUENCES: usize = 2;

struct Host(Place);

impl Host {
    fn with(fault: &str) -> Self {
        let place = Place::with("llama");
        place.write("cache/driver", "1");
        place.write("cache/fault", fault);
        Self(place)
    }

    fn options(&self) -> LoadOptions {
        let mut settings = Settings::default();
        settings.kernel_cache = Some(self.0.path("cache"));
        let mut options = LoadOptions::new(settings);
        // The CPU's fast path rounds its inputs to 8 bits, which no GPU backend does.
        options.precision = Precision::F32;
        options.backend = Some(NAME.into());
        options.sequences = SEQUENCES;
        options
    }

    /// Loads a model, and says whether the check ran.
    fn load_with(&self, case: &str, options: LoadOptions) -> Result<bool, String> {
        let loaded = Loader::open(tiny(case), options).and_then(Loader::engine);
        let checked = fs::remove_file(self.0.path("cache/checked")).is_ok();
        loaded.map(|_| checked).map_err(|error| format!("{error:#}"))
    }

    fn load(&self, case: &str) -> Result<bool, String> {
        self.load_with(case, self.options())
    }

    fn automatic_choice(&self, case: &str) -> &'static str {
        let mut options = self.options();
        options.backend = None;
        Loader::open(tiny(case), options).unwrap().device().backend_name()
    }
}

#[test]
fn a_wrong_gpu_is_an_error_by_name_and_passed_over_otherwise() {
    for (fault, case) in [("one row", "miniature/one-row"), ("many rows", "miniature/prompts")] {
        let error = Host::with(fault).load("llama").unwrap_err();
        assert!(error.contains(&format!("gave wrong results: {case} has an error of")), "{error}");
        assert_ne!(Host::with(fault).automatic_choice("llama"), NAME);
    }
    assert_eq!(Host::with("").automatic_choice("llama"), NAME);
}

#[test]
fn a_check_is_remembered_for_one_driver_and_one_set_of_kernels() {
    let host = Host::with("delta_rule");
    assert_eq!([host.load("llama"), host.load("llama")], [Ok(true), Ok(false)]);
    assert_eq!(host.load("mlx_llama_q8"), Ok(true));
    let mut int8 = host.options();
    int8.kv_cache = KvCache::Int8;
    assert_eq!(host.load_with("llama", int8), Ok(true));
    // A kernel that is wrong bars only the models that use it.
    assert!(host.load("qwen3_5_text").unwrap_err().contains("wrong results"));
    assert_eq!(host.load("llama"), Ok(false));
    host.0.write("cache/driver", "2");
    assert_eq!(host.load("llama"), Ok(true));
}

#[test]
fn a_lack_of_memory_is_not_held_against_a_gpu() {
    let host = Host::with("full");
    let error = host.load("llama").unwrap_err();
    assert!(error.contains("did not get through its check") && error.contains("out of memory"), "{error}");
    host.0.write("cache/fault", "");
    assert_eq!(host.load("llama"), Ok(true));
}

#[test]
fn a_damaged_or_unwritable_record_only_repeats_the_check() {
    let host = Host::with("one row");
    host.load("llama").unwrap_err();
    let folder = host.0.path("cache/gpu-checks").join(NAME);
    let record = folder.read_dir().unwrap().next().unwrap().unwrap().path();
    let text = fs::read_to_string(&record).unwrap();
    for damaged in [format!("{}\nright", text.lines().next().unwrap()), String::new()] {
        fs::write(&record, damaged).unwrap();
        assert!(host.load("llama").unwrap_err().contains("gave wrong results: "));
    }

    host.0.write("cache/fault", "");
    fs::remove_dir_all(&folder).unwrap();
    fs::write(&folder, "a file where the folder should be").unwrap();
    assert_eq!([host.load("llama"), host.load("llama")], [Ok(true), Ok(true)]);
}

/// A new op or family must not be left out of the check, nor make it fail on a sound device.
#[test]
fn the_miniature_of_every_reference_checkpoint_reaches_its_kernels_and_passes() {
    let host = Host::with("");
    let models = tiny("").read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    for folder in models.chain(pooled_cases().iter().map(|case| tiny(case))) {
        let mut options = host.options();
        options.adapter = Some(folder.join("adapter")).filter(|adapter| adapter.is_dir());
        let device = celer::Device::choose(&options).unwrap();
        let reference = celer::Device::reference(&options).unwrap();
        let plan = Loader::open_on(&device, &folder, options.clone()).unwrap().plan().unwrap();
        let checkpoint = Checkpoint::open(&folder).unwrap();
        let mut module = checkpoint.describe().unwrap();
        checkpoint
            .bind(
                &mut module,
                &BindOptions {
                    adapter: options.adapter,
                    to_bf16: !checkpoint.generates(),
                    ..BindOptions::default()
                },
            )
            .unwrap();
        let planning = PlanOptions::default();
        let report = SpotCheck::new(&module, &plan, &planning)
            .unwrap()
            .run(device.as_ref(), reference.as_ref())
            .unwrap();
        let all_reached = report.outcomes.iter().all(|outcome| outcome.verdict != Verdict::Unreached);
        assert!(report.passed() && all_reached, "{}: {report}", folder.display());
    }
}
