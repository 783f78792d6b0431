//! The list of cases.

mod attention;
mod elementwise;
mod experts;
mod matmul;
mod model;
mod recurrent;

use anyhow::{Result, bail};
use celer_core::{Abilities, Op, Provider, Query, Value, ops};

pub(crate) use self::experts::steady_logits;
use crate::compare::Tolerance;
use crate::graph::Builder;
use crate::script::Steps;
use crate::{Level, sampling};

/// Adds a case's ops to a graph, and gives the value to compare.
type Build = Box<dyn Fn(&mut Builder) -> Result<Value> + Sync>;

pub(crate) struct Case {
    pub(crate) name: String,
    pub(crate) subject: Subject,
    pub(crate) build: Build,
    pub(crate) tolerance: Tolerance,
    pub(crate) steps: Steps,
    /// A device may have no kernel for it: the op is a fused one, or no published model has its shape.
    pub(crate) optional: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Subject {
    /// Every provider of this op.
    Op(&'static str),
    /// The kernels that the planner picks for a small model.
    Model,
    /// The choice of tokens, which has its own graphs.
    Choice(sampling::Check),
}

impl Case {
    pub(crate) fn op(&self) -> Option<&'static str> {
        if let Subject::Op(op) = self.subject { Some(op) } else { None }
    }

    fn optional(&mut self, optional: bool) -> &mut Self {
        self.optional |= optional;
        self
    }

    fn steps(&mut self, steps: Steps) -> &mut Self {
        self.steps = steps;
        self
    }
}

struct Cases {
    level: Level,
    list: Vec<Case>,
}

impl Cases {
    fn add<A>(
        &mut self,
        op: Op<A>,
        detail: impl AsRef<str>,
        tolerance: Tolerance,
        build: impl Fn(&mut Builder) -> Result<Value> + Sync + 'static,
    ) -> &mut Case {
        self.push(
            format!("{}/{}", op.name, detail.as_ref()),
            Subject::Op(op.name),
            tolerance,
            Box::new(build),
        )
    }

    /// A case of the matmul op. Its `variant`, such as `expert_matmul`, begins the name, so that a filter can pick it.
    fn add_matmul(
        &mut self,
        variant: &str,
        detail: impl AsRef<str>,
        tolerance: Tolerance,
        build: impl Fn(&mut Builder) -> Result<Value> + Sync + 'static,
    ) -> &mut Case {
        let name = format!("{variant}/{}", detail.as_ref());
        self.push(name, Subject::Op(ops::MATMUL.name), tolerance, Box::new(build))
    }

    fn push(&mut self, name: String, subject: Subject, tolerance: Tolerance, build: Build) -> &mut Case {
        let index = self.list.len();
        self.list.push(Case { name, subject, build, tolerance, steps: Steps::Varied, optional: false });
        &mut self.list[index]
    }

    /// The first list, and at the full level the second too.
    fn pick<T: Clone>(&self, quick: &[T], full: &[T]) -> Vec<T> {
        if self.level == Level::Full { [quick, full].concat() } else { quick.to_vec() }
    }
}

pub(crate) fn all(level: Level) -> Vec<Case> {
    let mut cases = Cases { level, list: Vec::new() };
    for add in [elementwise::add, matmul::add, attention::add, experts::add, recurrent::add, model::add] {
        add(&mut cases);
    }
    for (name, check) in sampling::checks(level) {
        let build = Box::new(|_: &mut Builder| bail!("a check of sampling builds its own graph"));
        cases.push(format!("sampling/{name}"), Subject::Choice(check), Tolerance::Exact, build);
    }
    cases.list
}

/// How a provider's reason begins when it declines the device, whatever the node.
const DECLINES_DEVICE: &str = "needs a device";

/// The reason, if a provider declines the device itself.
pub(crate) fn lacking(provider: &Provider, abilities: &Abilities) -> Option<String> {
    all(Level::Quick).iter().filter(|case| case.op() == Some(provider.op)).find_map(|case| {
        let mut builder = Builder::new(&case.name);
        (case.build)(&mut builder).ok()?;
        let graph = &builder.graph;
        let node = graph.nodes.iter().rfind(|node| node.op == provider.op)?;
        let reason = format!("{:#}", (provider.supports)(&Query { node, graph, abilities }).err()?);
        reason.starts_with(DECLINES_DEVICE).then_some(reason)
    })
}
