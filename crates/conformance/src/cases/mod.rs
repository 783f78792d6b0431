//! The registry of cases.

mod adapters;
mod attention;
mod elementwise;
mod encoder;
mod experts;
mod fp8;
mod large_matmul;
mod matmul;
mod model;
mod recurrent;
mod shortlist;
mod sparse;
mod streams;
pub(crate) mod vision;

use anyhow::Result;
use celer_core::{Abilities, Device, Module, Op, Provider, Query, UnsuitableDevice, Value, inventory, ops};

pub(crate) use self::experts::steady_logits;
use crate::builder::CaseBuilder;
use crate::compare::Tolerance;
use crate::script::Steps;
use crate::{Level, Verdict, graphs, sampling};

/// A group of cases. A crate that adds an op registers the op's cases with `inventory::submit!`.
///
/// The suite, and so `celer doctor`, then holds each of the op's kernels against its CPU kernel.
pub struct CaseSet {
    /// Sets run in the order of their names.
    pub name: &'static str,
    pub add: fn(&mut Cases),
}

inventory::collect!(CaseSet);

inventory::submit!(CaseSet { name: "adapters", add: adapters::add });
inventory::submit!(CaseSet { name: "attention", add: attention::add });
inventory::submit!(CaseSet { name: "elementwise", add: elementwise::add });
inventory::submit!(CaseSet { name: "encoder", add: encoder::add });
inventory::submit!(CaseSet { name: "experts", add: experts::add });
inventory::submit!(CaseSet { name: "fp8", add: fp8::add });
inventory::submit!(CaseSet { name: "large_matmul", add: large_matmul::add });
inventory::submit!(CaseSet { name: "matmul", add: matmul::add });
inventory::submit!(CaseSet { name: "model", add: model::add });
inventory::submit!(CaseSet { name: "program", add: add_program_checks });
inventory::submit!(CaseSet { name: "recurrent", add: recurrent::add });
inventory::submit!(CaseSet { name: "shortlist", add: shortlist::add });
inventory::submit!(CaseSet { name: "sparse", add: sparse::add });
inventory::submit!(CaseSet { name: "streams", add: streams::add });
inventory::submit!(CaseSet { name: "vision", add: vision::add });

/// Adds a case's ops to a graph, and gives the value to compare.
type Describe = Box<dyn Fn(&mut CaseBuilder) -> Result<Value> + Sync>;

/// Loads a model of its own on the device, and judges it.
type Check = Box<dyn Fn(&dyn Device) -> Result<Verdict> + Sync>;

/// A small graph whose results on a device must be close to those on the reference.
pub struct Case {
    pub(crate) name: String,
    /// The op whose every provider it tests. Without one, it tests those that the planner picks.
    pub(crate) op: Option<&'static str>,
    describe: Describe,
    tolerance: Tolerance,
    /// Its matmuls' inputs would change if a device rounded them to FP8.
    inputs_may_round: bool,
    pub(crate) steps: Steps,
    /// A device may have no kernel for it: the op is a fused one, or no published model has its shape.
    pub(crate) optional: bool,
    /// Its graph has the ops of the fusions that have switches of their own.
    pub(crate) has_switched_ops: bool,
}

impl Case {
    /// Lets a device that has no kernel for this case skip it.
    pub fn optional(&mut self, optional: bool) -> &mut Self {
        self.optional |= optional;
        self
    }

    fn steps(&mut self, steps: Steps) -> &mut Self {
        self.steps = steps;
        self
    }

    fn inputs_may_round(&mut self) -> &mut Self {
        self.inputs_may_round = true;
        self
    }

    /// Its tolerance on a device with these abilities. `module` is [its graph](Self::module).
    pub(crate) fn tolerance(&self, module: &Module, abilities: &Abilities) -> Tolerance {
        if self.inputs_may_round {
            self.tolerance.allowing_for_fp8(module, abilities)
        } else {
            self.tolerance
        }
    }

    /// The case's graph, with the value to compare as its logits.
    pub(crate) fn module(&self) -> Result<Module> {
        let mut builder = CaseBuilder::new(&self.name);
        let result = (self.describe)(&mut builder)?;
        builder.finish(result)
    }
}

/// A check of a program as a whole, such as of its choice of tokens.
pub(crate) struct ProgramCheck {
    pub(crate) name: String,
    pub(crate) check: Check,
}

/// The cases that a [`CaseSet`] adds to.
pub struct Cases {
    level: Level,
    pub(crate) list: Vec<Case>,
    pub(crate) program_checks: Vec<ProgramCheck>,
}

impl Cases {
    /// Those of every linked set.
    pub(crate) fn all(level: Level) -> Self {
        let mut sets: Vec<_> = inventory::iter::<CaseSet>().collect();
        sets.sort_by_key(|set| set.name);
        let mut cases = Self { level, list: Vec::new(), program_checks: Vec::new() };
        for set in sets {
            (set.add)(&mut cases);
        }
        cases
    }

    /// Adds a case that is named `op/detail`. `describe` appends the op to a graph and gives its result.
    pub fn add<A>(
        &mut self,
        op: Op<A>,
        detail: impl AsRef<str>,
        tolerance: Tolerance,
        describe: impl Fn(&mut CaseBuilder) -> Result<Value> + Sync + 'static,
    ) -> &mut Case {
        let name = format!("{}/{}", op.name, detail.as_ref());
        self.push(name, Some(op.name), tolerance, Box::new(describe))
    }

    /// Adds a case of a few ops that a backend may fuse. It runs with the fusion rules and without them.
    fn add_fusion(
        &mut self,
        detail: impl AsRef<str>,
        tolerance: Tolerance,
        describe: impl Fn(&mut CaseBuilder) -> Result<Value> + Sync + 'static,
    ) -> &mut Case {
        let case = self.push(format!("fusion/{}", detail.as_ref()), None, tolerance, Box::new(describe));
        case.has_switched_ops = false;
        case
    }

    /// The `quick` items, and at the full level the `full` ones too.
    pub fn pick<T: Clone>(&self, quick: &[T], full: &[T]) -> Vec<T> {
        match self.level {
            Level::Quick => quick.to_vec(),
            Level::Full => [quick, full].concat(),
        }
    }

    /// A case of the matmul op. Its `variant`, such as `expert_matmul`, begins the name, so that a filter can pick it.
    fn add_matmul(
        &mut self,
        variant: &str,
        detail: impl AsRef<str>,
        tolerance: Tolerance,
        describe: impl Fn(&mut CaseBuilder) -> Result<Value> + Sync + 'static,
    ) -> &mut Case {
        let name = format!("{variant}/{}", detail.as_ref());
        self.push(name, Some(ops::MATMUL.name), tolerance, Box::new(describe))
    }

    fn push(
        &mut self,
        name: String,
        op: Option<&'static str>,
        tolerance: Tolerance,
        describe: Describe,
    ) -> &mut Case {
        let index = self.list.len();
        self.list.push(Case {
            name,
            op,
            describe,
            tolerance,
            inputs_may_round: false,
            steps: Steps::Varied,
            optional: false,
            has_switched_ops: op.is_none(),
        });
        &mut self.list[index]
    }
}

fn add_program_checks(cases: &mut Cases) {
    cases
        .program_checks
        .push(ProgramCheck { name: "graphs/tower-feeds-decoder".into(), check: Box::new(graphs::run) });
    for check in sampling::checks(cases.level) {
        let run = move |device: &dyn Device| check.run(device);
        cases.program_checks.push(ProgramCheck { name: check.name(), check: Box::new(run) });
    }
}

/// The reason, if a provider declines the device itself, whatever the node.
pub(crate) fn why_unsuitable(provider: &Provider, abilities: &Abilities) -> Option<String> {
    for case in Cases::all(Level::Quick).list.iter().filter(|case| case.op == Some(provider.op)) {
        let Ok(module) = case.module() else { continue };
        let Some(node) = module.nodes().filter(|node| node.op == provider.op).last() else { continue };
        if let Err(reason) = (provider.supports)(&Query { node, module: &module, abilities })
            && reason.is::<UnsuitableDevice>()
        {
            return Some(reason.to_string());
        }
    }
    None
}
