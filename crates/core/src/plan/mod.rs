//! The planner: fuses each graph, picks each node's provider and lays out scratch memory.

mod check;
mod feeds;
mod scratch;

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use anyhow::{Context, Result, ensure};
use celer_env_config::Settings;

pub use self::feeds::Transfer;
pub use self::scratch::View;
use crate::provider::{Choice, Chooser};
use crate::{
    Abilities, GraphId, KernelChoice, Limits, Module, NamedGraph, Node, Provider, Rows, Value, fusion, ops,
};

#[derive(Clone, Debug, Default)]
pub struct PlanOptions {
    pub settings: Settings,
    /// Turns off the fusion rules that have no switch of their own.
    pub no_fuse: bool,
    /// A provider's name, which then wins wherever it applies. The conformance suite reaches each this way.
    pub prefer: Option<&'static str>,
    /// See [`Plan::deterministic`].
    pub deterministic: bool,
}

/// A node with its provider and its places in scratch memory.
pub struct Call {
    pub node: Node,
    pub provider: &'static Provider,
    /// Where the node's inputs are, except token ids and positions, which a kernel reads from the step.
    pub inputs: Vec<View>,
    /// Where its outputs go. They overlap no input.
    pub outputs: Vec<View>,
    /// Why each provider of a higher priority was passed over.
    declined: Vec<String>,
}

/// Everything that a backend needs to build a program.
pub struct Plan {
    /// The weights, the states and the fused graphs.
    pub module: Module,
    /// One for each of the module's graphs.
    pub graphs: Vec<GraphPlan>,
    pub scratch_bytes: usize,
    /// Each level of the [feature store](crate::Vision), which lies in scratch memory. A batch names its rows.
    pub features: Vec<View>,
    pub limits: Limits,
    /// Whether steps may have a [`KernelChoice`] that ignores their size, which can take more
    /// memory.
    pub deterministic: bool,
}

/// One graph, ready to run.
pub struct GraphPlan {
    pub name: &'static str,
    pub calls: Vec<Call>,
    /// One for each declared input. Token ids and positions have no view.
    pub inputs: Vec<Option<View>>,
    /// One for each declared output. All are f32.
    pub outputs: Vec<View>,
    /// The output from which tokens are drawn, with a row for each selected row.
    pub logits: Option<View>,
    /// If it takes token ids, the bound that they must stay below.
    input_vocab: Option<usize>,
    uses_kv_cache: bool,
}

/// Why a plan fails when no provider takes some of its ops. It lists each, with the providers' reasons.
#[derive(Debug, Default)]
pub struct MissingKernels(BTreeSet<String>);

impl Plan {
    /// Plans a module whose weights are bound.
    pub fn new(
        mut module: Module,
        abilities: &Abilities,
        limits: Limits,
        options: &PlanOptions,
    ) -> Result<Self> {
        ensure!(
            limits.blocks.len() == module.states.pools.len(),
            "the limits need a block count for each pool"
        );
        ensure!(
            abilities.deterministic || !options.deterministic,
            "this backend's results depend on the size of a step; choose another, or leave out --deterministic"
        );
        // A backend's own fused ops can't be recognised, so this is read from the graphs as they were described.
        let uses_kv_cache: Vec<_> = module.graphs.iter().map(uses_kv_cache).collect();

        let chooser = Chooser::new(abilities, options.prefer);
        fusion::apply(&mut module, abilities, options, |module, node| {
            Ok(is_view(node) || chooser.choose(module, node)?.provider.is_some())
        })?;
        check_feature_levels(&module)?;
        let scratch = scratch::lay_out(&module, abilities.activation, &limits);

        let mut missing = MissingKernels::default();
        let mut graphs = Vec::new();
        for (graph, uses_kv_cache) in module.graphs.iter().zip(uses_kv_cache) {
            graphs.push(GraphPlan {
                name: graph.name,
                calls: calls(&module, graph, &chooser, &scratch.views, &mut missing)?,
                inputs: graph.inputs.iter().map(|port| scratch.views.get(&port.value).copied()).collect(),
                outputs: graph.outputs.iter().map(|port| scratch.views[&port.value]).collect(),
                logits: graph.logits().map(|logits| scratch.views[&logits]),
                input_vocab: module.input_vocab(graph),
                uses_kv_cache,
            });
        }
        ensure!(missing.0.is_empty(), missing);
        Ok(Self {
            module,
            graphs,
            scratch_bytes: scratch.bytes,
            features: scratch.features,
            limits,
            deterministic: options.deterministic,
        })
    }

    /// The calls of every graph.
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.graphs.iter().flat_map(|graph| &graph.calls)
    }

    /// The sizes that a graph's values have room for.
    pub fn limits_of(&self, graph: GraphId) -> Limits {
        self.module.limits_of(&self.module.graphs[graph.0], &self.limits)
    }

    /// The most tokens in a step of this graph.
    pub fn max_rows(&self, graph: GraphId) -> usize {
        let described = &self.module.graphs[graph.0];
        let rows = if described.is_tower() { self.limits_of(graph).rows } else { self.limits.rows };
        described.max_rows.map_or(rows, |most| most.min(rows))
    }

    /// The greatest row count by which a step may choose the kernel for such a value of a graph.
    pub fn max_nominal_rows(&self, graph: GraphId, rows: Rows) -> usize {
        let as_prefill = self.deterministic && KernelChoice::Prefill.for_rows(rows) == KernelChoice::Prefill;
        self.limits_of(graph).max_rows(rows).max(if as_prefill { KernelChoice::PREFILL_ROWS } else { 0 })
    }

    /// One level of the feature store.
    pub fn feature_level(&self, level: usize) -> Result<View> {
        self.features.get(level).copied().with_context(|| format!("the feature store has no level {level}"))
    }

    /// The rows in the feature store.
    pub fn feature_rows(&self) -> usize {
        self.module.vision.as_ref().map_or(0, |vision| vision.feature_rows)
    }

    /// The width of the widest logits, or zero if no graph has any.
    pub fn widest_logits(&self) -> usize {
        self.graphs.iter().filter_map(|graph| graph.logits).map(|logits| logits.width).max().unwrap_or(0)
    }
}

impl Call {
    /// A call of one of the nodes that this one's was fused from, for a provider that still runs that node by itself.
    pub fn part(&self, node: &Node, inputs: &[View], outputs: &[View]) -> Self {
        let (node, provider) = (node.clone(), self.provider);
        Self { node, provider, inputs: inputs.into(), outputs: outputs.into(), declined: Vec::new() }
    }

    /// Its name in a profile: the op, and the widths of its first input and output.
    pub fn label(&self) -> String {
        let first_width = |views: &[View]| views.first().map_or(0, |view| view.width);
        format!("{} {}->{}", self.node.label(), first_width(&self.inputs), first_width(&self.outputs))
    }
}

/// Gives each node of a graph its provider. Those that have none are added to `missing`.
fn calls(
    module: &Module,
    graph: &NamedGraph,
    chooser: &Chooser,
    views: &HashMap<Value, View>,
    missing: &mut MissingKernels,
) -> Result<Vec<Call>> {
    let views_of = |values: &[Value]| values.iter().filter_map(|value| views.get(value).copied()).collect();
    let mut calls = Vec::new();
    for node in graph.nodes.iter().filter(|node| !is_view(node)) {
        let Choice { provider, declined } = chooser.choose(module, node)?;
        let Some(provider) = provider else {
            missing.add(node, &declined);
            continue;
        };
        let (inputs, outputs) = (views_of(&node.inputs), views_of(&node.outputs));
        calls.push(Call { node: node.clone(), provider, inputs, outputs, declined });
    }
    Ok(calls)
}

/// The ops' shape rules can't see the feature store.
fn check_feature_levels(module: &Module) -> Result<()> {
    let levels = module.vision.as_ref().map_or(&[][..], |vision| &vision.levels);
    for node in module.nodes() {
        let spliced = node.attrs(ops::SPLICE_FEATURES).map(|splice| &splice.level);
        let Some(&level) = spliced.or(node.attrs(ops::STORE_FEATURES)) else { continue };
        let width = module.shape(node.inputs[0]).width;
        ensure!(
            levels.get(level) == Some(&width),
            "the feature store has no level {level} of {width} values"
        );
    }
    Ok(())
}

fn is_view(node: &Node) -> bool {
    node.op == ops::SLICE.name
}

fn uses_kv_cache(graph: &NamedGraph) -> bool {
    let cache_ops = [
        ops::INDEXER.name,
        ops::SPARSE_ATTENTION.name,
        ops::KV_APPEND.name,
        ops::ATTENTION.name,
        ops::FUSED_ROPE_QK_APPEND.name,
    ];
    graph.nodes.iter().any(|node| cache_ops.contains(&node.op))
}

impl MissingKernels {
    fn add(&mut self, node: &Node, declined: &[String]) {
        self.0.insert(match declined {
            [] => node.op.to_owned(),
            _ => format!("{} ({})", node.op, declined.join("; ")),
        });
    }
}

impl fmt::Display for MissingKernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ops: Vec<_> = self.0.iter().map(String::as_str).collect();
        write!(f, "this backend has no kernel for: {}. Try another backend", ops.join(", "))
    }
}

impl std::error::Error for MissingKernels {}

/// A numbered line for each call, under its graph's name if there are several.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for graph in &self.graphs {
            if self.graphs.len() > 1 {
                writeln!(f, "graph {}", graph.name)?;
            }
            for (index, call) in graph.calls.iter().enumerate() {
                writeln!(f, "{index:>4}  {call}")?;
            }
        }
        Ok(())
    }
}

/// The op, its widths, the provider and why it won.
impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widths =
            |views: &[View]| views.iter().map(|view| view.width.to_string()).collect::<Vec<_>>().join(",");
        let shape = format!("[{}] -> [{}]", widths(&self.inputs), widths(&self.outputs));
        write!(f, "{:<26} {shape:<28} {:<18} ", self.node.label(), self.provider.name)?;
        write!(f, "highest priority ({}) that supports it", self.provider.priority)?;
        for reason in &self.declined {
            write!(f, "; not {reason}")?;
        }
        Ok(())
    }
}
