//! Kernel providers, and the choice of one for a node.

use std::any::Any;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};

use crate::{Abilities, Module, Node};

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
    pub module: &'a Module,
    pub abilities: &'a Abilities,
}

/// `Ok`, or the reason for declining, which users see.
pub type Support = Result<()>;

/// Declines with `reason` unless `condition` holds.
pub fn require(condition: bool, reason: &'static str) -> Support {
    ensure!(condition, reason);
    Ok(())
}

/// Declines every node unless the device has what the provider `needs`, such as "a device with AVX-512".
pub fn require_device(has_it: bool, needs: &'static str) -> Support {
    ensure!(has_it, UnsuitableDevice(needs));
    Ok(())
}

/// The reason of a provider that can't run on this device at all. The conformance suite then expects no case to
/// reach it.
#[derive(Debug)]
pub struct UnsuitableDevice(&'static str);

impl fmt::Display for UnsuitableDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "needs {}", self.0)
    }
}

impl std::error::Error for UnsuitableDevice {}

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

/// Picks providers for one device.
pub(crate) struct Chooser<'a> {
    abilities: &'a Abilities,
    /// [Best first](Provider::all_for).
    providers: Vec<&'static Provider>,
    /// A provider of this name outranks the rest.
    prefer: Option<&'a str>,
}

impl<'a> Chooser<'a> {
    pub(crate) fn new(abilities: &'a Abilities, prefer: Option<&'a str>) -> Self {
        Self { abilities, providers: Provider::all_for(abilities), prefer }
    }

    pub(crate) fn choose(&self, module: &Module, node: &Node) -> Result<Choice> {
        let query = Query { node, module, abilities: self.abilities };
        let accepts = |provider: &Provider| (provider.supports)(&query).is_ok();
        let candidates: Vec<_> =
            self.providers.iter().copied().filter(|provider| provider.op == node.op).collect();

        let mut declined = Vec::new();
        let preferred =
            candidates.iter().find(|provider| Some(provider.name) == self.prefer && accepts(provider));
        if let Some(&provider) = preferred {
            return Ok(Choice { provider: Some(provider), declined });
        }
        for (index, &provider) in candidates.iter().enumerate() {
            if let Err(reason) = (provider.supports)(&query) {
                declined.push(format!("{}: {reason:#}", provider.name));
                continue;
            }
            let mut rest = candidates[index + 1..].iter();
            if let Some(rival) = rest.find(|other| other.priority == provider.priority && accepts(other)) {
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
}
