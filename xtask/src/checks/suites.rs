//! The tests that need nothing but Rust.

use anyhow::Result;

use crate::outcome::Outcome;
use crate::runner::{Job, JobRunner};

/// What `cargo test --workspace` runs.
pub(crate) fn tests(runner: &JobRunner) -> Result<Outcome> {
    // rustdoc compiles the examples in the docs each time, so there is no executable to tell whether they changed.
    let doctests = runner.workspace.cargo(&["test", "--workspace", "--doc", "--no-fail-fast"]);
    let mut jobs = vec![Job::always("doctests", doctests)];
    for binary in runner.test_binaries()? {
        jobs.push(Job::new(&binary.name, binary.command(), runner.inputs_of(binary)));
    }
    runner.run(jobs)
}
