//! `cargo xtask verify`: the list of checks, and the summary of a run.

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;

use crate::checks::{
    Finding, Outcome, agents, at_once, crates, design, env, fuzz, kernels, links, metal, neon, rocm, tidy,
    tools,
};
use crate::workspace::Workspace;

pub(crate) const ENV: &str = "env";

#[derive(Clone, Copy)]
enum Check {
    /// Reads the sources, and takes no time.
    Scan(fn(&Workspace) -> Vec<Finding>),
    /// Runs another program.
    Tool(fn(&Workspace) -> Result<Outcome>),
    /// Too slow for CI, so it runs only when it is named.
    Long(fn(&Workspace) -> Result<Outcome>),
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
    ("ruff", Check::Tool(tools::ruff)),
    ("mypy", Check::Tool(tools::mypy)),
    ("clippy", Check::Tool(tools::clippy)),
    ("fuzz-targets", Check::Tool(fuzz::entry_points)),
    ("rustdoc", Check::Tool(tools::rustdoc)),
    ("tests", Check::Tool(tools::tests)),
    ("python-checkers", Check::Tool(tools::python_checkers)),
    ("nvrtc", Check::Tool(tools::nvrtc)),
    ("hip-sys", Check::Tool(rocm::hip_sys)),
    ("hip-headers", Check::Tool(rocm::headers)),
    ("hiprtc", Check::Tool(rocm::hiprtc)),
    ("hip-stand-in", Check::Tool(rocm::stand_in)),
    ("msl", Check::Tool(metal::msl)),
    ("apple", Check::Tool(metal::apple)),
    ("lavapipe", Check::Tool(metal::on_lavapipe)),
    ("neon", Check::Tool(neon::under_qemu)),
    ("hiprtc-all", Check::Long(rocm::every_variant)),
    ("hip-stand-in-all", Check::Long(rocm::every_case)),
    ("lavapipe-all", Check::Long(metal::every_case)),
    ("templates-all", Check::Long(agents::templates)),
    ("agents-all", Check::Long(agents::programs)),
    ("fuzz-all", Check::Long(fuzz::every_target)),
];

/// Neighbours that run at once. Lavapipe leaves a core idle, and the Arm build has a folder of its own.
const TOGETHER: (&str, &str) = ("lavapipe", "neon");

#[derive(Default, clap::Args)]
pub(crate) struct Args {
    /// Fail where a check would be skipped for want of a tool
    #[arg(long)]
    no_skip: bool,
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

pub(crate) fn run(workspace: &Workspace, args: &Args) -> Result<()> {
    let mut summary = String::new();
    let (mut passed, mut failed, mut skipped) = (0, Vec::new(), Vec::new());
    let chosen = Vec::from_iter(CHECKS.iter().copied().filter(|&(name, check)| args.selects(name, check)));
    let groups = chosen.chunk_by(|first, second| (first.0, second.0) == TOGETHER);
    let timed = |&(name, check): &(&'static str, Check)| {
        let start = Instant::now();
        (name, perform(workspace, name, check), start.elapsed())
    };
    for (name, outcome, took) in groups.flat_map(|group| at_once(group, timed)) {
        let (verdict, remark) = match outcome {
            Ok(Outcome::Passed) => {
                passed += 1;
                ("passed", format!("{:.1} s", took.as_secs_f32()))
            }
            Ok(Outcome::Skipped(reason)) => {
                skipped.push(name);
                ("skipped", reason.into())
            }
            Err(error) => {
                eprintln!("{name}: {error:#}");
                failed.push(name);
                ("FAILED", error.to_string().lines().next().unwrap_or_default().into())
            }
        };
        summary += &format!("{verdict:8} {name:17} {remark}\n");
    }
    println!("\n{summary}verify: {passed} passed, {} failed, {} skipped", failed.len(), skipped.len());
    ensure!(failed.is_empty(), "to run the failures again: cargo xtask verify --only {}", failed.join(","));
    ensure!(!args.no_skip || skipped.is_empty(), "--no-skip was given, but skipped: {}", skipped.join(", "));
    Ok(())
}

fn perform(workspace: &Workspace, name: &str, check: Check) -> Result<Outcome> {
    match check {
        Check::Scan(scan) => {
            let findings = scan(workspace);
            findings.iter().for_each(|finding| eprintln!("{finding}"));
            ensure!(findings.is_empty(), "{} to fix, listed above", findings.len());
            Ok(Outcome::Passed)
        }
        Check::Tool(tool) | Check::Long(tool) => {
            eprintln!("== {name}");
            tool(workspace)
        }
    }
}
