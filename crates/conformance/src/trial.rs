//! Runs one graph through one script, on the reference and on the device under test.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, anyhow};
use celer_core::{Device, Graph, Plan, PlanOptions, Value};

use crate::Verdict;
use crate::compare::{Tolerance, Trace};
use crate::script::Script;

/// What the reference device calls its plain providers.
const REFERENCE: &str = "reference";

/// A case that is ready to run.
pub(crate) struct Trial {
    pub(crate) graph: Graph,
    pub(crate) logits: Value,
    pub(crate) script: Script,
    pub(crate) tolerance: Tolerance,
}

impl Trial {
    pub(crate) fn plan(&self, device: &dyn Device, options: &PlanOptions) -> Result<Plan> {
        Plan::new(self.graph.clone(), self.logits, device.abilities(), self.script.limits(), options)
    }

    /// What the reference's plain kernels give, with a cache of floats.
    pub(crate) fn expected(&self, reference: &dyn Device) -> Result<Trace> {
        let mut graph = self.graph.clone();
        graph.states.int8.clear();
        let (abilities, options) = (reference.abilities(), unfused(Some(REFERENCE)));
        Plan::new(graph, self.logits, abilities, self.script.limits(), &options)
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
    ) -> Result<(Trace, Verdict)> {
        let script = &self.script;
        let mut program = device.load(plan)?;
        let trace = Trace::record(&mut *program, script)?;
        let verdict = trace.judge(expected()?, self.tolerance.limit(device.abilities()), script);
        if matches!(verdict, Verdict::Passed { .. }) {
            trace.expect_invariant(script)?;
            trace.expect_same(&Trace::record(&mut *program, script)?, "a second run", script)?;
        }
        Ok((trace, verdict))
    }
}

pub(crate) fn plan_options(
    no_fuse: bool,
    [add_norm, rope_append]: [bool; 2],
    prefer: Option<&'static str>,
) -> PlanOptions {
    let mut options = PlanOptions { no_fuse, prefer, ..PlanOptions::default() };
    options.settings.fused_add_rms_norm = Some(add_norm);
    options.settings.fused_rope_append = Some(rope_append);
    options
}

/// Plans the graph as it is written.
pub(crate) fn unfused(prefer: Option<&'static str>) -> PlanOptions {
    plan_options(true, [false; 2], prefer)
}

pub(crate) fn failure(error: anyhow::Error) -> Verdict {
    Verdict::Failed(format!("{error:#}"))
}

/// Makes a panic one case's failure, rather than the end of the run.
pub(crate) fn guard<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("it panicked")))
}
