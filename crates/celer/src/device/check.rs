//! The check that a device must pass before it is trusted with a model.

use std::env;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use celer_conformance::{Outcome, Report, SpotCheck, Verdict};
use celer_core::Abilities;
use sysinfo::System;
use tracing::subscriber::{NoSubscriber, with_default};

use super::Device;
use super::records::{Finding, Records};
use crate::LoadOptions;

static PROGRAM: OnceLock<PathBuf> = OnceLock::new();

impl Device {
    /// Names the shared library that holds celer, if the executable does not. A new build of it is then checked again.
    #[doc(hidden)]
    pub fn set_program(library: PathBuf) {
        _ = PROGRAM.set(library);
    }

    /// Whether a model's kernels must be checked before it runs here.
    pub(crate) fn needs_check(&self) -> bool {
        !self.exempt && !self.abilities().has(Abilities::REFERENCE)
    }

    /// Fails unless the device passes `check`, now or on record.
    pub(crate) fn pass(&self, check: &SpotCheck, options: &LoadOptions) -> Result<()> {
        let (name, records) = (self.backend.name, self.records());
        if let Some(file) = records.opt_out() {
            tracing::info!("not checking the {name} backend's kernels, since {} exists", file.display());
            return Ok(());
        }
        let key = format!("{}\n{}", self.identity(), check.subject());
        let (finding, when) = match records.read(&key) {
            Some(finding) => (finding, " when it was checked"),
            None => {
                // An error may pass, as a lack of memory does, so only results go on record.
                let finding = self.examine(check, options).with_context(|| {
                    format!(
                        "{} did not get through its check; `celer doctor --backend {name}` says more",
                        self.describe()
                    )
                })?;
                records.write(&key, &finding);
                (finding, "")
            }
        };
        match finding {
            Finding::Right => Ok(()),
            Finding::Wrong(details) => bail!(
                "{} gave wrong results{when}: {details}. `celer doctor --backend {name}` says more, and has the next \
                 start check again",
                self.describe()
            ),
        }
    }

    /// Deletes the results of this backend's checks at first use, so that the next model is checked again.
    pub fn forget_checks(&self) {
        self.records().clear();
    }

    fn records(&self) -> Records {
        Records::new(self.abilities().settings.kernel_cache.as_deref(), self.backend.name)
    }

    /// All that a finding depends on, apart from the model.
    fn identity(&self) -> String {
        let Abilities { features, precision, activation, cache, .. } = self.abilities();
        // Many drivers are part of the operating system, and have no version of their own.
        let system = (System::kernel_version(), System::os_version());
        // Builds between two releases share a version, but not their kernels.
        let program =
            PROGRAM.get().cloned().map_or_else(env::current_exe, Ok).and_then(|path| path.metadata()).ok();
        let build = (env!("CARGO_PKG_VERSION"), program.map(|file| (file.len(), file.modified().ok())));
        format!("{:?}", (self.device.fingerprint(), features, precision, activation, cache, system, build))
    }

    fn examine(&self, check: &SpotCheck, options: &LoadOptions) -> Result<Finding> {
        tracing::info!("checking this model's kernels on {}, as this is their first use", self.describe());
        let start = Instant::now();
        let reference = Self::reference(options)?;
        // Planning the miniature would repeat the notes that the model's own plan gives.
        let report = with_default(NoSubscriber::new(), || check.run(self.as_ref(), reference.as_ref()))?;
        for outcome in &report.outcomes {
            tracing::debug!("{outcome}");
        }
        tracing::debug!("the check took {:.1?}", start.elapsed());
        for Outcome { case, provider, .. } in
            report.outcomes.iter().filter(|outcome| outcome.verdict == Verdict::Unreached)
        {
            tracing::warn!("no check covers the `{provider}` kernel of `{case}`, which this model uses");
        }
        finding_of(&report)
    }
}

fn finding_of(report: &Report) -> Result<Finding> {
    for Outcome { case, verdict, .. } in &report.outcomes {
        if let Verdict::Inexact { error, limit, .. } = verdict {
            return Ok(Finding::Wrong(format!(
                "{case} has an error of {error:.1e}, where {limit:.1e} is allowed"
            )));
        }
    }
    for Outcome { case, verdict, .. } in &report.outcomes {
        if let Verdict::Failed(reason) = verdict {
            bail!("{case} failed: {reason}");
        }
    }
    Ok(Finding::Right)
}
