//! `celer doctor`: which backends start, and whether the chosen one computes the right things.

mod oracle;

use std::fmt::Display;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use celer::{Bytes, Device, LoadOptions, Settings};
use celer_conformance::{Level, Options};
use celer_core::{Architecture, Backend, FusionRule};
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
    // Whoever runs this doubts the device, or has just mended it.
    device.forget_checks();

    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let jobs = args.jobs.unwrap_or(cores).min(cores);
    let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    let mut tally = Tally { passed: 0, skipped: 0, failed: Vec::new(), bar, printed: Ok(()) };
    // The jobs share the cores between them.
    let mut shared = options.clone();
    shared.threads = options.threads.or(Some(cores / jobs));
    check_kernels(&args, &device, &shared, jobs, &mut tally)?;
    oracle::run(&cases, device.backend(), &shared, jobs, args.quick, |name, outcome| match outcome {
        Ok(error) => {
            tally.passed += 1;
            tally.print(format_args!("ok      {name}: {error}"));
        }
        Err(error) => {
            tally.failed.push(name.into());
            tally.print(format_args!("FAILED  {name}: {error:#}"));
        }
    });

    let (passed, failed, skipped) = (tally.passed, tally.failed.len(), tally.skipped);
    tally.print(format_args!(
        "{}: {passed} passed, {failed} failed, {skipped} skipped",
        device.backend().name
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
    let level = if args.quick { Level::Quick } else { Level::Full };
    for filter in &args.filter {
        let options = Options { level, filter: filter.clone(), jobs };
        celer_conformance::run(&**device, &*reference, &options, |outcome, done, total| {
            tally.bar.set_length(total as u64);
            tally.bar.set_position(done as u64);
            if outcome.failed() {
                tally.failed.push(outcome.case.clone());
            } else {
                *if outcome.skipped() { &mut tally.skipped } else { &mut tally.passed } += 1;
            }
            if args.verbose || outcome.failed() || outcome.skipped() {
                tally.print(outcome);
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
    let named = Backend::all().into_iter().find(|backend| options.backend.as_deref() == Some(backend.name));
    let mut started = named.map(|backend| (backend.name, Device::open(backend, options)));
    let mut chosen = None;
    for backend in Backend::all() {
        let early = started.take_if(|(name, _)| *name == backend.name).map(|(_, device)| device);
        let device = early.unwrap_or_else(|| Device::open(backend, options));
        match device.and_then(|device| Ok((device.free_memory()?, device))) {
            Ok((free, device)) => {
                outln!("  {:<7} {}; {} free", backend.name, device.describe(), Bytes(free))?;
                let wanted = options.backend.as_ref().is_none_or(|name| name == backend.name);
                chosen = chosen.or(wanted.then_some(device));
            }
            Err(reason) => outln!("  {:<7} unusable: {reason:#}", backend.name)?,
        }
    }
    let rules: Vec<_> = FusionRule::all().iter().map(|rule| rule.name).collect();
    outln!("models: {}\nfusion rules: {}", Architecture::model_types().join(", "), rules.join(", "))?;
    // With none, choosing again gives the reason.
    chosen.map_or_else(|| Device::choose(options), Ok)
}
