//! The few seconds of the suite that bear on one model: its miniature, that of its vision tower, and the choice of tokens.

use std::collections::BTreeSet;
use std::panic::resume_unwind;
use std::sync::OnceLock;
use std::thread;

use anyhow::{Result, anyhow};
use celer_core::{BATCH_INVARIANT_ROWS, Device, GraphId, Module, NamedGraph, Plan, PlanOptions, ops};

use crate::builder::CaseBuilder;
use crate::cases::vision;
use crate::compare::{Tolerance, Trace};
use crate::miniature::{Miniature, trunk_of};
use crate::script::{Script, Steps};
use crate::trial::{Trial, failure, guard};
use crate::{Level, Outcome, Report, Verdict, sampling};

/// A backend picks its kernels by the row count. Each script is a case, so that their kernels compile side by side.
const SCRIPTS: [(&str, Steps); 3] =
    [("one-row", Steps::OneRow), ("few-rows", Steps::FewRows), ("prompts", Steps::Prompts)];

/// A deterministic plan runs other kernels at most sizes.
const DETERMINISTIC_SCRIPTS: [(&str, Steps); 1] = [("deterministic", Steps::Deterministic)];

/// An encoder has no cache to go on from, so its sequences are never cut.
const TEXT_SCRIPTS: [(&str, Steps); 1] = [("texts", Steps::Texts)];
const DETERMINISTIC_TEXT_SCRIPTS: [(&str, Steps); 1] = [("deterministic", Steps::DeterministicTexts)];

/// Providers, each as its op and its name.
type Providers = BTreeSet<(&'static str, &'static str)>;

/// One way to plan the miniature.
#[derive(Clone)]
struct Planning {
    /// What a report calls it.
    name: &'static str,
    options: PlanOptions,
}

struct TowerCheck {
    trunk: Module,
    outline: String,
    providers: Providers,
}

/// A trial, and the ways in which it is planned.
struct Experiment {
    name: String,
    trial: Trial,
    plannings: Vec<Planning>,
}

/// A check of the kernels that one model uses. Making one costs little; the work is in [`run`](Self::run).
pub struct SpotCheck<'a> {
    miniature: Miniature<'a>,
    providers: Providers,
    tower: Option<TowerCheck>,
    options: &'a PlanOptions,
    /// Zero for a model that draws no tokens.
    vocab: usize,
}

impl<'a> SpotCheck<'a> {
    /// For a model whose weights are bound, and the `plan` that `options` made of it for the device.
    pub fn new(module: &'a Module, plan: &Plan, options: &'a PlanOptions) -> Result<Self> {
        let miniature = Miniature::of(module)?;
        let tower = match trunk_of(module) {
            Some(trunk) => {
                let (outline, graph) =
                    (Miniature::of(&trunk)?.outline(), module.find_graph(NamedGraph::TOWER)?);
                Some(TowerCheck { trunk, outline, providers: providers_of(plan, graph) })
            }
            None => None,
        };
        let providers = providers_of(plan, GraphId::MAIN);
        Ok(Self { miniature, providers, tower, options, vocab: plan.widest_logits() })
    }

    /// What it checks, as text. On one device, two checks with the same subject have the same result.
    pub fn subject(&self) -> String {
        let PlanOptions { no_fuse, deterministic, .. } = self.options;
        let tower = self.tower.as_ref().map(|tower| format!("\n{}\n{:?}", tower.outline, tower.providers));
        format!(
            "{}\n{:?}\n{no_fuse} {deterministic}{}",
            self.miniature.outline(),
            self.providers,
            tower.unwrap_or_default()
        )
    }

    /// Holds `device` against `reference`, which should be a CPU that was opened for f32.
    ///
    /// A provider of the model's that it can't reach, such as one of an op from another crate, is [`Verdict::Unreached`].
    pub fn run(&self, device: &dyn Device, reference: &dyn Device) -> Result<Report> {
        let (experiments, unreached) = self.experiments(device)?;
        let references = Vec::from_iter(experiments.iter().map(|_| OnceLock::<Result<Trace>>::new()));
        let mut jobs = Vec::new();
        for (Experiment { name, trial, plannings }, from_reference) in experiments.iter().zip(&references) {
            for Planning { name: planning, options } in plannings {
                let plan = trial.plan(device, options)?;
                let expected = || from_reference.wait().as_ref().map_err(|error| anyhow!("{error:#}"));
                let work = move || Ok(trial.check(device, plan, expected)?.verdict);
                jobs.push(move || outcome(name, planning, work));
            }
        }
        let mut outcomes = thread::scope(|scope| {
            // A thread that fails to start must not stop this one, for whose results the others wait.
            let mut running: Vec<_> =
                jobs.into_iter().map(|job| thread::Builder::new().spawn_scoped(scope, job)).collect();
            for check in (self.vocab > 0).then(|| sampling::checks_for(self.vocab)).into_iter().flatten() {
                let job = move || outcome(&check.name(), "program", || check.run(device));
                running.push(thread::Builder::new().spawn_scoped(scope, job));
            }
            // The reference takes the trials in turn, so that the host holds only one copy of their weights.
            for (Experiment { trial, .. }, from_reference) in experiments.iter().zip(&references) {
                from_reference.get_or_init(|| guard(|| trial.expected(reference)));
            }
            let finished = running
                .into_iter()
                .map(|thread| Ok(thread?.join().unwrap_or_else(|panic| resume_unwind(panic))));
            finished.collect::<Result<Vec<_>>>()
        })?;
        outcomes.extend(unreached.into_iter().map(|(op, provider)| Outcome {
            case: op.into(),
            provider: provider.into(),
            verdict: Verdict::Unreached,
        }));
        Ok(Report { outcomes })
    }

    /// All that is run, and the model's providers that none of it reaches.
    fn experiments(&self, device: &dyn Device) -> Result<(Vec<Experiment>, Providers)> {
        let (mut all, mut unreached) = (Vec::new(), Providers::new());
        let mut add = |label: &str, trials: Vec<(&str, Trial)>, providers: &Providers| {
            let (plannings, missed) = self.plannings(&trials[0].1, providers, device)?;
            unreached.extend(missed);
            all.extend(trials.into_iter().map(|(name, trial)| Experiment {
                name: format!("{label}/{name}"),
                trial,
                plannings: plannings.clone(),
            }));
            anyhow::Ok(())
        };
        add("miniature", self.trials(&self.miniature, device)?, &self.providers)?;
        if let Some(TowerCheck { trunk, providers, .. }) = &self.tower {
            add("tower", self.trials(&Miniature::of(trunk)?, device)?, providers)?;
            let ends = tower_ends()?;
            let reached = ends.plan(device, self.options)?;
            add("tower", vec![("ends", ends)], &Providers::new())?;
            unreached
                .retain(|&own| !reached.calls().any(|call| (call.provider.op, call.provider.name) == own));
        }
        Ok((all, unreached))
    }

    fn trials(&self, miniature: &Miniature, device: &dyn Device) -> Result<Vec<(&'static str, Trial)>> {
        let module = miniature.build()?;
        let tolerance =
            if module.states.int8.is_empty() { Tolerance::Compound } else { Tolerance::Int8Cache };
        let tolerance = tolerance.allowing_for_fp8(&module, device.abilities());
        let scripts: &[_] = match (miniature.needs_whole_texts(), self.options.deterministic) {
            (false, false) => &SCRIPTS,
            (false, true) => &DETERMINISTIC_SCRIPTS,
            (true, false) => &TEXT_SCRIPTS,
            (true, true) => &DETERMINISTIC_TEXT_SCRIPTS,
        };
        Ok(Vec::from_iter(scripts.iter().map(|&(name, steps)| {
            let script = Script::new(steps, &module, Level::Quick, BATCH_INVARIANT_ROWS);
            (name, Trial { module: module.clone(), script, tolerance })
        })))
    }

    /// The ways to plan the miniature so that it uses the model's providers, and those that no way reaches.
    ///
    /// The model's own options nearly always do. But a fused or tuned kernel may take the miniature's sizes and
    /// decline the model's, which then uses a plainer one.
    fn plannings(
        &self,
        trial: &Trial,
        providers: &Providers,
        device: &dyn Device,
    ) -> Result<(Vec<Planning>, Providers)> {
        let own = self.options.clone();
        let mut unreached = providers - &providers_of(&trial.plan(device, &own)?, GraphId::MAIN);
        let mut others =
            vec![Planning { name: "unfused", options: PlanOptions { no_fuse: true, ..own.clone() } }];
        for &(_, provider) in &unreached {
            for no_fuse in [false, true] {
                let options = PlanOptions { no_fuse, prefer: Some(provider), ..own.clone() };
                others.push(Planning { name: provider, options });
            }
        }
        let mut plannings = vec![Planning { name: "as the model", options: own }];
        for planning in others {
            let reached = providers_of(&trial.plan(device, &planning.options)?, GraphId::MAIN);
            if !reached.is_disjoint(&unreached) {
                unreached = &unreached - &reached;
                plannings.push(planning);
            }
        }
        Ok((plannings, unreached))
    }
}

/// The ops around a tower's layers, which take the pixels in and bring the features to the text.
fn tower_ends() -> Result<Trial> {
    let mut b = CaseBuilder::new("tower ends");
    let result = vision::seeing(&mut b, 4, 2, |b, patches| {
        let patches = vision::add_positions(b, patches)?;
        let x = vision::merge_rows(b, patches, 2, ops::Merging::Mean)?;
        let width = b.graph.shape(x).width;
        let standardize = ops::Standardize { bias: b.vector(width, 1.0), gain: b.vector(width, 1.0) };
        Ok(vec![b.graph.op(ops::STANDARDIZE, [x], standardize)?])
    })?;
    let module = b.finish(result)?;
    let script = Script::new(Steps::Pictures, &module, Level::Quick, BATCH_INVARIANT_ROWS);
    Ok(Trial { module, script, tolerance: Tolerance::Compound })
}

fn providers_of(plan: &Plan, graph: GraphId) -> Providers {
    plan.graphs[graph.0].calls.iter().map(|call| (call.provider.op, call.provider.name)).collect()
}

fn outcome(case: &str, planning: &str, work: impl FnOnce() -> Result<Verdict>) -> Outcome {
    Outcome { case: case.into(), provider: planning.into(), verdict: guard(work).unwrap_or_else(failure) }
}
