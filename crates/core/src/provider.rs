//! Kernel providers, and the choice of one for a node.

use std::any::Any;

use anyhow::{Context, Result, bail, ensure};

use crate::{Abilities, Graph, Node};

/// One way to run an op. Register it with `inventory::submit!`.
pub struct Provider {
    /// The family of kernels that it belongs to, which fixes the type of `build`.
    pub set: &'static str,
    pub op: &'static str,
    /// Unique among its op's providers.
    pub name: &'static str,
    /// Of those that support a node, the highest is chosen. A tie is an error.
    pub priority: i32,
    pub supports: fn(&Query) -> Support,
    /// What the backend calls to prepare the kernel.
    pub build: &'static (dyn Any + Send + Sync),
}

inventory::collect!(Provider);

/// A node in search of a provider.
pub struct Query<'a> {
    pub node: &'a Node,
    pub graph: &'a Graph,
    pub abilities: &'a Abilities,
}

/// `Ok`, or the reason for declining, which users see.
pub type Support = Result<()>;

/// Declines with `reason` unless `condition` holds.
pub fn require(condition: bool, reason: &'static str) -> Support {
    ensure!(condition, reason);
    Ok(())
}

impl Provider {
    /// The providers that a device can run, best first within each op.
    pub fn all_for(abilities: &Abilities) -> Vec<&'static Self> {
        let mut all: Vec<_> = inventory::iter::<Self>()
            .filter(|provider| abilities.kernel_sets.contains(&provider.set))
            .collect();
        all.sort_by_key(|provider| (provider.op, std::cmp::Reverse(provider.priority), provider.name));
        all
    }

    /// `build`, as the type that its set uses.
    pub fn builder<B: Any>(&self) -> Result<&B> {
        let build: &dyn Any = self.build;
        build.downcast_ref().with_context(|| format!("`{}` is no `{}` provider", self.name, self.set))
    }
}

/// The outcome of asking an op's providers about a node.
pub(crate) struct Choice {
    pub(crate) provider: Option<&'static Provider>,
    /// Why each better provider declined.
    pub(crate) declined: Vec<String>,
}

/// Picks from `providers`, which are [best first](Provider::all_for). One called `prefer` outranks the rest.
pub(crate) fn choose(providers: &[&'static Provider], query: &Query, prefer: Option<&str>) -> Result<Choice> {
    let candidates = || providers.iter().copied().filter(|provider| provider.op == query.node.op);
    let supports = |provider: &&Provider| (provider.supports)(query).is_ok();
    let mut declined = Vec::new();
    if let Some(provider) = candidates().filter(|provider| Some(provider.name) == prefer).find(supports) {
        return Ok(Choice { provider: Some(provider), declined });
    }
    let mut rest = candidates();
    while let Some(provider) = rest.next() {
        if let Err(reason) = (provider.supports)(query) {
            declined.push(format!("{}: {reason:#}", provider.name));
            continue;
        }
        if let Some(rival) = rest.filter(|other| other.priority == provider.priority).find(supports) {
            bail!(
                "providers `{}` and `{}` tie for op `{}` at priority {}; change one's priority",
                provider.name,
                rival.name,
                provider.op,
                provider.priority
            );
        }
        return Ok(Choice { provider: Some(provider), declined });
    }
    Ok(Choice { provider: None, declined })
}
