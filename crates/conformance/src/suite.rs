//! Runs the cases, each with every provider that accepts it.

use std::collections::HashSet;
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread;

use anyhow::Result;
use celer_core::{Device, MissingKernels, Provider, ops};

use crate::cases::{self, Case, Cases, ProgramCheck};
use crate::compare::Trace;
use crate::script::{Script, Steps};
use crate::trial::{Fusions, Trial, failure, guard};
use crate::{Level, Outcome, Report, Verdict};

#[derive(Clone, Debug)]
pub struct Options {
    pub level: Level,
    /// Runs only the cases whose names hold every word of this. Providers may then go unreached.
    pub filter: String,
    /// How many cases run at once.
    pub jobs: usize,
}

impl Default for Options {
    fn default() -> Self {
        let jobs = thread::available_parallelism().map_or(1, NonZero::get);
        Self { level: Level::default(), filter: String::new(), jobs }
    }
}

/// Holds `device` against `reference`, which should be a CPU that was opened for f32.
///
/// It goes on after a failure. `progress` is given each outcome, the number of cases done and the number in all.
pub fn run(
    device: &dyn Device,
    reference: &dyn Device,
    options: &Options,
    mut progress: impl FnMut(&Outcome, usize, usize),
) -> Report {
    let cases = Cases::all(options.level);
    let mut jobs: Vec<_> = cases.list.iter().map(Job::Case).collect();
    jobs.extend(cases.program_checks.iter().map(Job::Program));
    jobs.retain(|job| options.filter.split_whitespace().all(|word| job.name().contains(word)));

    let suite = Suite { device, reference, level: options.level, reached: Mutex::default() };
    let mut outcomes = suite.run_jobs(&jobs, options.jobs.max(1), &mut progress);
    if options.filter.is_empty() {
        for outcome in suite.unreached() {
            progress(&outcome, jobs.len(), jobs.len());
            outcomes.push(outcome);
        }
    }
    Report { outcomes }
}

#[derive(Clone, Copy)]
enum Job<'a> {
    Case(&'a Case),
    Program(&'a ProgramCheck),
}

impl Job<'_> {
    fn name(&self) -> &str {
        match self {
            Self::Case(case) => &case.name,
            Self::Program(check) => &check.name,
        }
    }
}

struct Suite<'a> {
    device: &'a dyn Device,
    reference: &'a dyn Device,
    level: Level,
    /// The op and name of each provider that has been put to the test.
    reached: Mutex<HashSet<(&'static str, &'static str)>>,
}

/// A provider's name, and how it fared.
type Verdicts = Vec<(&'static str, Verdict)>;

impl Suite<'_> {
    /// Runs the jobs on several threads, and gives their outcomes in the jobs' order.
    fn run_jobs(
        &self,
        jobs: &[Job],
        threads: usize,
        progress: &mut impl FnMut(&Outcome, usize, usize),
    ) -> Vec<Outcome> {
        let next_job = AtomicUsize::new(0);
        let mut by_job = vec![Vec::new(); jobs.len()];
        let (sender, receiver) = mpsc::channel();
        thread::scope(|scope| {
            for sender in std::iter::repeat_n(sender, threads) {
                let next_job = &next_job;
                scope.spawn(move || {
                    loop {
                        let index = next_job.fetch_add(1, Ordering::Relaxed);
                        let Some(&job) = jobs.get(index) else { break };
                        if sender.send((index, self.run_job(job))).is_err() {
                            break;
                        }
                    }
                });
            }
            for (done_before, (index, outcomes)) in receiver.into_iter().enumerate() {
                for outcome in &outcomes {
                    progress(outcome, done_before + 1, jobs.len());
                }
                by_job[index] = outcomes;
            }
        });
        by_job.concat()
    }

    fn run_job(&self, job: Job) -> Vec<Outcome> {
        let verdicts = guard(|| match job {
            Job::Case(case) => self.check_case(case),
            Job::Program(program) => Ok(vec![("program", (program.check)(self.device)?)]),
        });
        let verdicts = verdicts.unwrap_or_else(|error| vec![("-", failure(error))]);
        let outcome =
            |(name, verdict): (&str, _)| Outcome { case: job.name().into(), provider: name.into(), verdict };
        verdicts.into_iter().map(outcome).collect()
    }

    fn check_case(&self, case: &Case) -> Result<Verdicts> {
        if case.steps == Steps::Deterministic && !self.device.abilities().deterministic {
            return Ok(vec![("-", Verdict::Skipped("this backend has no deterministic mode".into()))]);
        }
        let module = case.module()?;
        let invariant_rows = self.device.abilities().batch_invariant_rows;
        let script = Script::new(case.steps, &module, self.level, invariant_rows);
        let tolerance = case.tolerance(&module, self.device.abilities());
        let trial = Trial { module, script, tolerance };
        match case.op {
            Some(op) => self.check_providers(&trial, op, case.optional),
            None => self.check_model(case, &trial),
        }
    }

    fn check_providers(&self, trial: &Trial, op: &str, optional: bool) -> Result<Verdicts> {
        if let Err(error) = trial.plan(self.device, &Fusions::NONE.options()) {
            if optional && error.is::<MissingKernels>() {
                let reason = "it is optional, and this backend does without it";
                return Ok(vec![("-", Verdict::Skipped(reason.into()))]);
            }
            return Err(error);
        }
        let expected = trial.expected(self.reference)?;
        let mut verdicts = Vec::new();
        for provider in Provider::all_for(self.device.abilities()) {
            if provider.op != op {
                continue;
            }
            let plan = trial.plan(self.device, &Fusions::NONE.preferring(provider.name))?;
            if plan.calls().any(|call| std::ptr::eq(call.provider, provider)) {
                self.reach(provider);
                let checked = guard(|| trial.check(self.device, plan, || Ok(&expected)));
                verdicts.push((provider.name, checked.map_or_else(failure, |checked| checked.verdict)));
            }
        }
        Ok(verdicts)
    }

    /// A whole model must be right with every kind of fusion.
    fn check_model(&self, case: &Case, trial: &Trial) -> Result<Verdicts> {
        let expected = trial.expected(self.reference)?;
        let arms = [
            ("fused", Fusions::UNSWITCHED),
            ("fused, switches on", Fusions::ALL),
            ("unfused", Fusions::NONE),
        ];
        let check =
            |fusions| guard(|| self.check_fusions(case, trial, fusions, &expected)).unwrap_or_else(failure);
        let applies = |(_, fusions): &(_, Fusions)| case.has_switched_ops || !fusions.add_rms_norm;
        Ok(arms.into_iter().filter(applies).map(|(name, fusions)| (name, check(fusions))).collect())
    }

    fn check_fusions(
        &self,
        case: &Case,
        trial: &Trial,
        fusions: Fusions,
        expected: &Trace,
    ) -> Result<Verdict> {
        let plan = trial.plan(self.device, &fusions.options())?;
        // A backend's own fused ops are reached only through a whole model.
        for call in plan.calls() {
            self.reach(call.provider);
        }
        let checked = trial.check(self.device, plan, || Ok(expected))?;

        let switches_are_off = !fusions.add_rms_norm && !fusions.rope_append;
        let must_be_identical = !fusions.unswitched || self.device.abilities().bit_identical_switches;
        let has_passed = matches!(checked.verdict, Verdict::Passed { .. });
        if case.has_switched_ops && switches_are_off && must_be_identical && has_passed {
            for (op, switched_on) in [
                (ops::FUSED_ADD_RMS_NORM.name, Fusions { add_rms_norm: true, ..fusions }),
                (ops::FUSED_ROPE_QK_APPEND.name, Fusions { rope_append: true, ..fusions }),
            ] {
                let mut program = self.device.load(trial.plan(self.device, &switched_on.options())?)?;
                let trace = Trace::record(&mut *program, &trial.script)?;
                checked.trace.expect_same(&trace, &format!("switching `{op}` on"), &trial.script)?;
            }
        }
        Ok(checked.verdict)
    }

    fn reach(&self, provider: &Provider) {
        self.reached.lock().unwrap_or_else(PoisonError::into_inner).insert((provider.op, provider.name));
    }

    /// A provider that no case reached is a hole in the suite, unless the device can't run it at all.
    fn unreached(&self) -> Vec<Outcome> {
        let reached = self.reached.lock().unwrap_or_else(PoisonError::into_inner);
        let mut outcomes = Vec::new();
        for provider in Provider::all_for(self.device.abilities()) {
            if reached.contains(&(provider.op, provider.name)) {
                continue;
            }
            let verdict = match cases::why_unsuitable(provider, self.device.abilities()) {
                Some(reason) => Verdict::Skipped(reason),
                None => Verdict::Failed("no case reached this provider".into()),
            };
            outcomes.push(Outcome { case: provider.op.into(), provider: provider.name.into(), verdict });
        }
        outcomes
    }
}
