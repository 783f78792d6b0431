//! `celer doctor`: which backends start, and whether the chosen one computes the right things.

mod oracle;

use std::fmt::Display;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use celer::{Bytes, Device, KernelTestOptions, LoadOptions, Settings, TestStatus};
use celer_core::{Architecture, FusionRule};
use indicatif::{ProgressBar, ProgressFinish};

use crate::args::{DeviceArgs, count};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only the cases whose names hold all of these words. Repeat it to run more
    #[arg(long, value_name = "WORDS", default_value = "", hide_default_value = true)]
    filter: Vec<String>,
    /// Use small shapes only
    #[arg(long)]
    quick: bool,
    /// Also run the reference checkpoints in this folder, as cases named oracle/NAME
    #[arg(long, value_name = "DIR")]
    oracle: Option<PathBuf>,
    /// Cases to run at once [default: one for each core]
    #[arg(long, value_name = "N", value_parser = count())]
    jobs: Option<usize>,
    /// List the kernels' cases that pass, too
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

/// The outcomes so far.
struct Tally {
    passed: usize,
    skipped: usize,
    failed: Vec<String>,
    bar: ProgressBar,
    /// The cases run on after stdout has failed, so that the exit status is still theirs.
    printed: Result<()>,
}

impl Tally {
    fn print(&mut self, line: impl Display) {
        if self.printed.is_ok() {
            self.printed = self.bar.suspend(|| outln!("{line}"));
        }
    }
}

pub(crate) fn run(args: Args, settings: Settings) -> Result<()> {
    let options = args.device.options(settings);
    let mut cases = args.oracle.as_deref().map(oracle::find).transpose()?.unwrap_or_default();
    cases.retain(|case| {
        args.filter.iter().any(|words| words.split_whitespace().all(|word| case.name.contains(word)))
    });
    let device = survey(&options)?;
    // Whoever runs this doubts the device, or has just repaired it.
    device.forget_checks();

    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let jobs = args.jobs.unwrap_or(cores).min(cores);
    let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    let mut tally = Tally { passed: 0, skipped: 0, failed: Vec::new(), bar, printed: Ok(()) };
    // The jobs share the cores between them.
    let mut shared = options.clone();
    shared.threads = options.threads.or(Some(cores / jobs));
    check_kernels(&args, &device, &shared, jobs, &mut tally)?;
    oracle::run(&cases, device.backend_name(), &shared, jobs, args.quick, |name, outcome| match outcome {
        Ok(error) => {
            tally.passed += 1;
            tally.print(format_args!("ok      {name}: {error}"));
        }
        Err(error) => {
            tally.failed.push(name.into());
            tally.print(format_args!("FAILED  {name}: {error:#}"));
        }
    });

    let passed = tally.passed;
    let failed = tally.failed.len();
    let skipped = tally.skipped;
    tally.print(format_args!(
        "{}: {passed} passed, {failed} failed, {skipped} skipped",
        device.backend_name()
    ));
    if let Some(first) = tally.failed.first() {
        bail!("this backend gives wrong results; `--filter '{first}'` repeats the first failure");
    }
    ensure!(passed > 0, "no case ran; try another --filter");
    tally.printed
}

fn check_kernels(
    args: &Args,
    device: &Device,
    options: &LoadOptions,
    jobs: usize,
    tally: &mut Tally,
) -> Result<()> {
    let reference = Device::reference(options)?;
    let mut tests = KernelTestOptions::default();
    tests.quick = args.quick;
    tests.jobs = jobs;
    for filter in &args.filter {
        tests.filter = filter.clone();
        device.test_kernels(&reference, &tests, |result| {
            tally.bar.set_length(result.cases_total as u64);
            tally.bar.set_position(result.cases_done as u64);
            match result.status() {
                TestStatus::Passed => tally.passed += 1,
                TestStatus::Skipped => tally.skipped += 1,
                TestStatus::Failed => tally.failed.push(result.case().into()),
            }
            if args.verbose || result.status() != TestStatus::Passed {
                tally.print(result);
            }
        });
    }
    tally.bar.finish_and_clear();
    Ok(())
}

/// Lists what is linked and what starts, and gives the device that the options choose.
fn survey(options: &LoadOptions) -> Result<Device> {
    outln!("celer {} ({})\nbackends:", env!("CARGO_PKG_VERSION"), env!("BUILD_COMMIT"))?;
    // The named backend starts first. ROCm and Mesa each bring an LLVM, and where their versions differ, the
    // one that is loaded second takes some of the first one's symbols and crashes when it compiles.
    let named = options.backend.as_deref();
    let mut started_first = named.map(|name| Device::open(name, options));
    let mut chosen = None;
    for name in Device::backend_names() {
        let is_named = named == Some(name);
        let device = match started_first.take_if(|_| is_named) {
            Some(device) => device,
            None => Device::open(name, options),
        };
        match device.and_then(|device| Ok((device.free_memory()?, device))) {
            Ok((free, device)) => {
                outln!("  {name:<7} {}; {} free", device.describe(), Bytes(free))?;
                if chosen.is_none() && (is_named || named.is_none()) {
                    chosen = Some(device);
                }
            }
            Err(reason) => outln!("  {name:<7} unusable: {reason:#}")?,
        }
    }
    let rules: Vec<_> = FusionRule::all().iter().map(|rule| rule.name).collect();
    outln!("models: {}\nfusion rules: {}", Architecture::model_types().join(", "), rules.join(", "))?;
    match chosen {
        Some(device) => Ok(device),
        // Choosing again fails with the reason.
        None => Device::choose(options),
    }
}
