//! Runs the conformance suite on a device, as `celer doctor` does.

use std::fmt;

use celer_conformance::{Level, Options, Outcome};

use super::Device;

/// Which cases [`Device::test_kernels`] runs. The default is all of them, with one at a time on each core.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelTestOptions {
    /// Runs only the cases whose names contain every word of this.
    pub filter: String,
    /// Uses small shapes only.
    pub quick: bool,
    /// How many cases run at once.
    pub jobs: usize,
}

impl Default for KernelTestOptions {
    fn default() -> Self {
        Self { filter: String::new(), quick: false, jobs: Options::default().jobs }
    }
}

/// How one case went with one kernel. It displays as a line of `celer doctor`'s report.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelTestResult {
    /// How many cases have finished so far.
    pub cases_done: usize,
    pub cases_total: usize,
    outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TestStatus {
    Passed,
    Failed,
    /// The device lacks something optional that the kernel needs.
    Skipped,
}

impl KernelTestResult {
    /// The case's name, which works as a [`filter`](KernelTestOptions::filter).
    pub fn case(&self) -> &str {
        &self.outcome.case
    }

    pub fn status(&self) -> TestStatus {
        if self.outcome.failed() {
            TestStatus::Failed
        } else if self.outcome.skipped() {
            TestStatus::Skipped
        } else {
            TestStatus::Passed
        }
    }
}

impl fmt::Display for KernelTestResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.outcome.fmt(f)
    }
}

impl Device {
    /// Compares each of this device's kernels with those of the [`reference`](Self::reference) device, and reports each
    /// result as it comes. It goes on after a failure.
    pub fn test_kernels(
        &self,
        reference: &Self,
        options: &KernelTestOptions,
        mut report: impl FnMut(KernelTestResult),
    ) {
        let level = if options.quick { Level::Quick } else { Level::Full };
        let options = Options { level, filter: options.filter.clone(), jobs: options.jobs };
        celer_conformance::run(
            self.as_ref(),
            reference.as_ref(),
            &options,
            |outcome, cases_done, cases_total| {
                report(KernelTestResult { cases_done, cases_total, outcome: outcome.clone() });
            },
        );
    }
}
