//! Runs the cases, each with every provider that accepts it.

use std::collections::HashSet;
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread;

use anyhow::Result;
use celer_core::{Device, MissingKernels, Plan, Provider, ops};

use crate::cases::{self, Case, Subject};
use crate::compare::Trace;
use crate::graph::Builder;
use crate::script::Script;
use crate::trial::{Trial, failure, guard, plan_options, unfused};
use crate::{Outcome, Report, Verdict, sampling};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Level {
    /// Small shapes, for tests and emulators. It still reaches every op and kind of format.
    Quick,
    /// The shapes of real models as well.
    #[default]
    Full,
}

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
    let mut cases = cases::all(options.level);
    cases.retain(|case| options.filter.split_whitespace().all(|word| case.name.contains(word)));
    let suite = Suite { device, reference, options, reached: Mutex::default() };
    let (next, mut done) = (AtomicUsize::new(0), Vec::new());
    let (sender, receiver) = mpsc::channel();
    thread::scope(|scope| {
        for sender in std::iter::repeat_n(sender, options.jobs.max(1)) {
            let claim = || cases.iter().enumerate().nth(next.fetch_add(1, Ordering::Relaxed));
            let results = std::iter::from_fn(claim).map(|(index, case)| (index, suite.run_case(case)));
            scope.spawn(move || { results }.try_for_each(|result| sender.send(result)));
        }
        for (index, outcomes) in receiver {
            outcomes.iter().for_each(|outcome| progress(outcome, done.len() + 1, cases.len()));
            done.push((index, outcomes));
        }
    });
    done.sort_by_key(|&(index, _)| index);

    let reached = suite.reached.lock().unwrap_or_else(PoisonError::into_inner);
    let mut missed = Provider::all_for(device.abilities());
    missed.retain(|provider| options.filter.is_empty() && !reached.contains(&(provider.op, provider.name)));
    let missed: Vec<_> = missed.into_iter().map(|provider| suite.unreached(provider)).collect();
    missed.iter().for_each(|outcome| progress(outcome, cases.len(), cases.len()));
    Report { outcomes: done.into_iter().flat_map(|(_, outcomes)| outcomes).chain(missed).collect() }
}

struct Suite<'a> {
    device: &'a dyn Device,
    reference: &'a dyn Device,
    options: &'a Options,
    /// The op and name of each provider that has been put to the test.
    reached: Mutex<HashSet<(&'static str, &'static str)>>,
}

/// A provider's name, and how it fared.
type Verdicts = Vec<(&'static str, Verdict)>;

impl Suite<'_> {
    fn run_case(&self, case: &Case) -> Vec<Outcome> {
        let verdicts = guard(|| match case.subject {
            Subject::Op(op) => self.check_providers(&self.prepare(case)?, op, case.optional),
            Subject::Model => self.check_model(&self.prepare(case)?),
            Subject::Choice(check) => Ok(vec![("program", sampling::run(check, self.device, &case.name)?)]),
        });
        let verdicts = verdicts.unwrap_or_else(|error| vec![("-", failure(error))]);
        let outcome =
            |(name, verdict): (&str, _)| Outcome { case: case.name.clone(), provider: name.into(), verdict };
        verdicts.into_iter().map(outcome).collect()
    }

    fn prepare(&self, case: &Case) -> Result<Trial> {
        let mut builder = Builder::new(&case.name);
        let (result, mut graph) = ((case.build)(&mut builder)?, builder.graph);
        let selected = graph.shape(result).rows == celer_core::Rows::Outputs;
        let logits = if selected { result } else { graph.op(ops::SELECT_ROWS, [result], ())? };
        let script = Script::new(
            case.steps,
            &graph.states,
            self.options.level,
            self.device.abilities().batch_invariant_rows,
        );
        Ok(Trial { graph, logits, script, tolerance: case.tolerance })
    }

    fn check_providers(&self, trial: &Trial, op: &str, optional: bool) -> Result<Verdicts> {
        match trial.plan(self.device, &unfused(None)) {
            Err(error) if optional && error.is::<MissingKernels>() => {
                return Ok(vec![(
                    "-",
                    Verdict::Skipped("it is optional, and this backend does without it".into()),
                )]);
            }
            planned => _ = planned?,
        }
        let (expected, mut verdicts) = (trial.expected(self.reference)?, Vec::new());
        for provider in
            Provider::all_for(self.device.abilities()).into_iter().filter(|provider| provider.op == op)
        {
            let plan = trial.plan(self.device, &unfused(Some(provider.name)))?;
            if plan.calls.iter().any(|call| std::ptr::eq(call.provider, provider)) {
                self.reach(provider);
                verdicts.push((
                    provider.name,
                    guard(|| Ok(trial.check(self.device, plan, || Ok(&expected))?.1)).unwrap_or_else(failure),
                ));
            }
        }
        Ok(verdicts)
    }

    /// A whole model must be right with every kind of fusion, and the switched ones must change no byte.
    fn check_model(&self, trial: &Trial) -> Result<Verdicts> {
        let (expected, mut verdicts) = (trial.expected(self.reference)?, Vec::new());
        let arms = [("fused", false, false), ("fused, switches on", false, true), ("unfused", true, false)];
        for (name, no_fuse, on) in arms {
            let plan = |switches| trial.plan(self.device, &plan_options(no_fuse, switches, None));
            let verdict = guard(|| {
                let (trace, verdict) =
                    trial.check(self.device, self.counted(plan([on; 2])?), || Ok(&expected))?;
                if !on
                    && matches!(verdict, Verdict::Passed { .. })
                    && (no_fuse || self.device.abilities().bit_identical_switches)
                {
                    let switches = [
                        ([true, false], ops::FUSED_ADD_RMS_NORM.name),
                        ([false, true], ops::FUSED_ROPE_QK_APPEND.name),
                    ];
                    for (switches, op) in switches {
                        let switched =
                            Trace::record(&mut *self.device.load(plan(switches)?)?, &trial.script)?;
                        trace.expect_same(&switched, &format!("switching `{op}` on"), &trial.script)?;
                    }
                }
                Ok(verdict)
            });
            verdicts.push((name, verdict.unwrap_or_else(failure)));
        }
        Ok(verdicts)
    }

    /// Notes every provider of a plan as reached. A backend's own fused ops are met only this way.
    fn counted(&self, plan: Plan) -> Plan {
        plan.calls.iter().for_each(|call| self.reach(call.provider));
        plan
    }

    fn reach(&self, provider: &Provider) {
        self.reached.lock().unwrap_or_else(PoisonError::into_inner).insert((provider.op, provider.name));
    }

    /// A provider that no case reached is a hole in the suite, unless the device can't run it at all.
    fn unreached(&self, provider: &Provider) -> Outcome {
        let verdict = match cases::lacking(provider, self.device.abilities()) {
            Some(reason) => Verdict::Skipped(reason),
            None => Verdict::Failed("no case reached this provider".into()),
        };
        Outcome { case: provider.op.into(), provider: provider.name.into(), verdict }
    }
}
