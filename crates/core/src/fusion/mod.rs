//! Fusion rules, and the pass that applies them.
//!
//! A rule proposes a rewrite, and the planner takes it only if the backend has a provider for every new
//! node. So rules know nothing of backends, and a fused kernel is always optional.

mod adapters;
mod matmul;
mod shared_experts;
mod site;
mod split_norm;
mod switched;

use anyhow::Result;
use celer_env_config::Settings;

pub use self::site::{Rewrite, Site};
use crate::{Abilities, GraphId, Module, Node, PlanOptions};

/// A pattern and its replacement. Register one with `inventory::submit!`.
pub struct FusionRule {
    pub name: &'static str,
    /// Rules run one after another over the whole graph: those with a switch first, then the highest.
    pub priority: i32,
    /// Without one, the rule is on unless all such rules are turned off.
    pub switch: Option<Switch>,
    /// Looks at one node, and proposes a rewrite if the pattern ends there.
    pub propose: fn(&mut Site) -> Result<Option<Rewrite>>,
}

inventory::collect!(FusionRule);

/// A rule's own setting.
pub struct Switch {
    /// The variable's name, for messages.
    pub variable: &'static str,
    /// What the user asked for, if anything.
    pub setting: fn(&Settings) -> Option<bool>,
    /// What a model must have for the rule to apply, to tell a user who asked for it in vain.
    pub needs: &'static str,
}

impl FusionRule {
    /// Every linked rule, in the order that they run.
    pub fn all() -> Vec<&'static Self> {
        let mut all: Vec<_> = inventory::iter::<Self>().collect();
        all.sort_by_key(|rule| (rule.switch.is_none(), std::cmp::Reverse(rule.priority), rule.name));
        all
    }
}

/// Runs every rule that is on, over every graph. `provided` says whether the backend can run a node.
pub(crate) fn apply(
    module: &mut Module,
    abilities: &Abilities,
    options: &PlanOptions,
    provided: impl Fn(&Module, &Node) -> Result<bool>,
) -> Result<()> {
    let mut site = Site::new(module);
    for rule in FusionRule::all() {
        let asked = rule.switch.as_ref().and_then(|switch| (switch.setting)(&options.settings));
        let default = match rule.switch {
            Some(_) => abilities.default_switches.contains(&rule.name),
            None => !options.no_fuse,
        };
        if !asked.unwrap_or(default) {
            continue;
        }
        let outcome = run_rule(rule, &mut site, &provided)?;
        if let (Some(switch), Some(true)) = (&rule.switch, asked) {
            let lacking = match outcome {
                Outcome::Applied => continue,
                Outcome::NoKernel => "a kernel that this backend does not have",
                Outcome::NoMatch => switch.needs,
            };
            tracing::info!(
                "{} is on, but `{}` needs {lacking}; using the unfused ops",
                switch.variable,
                rule.name
            );
        }
    }
    Ok(())
}

/// The furthest that a rule got anywhere in the model.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    NoMatch,
    NoKernel,
    Applied,
}

fn run_rule(
    rule: &FusionRule,
    site: &mut Site,
    provided: impl Fn(&Module, &Node) -> Result<bool>,
) -> Result<Outcome> {
    let mut outcome = Outcome::NoMatch;
    for graph in 0..site.module.graphs.len() {
        site.enter(GraphId(graph));
        while site.advance() {
            let Some(rewrite) = (rule.propose)(site)? else { continue };
            let mut all_provided = true;
            for node in rewrite.new_nodes() {
                all_provided &= provided(site.module, node)?;
            }
            if all_provided {
                site.apply(rewrite);
                outcome = Outcome::Applied;
            } else {
                outcome = outcome.max(Outcome::NoKernel);
            }
        }
        site.leave();
    }
    Ok(outcome)
}
