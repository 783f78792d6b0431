//! `cargo xtask verify`: the list of checks, and the summary of a run.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;

use crate::checks::{
    Finding, agents, crates, cuda, design, env, fuzz, kernels, links, metal, neon, page, python, retrieval,
    rocm, suites, tidy, tools,
};
use crate::outcome::Outcome;
use crate::process::at_once;
use crate::runner::JobRunner;
use crate::workspace::Workspace;

pub(crate) const ENV: &str = "env";

#[derive(Clone, Copy)]
enum Check {
    /// Reads the sources, and takes no time.
    Scan(fn(&Workspace) -> Vec<Finding>),
    /// Runs another program.
    Tool(fn(&JobRunner) -> Result<Outcome>),
    /// Too slow for CI, so it runs only when it is named.
    Long(fn(&JobRunner) -> Result<Outcome>),
}

/// Quickest first, so that a slip shows before anything is compiled.
const CHECKS: &[(&str, Check)] = &[
    ("dependencies", Check::Scan(crates::dependencies)),
    ("manifests", Check::Scan(crates::manifests)),
    ("plugins-linked", Check::Scan(crates::plugins_linked)),
    ("gpu-libraries", Check::Scan(crates::gpu_libraries)),
    ("model-vocabulary", Check::Scan(design::model_vocabulary)),
    ("backend-identity", Check::Scan(design::backend_identity)),
    ("open-core", Check::Scan(design::open_core)),
    ("unsafe", Check::Scan(design::unsafe_code)),
    ("float-atomics", Check::Scan(kernels::float_atomics)),
    ("tidy", Check::Scan(tidy::files)),
    (ENV, Check::Scan(env::variables)),
    ("links", Check::Scan(links::links)),
    ("rustfmt", Check::Tool(tools::rustfmt)),
    ("clang-format", Check::Tool(tools::clang_format)),
    ("ruff", Check::Tool(tools::ruff)),
    ("mypy", Check::Tool(tools::mypy)),
    ("biome", Check::Tool(tools::biome)),
    ("clippy", Check::Tool(tools::clippy)),
    ("rustdoc", Check::Tool(tools::rustdoc)),
    ("tests", Check::Tool(suites::tests)),
    ("python", Check::Tool(python::tests)),
    ("page", Check::Tool(page::in_browsers)),
    ("rust-checkers", Check::Tool(tools::rust_checkers)),
    ("pypi-checkers", Check::Tool(tools::pypi_checkers)),
    ("hip-sys", Check::Tool(rocm::hip_sys)),
    ("hip-headers", Check::Tool(rocm::headers)),
    ("nvrtc", Check::Tool(cuda::nvrtc)),
    ("hiprtc", Check::Tool(rocm::hiprtc)),
    ("hip-stand-in", Check::Tool(rocm::stand_in)),
    ("msl", Check::Tool(metal::msl)),
    ("apple", Check::Tool(metal::apple)),
    ("lavapipe", Check::Tool(metal::on_lavapipe)),
    ("neon", Check::Tool(neon::fast_path)),
    ("hiprtc-all", Check::Long(rocm::every_variant)),
    ("hip-stand-in-all", Check::Long(rocm::every_case)),
    ("lavapipe-all", Check::Long(metal::every_case)),
    ("neon-all", Check::Long(neon::both_precisions)),
    ("templates-all", Check::Long(agents::templates)),
    ("agents-all", Check::Long(agents::programs)),
    ("retrieval-all", Check::Long(retrieval::with_real_models)),
    ("fuzz-all", Check::Long(fuzz::every_target)),
];

/// Neighbours that run at once. NVRTC and lavapipe each leave a core idle, and the Arm build has a folder of its own.
const TOGETHER: [(&str, &str); 2] = [("nvrtc", "hiprtc"), ("lavapipe", "neon")];

#[derive(Default, clap::Args)]
pub(crate) struct Args {
    /// Fail where a check would be skipped for want of a tool
    #[arg(long)]
    no_skip: bool,
    /// Also run the tests that have passed before, and whose inputs have not changed since
    #[arg(long)]
    rerun: bool,
    /// Run only the checks that read the sources, which compile nothing
    #[arg(long, conflicts_with = "only")]
    quick: bool,
    /// Run only these checks. Those that end in -all take long, and run only when named here
    #[arg(long, value_name = "CHECK", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(CHECKS.iter().map(|check| check.0)))]
    only: Vec<String>,
}

impl Args {
    pub(crate) fn only(check: &str) -> Self {
        Self { only: vec![check.into()], ..Self::default() }
    }

    fn selects(&self, name: &str, check: Check) -> bool {
        if self.quick {
            return matches!(check, Check::Scan(_));
        }
        (self.only.is_empty() && !matches!(check, Check::Long(_)))
            || self.only.iter().any(|only| only == name)
    }
}

/// How one check went.
struct Report {
    name: &'static str,
    outcome: Result<Outcome>,
    took: Duration,
}

pub(crate) fn run(workspace: &Workspace, args: &Args) -> Result<()> {
    let runner = JobRunner::new(workspace, args.rerun);
    let chosen = Vec::from_iter(CHECKS.iter().copied().filter(|&(name, check)| args.selects(name, check)));
    let mut reports = Vec::new();
    for group in chosen.chunk_by(|(first, _), (second, _)| TOGETHER.contains(&(*first, *second))) {
        reports.extend(at_once(group, |&(name, check)| report(&runner, name, check)));
    }
    summarize(&reports, args)
}

fn report(runner: &JobRunner, name: &'static str, check: Check) -> Report {
    let start = Instant::now();
    let outcome = perform(runner, name, check);
    if let Err(error) = &outcome {
        eprintln!("{name}: {error:#}");
    }
    Report { name, outcome, took: start.elapsed() }
}

fn perform(runner: &JobRunner, name: &str, check: Check) -> Result<Outcome> {
    match check {
        Check::Scan(scan) => {
            let findings = scan(runner.workspace);
            findings.iter().for_each(|finding| eprintln!("{finding}"));
            ensure!(findings.is_empty(), "{} to fix, listed above", findings.len());
            Ok(Outcome::Passed)
        }
        Check::Tool(tool) | Check::Long(tool) => {
            eprintln!("== {name}");
            tool(runner)
        }
    }
}

/// Prints a line for each check, and fails if any did.
fn summarize(reports: &[Report], args: &Args) -> Result<()> {
    let mut failed = Vec::new();
    let mut skipped = Vec::new();
    println!();
    for Report { name, outcome, took } in reports {
        match outcome {
            Ok(Outcome::Passed) => println!("passed   {name:17} {:.1} s", took.as_secs_f32()),
            Ok(Outcome::Unchanged) => println!("passed   {name:17} earlier, and unchanged since"),
            Ok(Outcome::Skipped(reason)) => {
                skipped.push(*name);
                println!("skipped  {name:17} {reason}");
            }
            Err(error) => {
                failed.push(*name);
                println!("FAILED   {name:17} {}", error.to_string().lines().next().unwrap_or_default());
            }
        }
    }
    let passed = reports.len() - failed.len() - skipped.len();
    println!("verify: {passed} passed, {} failed, {} skipped", failed.len(), skipped.len());
    ensure!(failed.is_empty(), "to run the failures again: cargo xtask verify --only {}", failed.join(","));
    ensure!(!args.no_skip || skipped.is_empty(), "--no-skip was given, but skipped: {}", skipped.join(", "));
    Ok(())
}
