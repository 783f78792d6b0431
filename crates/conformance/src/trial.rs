//! Runs one graph through one script, on the reference and on the device under test.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, anyhow};
use celer_core::{Device, Module, Plan, PlanOptions};

use crate::Verdict;
use crate::compare::{Tolerance, Trace};
use crate::script::Script;

/// What the reference device calls its plain providers.
const REFERENCE: &str = "reference";

/// A case that is ready to run.
pub(crate) struct Trial {
    pub(crate) module: Module,
    pub(crate) script: Script,
    pub(crate) tolerance: Tolerance,
}

/// What a device gave for a trial, and how that compares with the reference.
pub(crate) struct Checked {
    pub(crate) trace: Trace,
    pub(crate) verdict: Verdict,
}

impl Trial {
    pub(crate) fn plan(&self, device: &dyn Device, options: &PlanOptions) -> Result<Plan> {
        self.plan_module(self.module.clone(), device, options)
    }

    fn plan_module(&self, module: Module, device: &dyn Device, options: &PlanOptions) -> Result<Plan> {
        let options = PlanOptions { deterministic: self.script.is_deterministic(), ..options.clone() };
        Plan::new(module, device.abilities(), self.script.limits(), &options)
    }

    /// What the reference's plain kernels give, with a cache of floats.
    pub(crate) fn expected(&self, reference: &dyn Device) -> Result<Trace> {
        let mut module = self.module.clone();
        module.states.int8.clear();
        self.plan_module(module, reference, &Fusions::NONE.preferring(REFERENCE))
            .and_then(|plan| reference.load(plan))
            .and_then(|mut program| Trace::record(&mut *program, &self.script))
            .context("on the reference")
    }

    /// Runs a plan and judges it. Results that are close enough must also be repeatable.
    ///
    /// It asks for what is `expected` only after the plan has run, so the reference may work meanwhile.
    pub(crate) fn check<'a>(
        &self,
        device: &dyn Device,
        plan: Plan,
        expected: impl FnOnce() -> Result<&'a Trace>,
    ) -> Result<Checked> {
        let script = &self.script;
        let mut program = device.load(plan)?;
        let trace = Trace::record(&mut *program, script)?;
        let verdict = trace.judge(expected()?, self.tolerance.limit(device.abilities()), script);
        if matches!(verdict, Verdict::Passed { .. }) {
            trace.expect_invariant(script)?;
            trace.expect_same(&Trace::record(&mut *program, script)?, "a second run", script)?;
        }
        Ok(Checked { trace, verdict })
    }
}

/// Which fusion rules are on, whatever the backend's defaults.
#[derive(Clone, Copy)]
pub(crate) struct Fusions {
    /// The rules that have no switch of their own.
    pub(crate) unswitched: bool,
    pub(crate) add_rms_norm: bool,
    pub(crate) rope_append: bool,
}

impl Fusions {
    pub(crate) const NONE: Self = Self { unswitched: false, add_rms_norm: false, rope_append: false };
    pub(crate) const UNSWITCHED: Self = Self { unswitched: true, ..Self::NONE };
    pub(crate) const ALL: Self = Self { unswitched: true, add_rms_norm: true, rope_append: true };

    pub(crate) fn options(self) -> PlanOptions {
        let mut options = PlanOptions { no_fuse: !self.unswitched, ..PlanOptions::default() };
        options.settings.fused_add_rms_norm = Some(self.add_rms_norm);
        options.settings.fused_rope_append = Some(self.rope_append);
        options
    }

    pub(crate) fn preferring(self, provider: &'static str) -> PlanOptions {
        PlanOptions { prefer: Some(provider), ..self.options() }
    }
}

pub(crate) fn failure(error: anyhow::Error) -> Verdict {
    Verdict::Failed(format!("{error:#}"))
}

/// Makes a panic one case's failure, rather than the end of the run.
pub(crate) fn guard<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("it panicked")))
}
