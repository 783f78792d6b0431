//! The planner: fuses a graph, picks each node's provider and lays out scratch memory.

mod scratch;

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Result, ensure};
use celer_env_config::Settings;

pub use self::scratch::View;
use crate::provider::{Choice, choose};
use crate::{Abilities, Batch, Graph, Kind, Limits, Node, Provider, Query, Rows, Value, fusion, ops};

#[derive(Clone, Debug, Default)]
pub struct PlanOptions {
    pub settings: Settings,
    /// Turns off the fusion rules that have no switch of their own.
    pub no_fuse: bool,
    /// A provider's name, which then wins wherever it applies. The conformance suite reaches each this way.
    pub prefer: Option<&'static str>,
}

/// A node with its provider and its places in scratch memory.
pub struct Call {
    pub node: Node,
    #[doc(hidden)]
    pub provider: &'static Provider,
    #[doc(hidden)]
    pub inputs: Vec<View>,
    /// They overlap no input.
    #[doc(hidden)]
    pub outputs: Vec<View>,
    declined: Vec<String>,
}

/// Everything that a backend needs to build a program.
pub struct Plan {
    /// The weights and states. Its nodes have become `calls`.
    pub graph: Graph,
    pub calls: Vec<Call>,
    /// f32, with a row for each output.
    pub logits: View,
    pub scratch_bytes: usize,
    pub limits: Limits,
    /// Token ids below this can be embedded.
    token_ids: usize,
}

/// Why a plan fails when no provider takes some of its ops. It lists each, with the providers' reasons.
#[derive(Debug)]
pub struct MissingKernels(Vec<String>);

impl fmt::Display for MissingKernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "this backend has no kernel for: {}. Try another backend", self.0.join(", "))
    }
}

impl std::error::Error for MissingKernels {}

impl Plan {
    /// Plans a graph whose weights are bound.
    pub fn new(
        mut graph: Graph,
        logits: Value,
        abilities: &Abilities,
        limits: Limits,
        options: &PlanOptions,
    ) -> Result<Self> {
        let shape = graph.shape(logits);
        let proper = (shape.rows, shape.kind) == (Rows::Outputs, Kind::Exact);
        ensure!(proper, "a model's logits must be exact values of the selected rows");
        ensure!(
            limits.blocks.len() == graph.states.pools.len(),
            "the limits need a block count for each pool"
        );

        let providers = Provider::all_for(abilities);
        let choose = |graph: &Graph, node: &Node| {
            choose(&providers, &Query { node, graph, abilities }, options.prefer)
        };
        fusion::apply(&mut graph, logits, abilities, options, |graph, node| {
            Ok(is_view(node) || choose(graph, node)?.provider.is_some())
        })?;

        let (views, scratch_bytes) = scratch::lay_out(&graph, logits, abilities.activation, &limits);
        let views_of = |values: &[Value]| values.iter().map(|value| views[value]).collect();
        let (mut calls, mut missing) = (Vec::new(), BTreeSet::new());
        for node in std::mem::take(&mut graph.nodes).into_iter().filter(|node| !is_view(node)) {
            let Choice { provider, declined } = choose(&graph, &node)?;
            if let Some(provider) = provider {
                let (inputs, outputs) = (views_of(&node.inputs), views_of(&node.outputs));
                calls.push(Call { node, provider, inputs, outputs, declined });
            } else if declined.is_empty() {
                missing.insert(node.op.to_owned());
            } else {
                missing.insert(format!("{} ({})", node.op, declined.join("; ")));
            }
        }
        ensure!(missing.is_empty(), MissingKernels(Vec::from_iter(missing)));
        let tables = calls.iter().filter_map(|call| call.node.attrs(ops::EMBED));
        let token_ids = tables.map(|embed| embed.table.rows).min().unwrap_or(shape.width);
        Ok(Self { graph, calls, logits: views[&logits], scratch_bytes, limits, token_ids })
    }

    /// Refuses a batch that would lead a kernel outside its buffers. `previous` counts the outputs of the
    /// step before.
    pub fn check(&self, batch: &Batch, previous: usize) -> Result<()> {
        batch.check(&self.limits, &self.graph.states, self.token_ids, previous)
    }
}

fn is_view(node: &Node) -> bool {
    node.op == ops::SLICE.name
}

/// A line for each call: the op, its widths, the provider and why it won.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widths =
            |views: &[View]| views.iter().map(|view| view.width.to_string()).collect::<Vec<_>>().join(",");
        for (index, Call { node, provider, inputs, outputs, declined }) in self.calls.iter().enumerate() {
            let shape = format!("[{}] -> [{}]", widths(inputs), widths(outputs));
            write!(f, "{index:>4}  {:<26} {shape:<28} {:<18} ", node.label(), provider.name)?;
            write!(f, "highest priority ({}) that supports it", provider.priority)?;
            declined.iter().try_for_each(|reason| write!(f, "; not {reason}"))?;
            writeln!(f)?;
        }
        Ok(())
    }
}
