//! Runs the slow parts of checks, and leaves out each one that has already passed with the same inputs.
//!
//! A part is a [`Job`]: a command, and the [`Inputs`] that decide how it ends. For a test binary those are the
//! executable, the data that its code can reach, the environment, and any outside tool that it uses. Cargo links an
//! executable again whenever its sources, dependencies, flags or compiler change, so that one file stands for all
//! of them. After a change to a model, the suites that link no model are therefore left out.

mod binaries;
mod data;
mod inputs;
mod job;

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, OnceLock};
use std::thread;

use anyhow::{Result, anyhow, bail, ensure};

pub(crate) use self::binaries::TestBinary;
use self::data::TestData;
pub(crate) use self::inputs::Inputs;
pub(crate) use self::job::Job;
use crate::outcome::Outcome;
use crate::process;
use crate::workspace::Workspace;

pub(crate) struct JobRunner<'a> {
    pub(crate) workspace: &'a Workspace,
    /// Whether to run the jobs whose inputs have not changed too.
    reruns: bool,
    data: OnceLock<TestData>,
    binaries: OnceLock<Result<Vec<TestBinary>>>,
}

impl<'a> JobRunner<'a> {
    pub(crate) fn new(workspace: &'a Workspace, reruns: bool) -> Self {
        Self { workspace, reruns, data: OnceLock::new(), binaries: OnceLock::new() }
    }

    /// Every test binary. They are built once and together, because a build of one package would resolve other
    /// features and compile its dependencies again.
    pub(crate) fn test_binaries(&self) -> Result<&[TestBinary]> {
        let build = || TestBinary::build(self.workspace, &mut self.workspace.cargo(&["test", "--workspace"]));
        self.binaries.get_or_init(build).as_deref().map_err(|error| anyhow!("{error:#}"))
    }

    /// What decides how a test binary's run ends, apart from its command line and outside tools.
    pub(crate) fn inputs_of(&self, binary: &TestBinary) -> Inputs {
        let mut inputs = Inputs::default();
        inputs.executable(&binary.path);
        for program in &binary.programs {
            inputs.executable(program);
        }
        let data = self.data.get_or_init(|| TestData::new(self.workspace));
        for file in data.reached_by(self.workspace, &binary.package) {
            inputs.file(&self.workspace.root.join(file));
        }
        inputs
    }

    /// A job for each binary that has ignored tests whose names hold `filter`. They are ignored because they need the
    /// outside `tools`.
    pub(crate) fn ignored_tests(&self, filter: &str, tools: &Inputs) -> Result<Vec<Job>> {
        let mut jobs = Vec::new();
        for binary in self.test_binaries()? {
            let list = process::read(binary.command().args(["--list", "--ignored", filter]))?;
            if !list.lines().any(|line| line.ends_with(": test")) {
                continue;
            }
            let mut command = binary.command();
            command.args(["--ignored", filter]);
            let mut inputs = self.inputs_of(binary);
            inputs.include(tools);
            jobs.push(Job::new(format!("{} {filter}", binary.name), command, inputs));
        }
        ensure!(!jobs.is_empty(), "no ignored test is named {filter}");
        Ok(jobs)
    }

    /// Runs the jobs, as many at a time as there are cores. All of them run, even if one fails.
    pub(crate) fn run(&self, jobs: Vec<Job>) -> Result<Outcome> {
        let queue = Mutex::new(jobs.into_iter());
        let next = || queue.lock().unwrap().next();
        let work = |_| {
            let mut results = Vec::new();
            while let Some(job) = next() {
                results.push((job.name.clone(), self.run_unless_unchanged(job)));
            }
            results
        };
        let cores = thread::available_parallelism().map_or(1, usize::from);

        let mut outcome = Outcome::Unchanged;
        let mut failed = Vec::new();
        for (name, result) in process::at_once(0..cores, work).into_iter().flatten() {
            match result {
                Ok(Outcome::Unchanged) => {}
                Ok(_) => outcome = Outcome::Passed,
                Err(error) => {
                    eprintln!("FAILED    {name}: {error:#}");
                    failed.push(name);
                }
            }
        }
        ensure!(failed.is_empty(), "{} failed", failed.join(", "));
        Ok(outcome)
    }

    fn run_unless_unchanged(&self, mut job: Job) -> Result<Outcome> {
        let Some(inputs) = job.inputs.take() else { return job.run() };
        let digest = self.digest(inputs, &job.command);
        let record = self.records().join(job.name.replace(|c: char| !c.is_ascii_alphanumeric(), "-"));
        if !self.reruns && fs::read_to_string(&record).is_ok_and(|passed| passed == digest) {
            eprintln!("unchanged {}", job.name);
            return Ok(Outcome::Unchanged);
        }
        // The old pass goes first, so that it can't outlive a run that fails or is interrupted.
        if let Err(error) = fs::remove_file(&record)
            && error.kind() != ErrorKind::NotFound
        {
            bail!("cannot remove {}: {error}", record.display());
        }
        let outcome = job.run()?;
        fs::create_dir_all(self.records())?;
        fs::write(record, digest)?;
        Ok(outcome)
    }

    /// Adds what every job depends on: its command, the environment, and the code that judges its output.
    fn digest(&self, mut inputs: Inputs, command: &Command) -> String {
        inputs.command(command);
        inputs.environment();
        for file in self.workspace.files.iter().filter(|file| file.starts_with("xtask/src/")) {
            inputs.file(&self.workspace.root.join(file));
        }
        inputs.digest()
    }

    /// Holds a file for each job, with the digest of the inputs that it last passed with.
    fn records(&self) -> PathBuf {
        self.workspace.target.join("passed")
    }
}
