//! The adapters that requests choose among, so that each row of a step may have its own.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use celer_core::ops::{self, Adapt, Embed, Matmul, Stack, adapter_id};
use celer_core::{Attributes, Declared, Derived, GraphId, Kind, Module, Node, Op, Param, Value, Weight};

use super::changes::Changes;
use super::factor_stacks::FactorStacks;
use super::folder::Factors;
use crate::tied::same_values;

/// Lets a span choose one of the adapters in `folders`, by its place there. `quantized` does to a matrix that one
/// brings whatever was done to the base's own.
pub(crate) fn add_named(
    folders: &[PathBuf],
    module: &mut Module,
    quantized: impl Fn(&Declared, Weight) -> Weight,
) -> Result<()> {
    let mut adapters = Vec::new();
    for (place, folder) in folders.iter().enumerate() {
        let failure = format!("can't apply the adapter {}", folder.display());
        let changes = Changes::open(folder, module, &quantized).context(failure.clone())?;
        adapters.push(Named { id: adapter_id(Some(place)), changes, failure });
    }
    module.adapters = adapters.len();

    let mut added = AddedWeights::default();
    for graph in (0..module.graphs.len()).map(GraphId) {
        let nodes = std::mem::take(&mut module.graphs[graph.0].nodes);
        let mut rewriter =
            Rewriter { module, graph, adapters: &adapters, added: &mut added, nodes: Vec::new() };
        nodes.into_iter().try_for_each(|node| rewriter.copy(node))?;
        module.graphs[graph.0].nodes = rewriter.nodes;
    }
    adapters.iter().try_for_each(|adapter| adapter.find(|changes| changes.expect_all_used(module)))
}

struct Named {
    id: u32,
    changes: Changes,
    /// What an error in it begins with.
    failure: String,
}

impl Named {
    fn find<T>(&self, find: impl FnOnce(&Changes) -> Result<T>) -> Result<T> {
        find(&self.changes).with_context(|| self.failure.clone())
    }
}

/// Kept by the base's weight, so that one that several nodes read has its additions only once.
#[derive(Default)]
struct AddedWeights {
    stacks: HashMap<Param, Option<[Param; 2]>>,
    /// These two are kept by the adapter's id as well.
    replacements: HashMap<(Param, u32), Option<Param>>,
    table_factors: HashMap<(Param, u32), [Param; 2]>,
}

struct Rewriter<'a> {
    module: &'a mut Module,
    graph: GraphId,
    adapters: &'a [Named],
    added: &'a mut AddedWeights,
    /// The rewritten nodes of the graph, so far.
    nodes: Vec<Node>,
}

impl Rewriter<'_> {
    /// Appends a node, and after it the ops with which adapters change its result.
    fn copy(&mut self, node: Node) -> Result<()> {
        let place = self.nodes.len();
        self.nodes.push(node.clone());
        let adapted = if let Some(&embed) = node.attrs(ops::EMBED) {
            self.adapt_embedding(embed, &node)?
        } else if let Some(&matmul) = node.attrs(ops::MATMUL) {
            self.adapt_matmul(matmul, &node)?
        } else {
            return Ok(());
        };
        // The two values have one shape. They trade places, so that the node's readers get the adapted one.
        let base = node.outputs[0];
        let traded = |value| match value {
            _ if value == base => adapted,
            _ if value == adapted => base,
            other => other,
        };
        for Node { inputs, outputs, .. } in &mut self.nodes[place..] {
            inputs.iter_mut().chain(outputs).for_each(|value| *value = traded(*value));
        }
        Ok(())
    }

    /// Few adapters change a table, so each one that does looks up every row.
    fn adapt_embedding(&mut self, embed: Embed, node: &Node) -> Result<Value> {
        let (base, mut result) = (node.outputs[0], node.outputs[0]);
        for adapter in self.adapters {
            let mut own = match self.replacement(adapter, embed.table)? {
                Some(table) => self.append(ops::EMBED, &node.inputs, Embed { table, ..embed })?,
                None => base,
            };
            if let Some(Factors { down, up, scale }) =
                adapter.find(|changes| changes.of_table(embed.table))?
            {
                let known = self.added.table_factors.entry((embed.table, adapter.id));
                let [table, up] = *known.or_insert_with(|| [down, up].map(|one| self.module.add_weight(one)));
                let rows = self.append(ops::EMBED, &node.inputs, Embed { table, ..embed })?;
                let change =
                    self.append(ops::MATMUL, &[rows], Matmul { kind: Kind::Exact, ..Matmul::new(up) })?;
                own = self.append(ops::ADD, &[own, change], scale)?;
            }
            if own != base {
                result = self.adapt(result, own, Adapt::ReplaceFor(adapter.id))?;
            }
        }
        Ok(result)
    }

    fn adapt_matmul(&mut self, matmul: Matmul, node: &Node) -> Result<Value> {
        let mut result = node.outputs[0];
        for adapter in self.adapters {
            let Some(weight) = self.replacement(adapter, matmul.weight)? else { continue };
            let own = self.append(ops::MATMUL, &node.inputs, Matmul { weight, ..matmul })?;
            result = self.adapt(result, own, Adapt::ReplaceFor(adapter.id))?;
        }
        let Some([down, up]) = self.stacks(matmul)? else { return Ok(result) };

        let (inputs, each) = (matmul.inputs(&node.inputs)?, matmul.stack.matrices());
        let mut ids = self.adapter_ids(result);
        if matmul.stack != Stack::One {
            let choices = Vec::from_iter([ids].into_iter().chain(inputs.expert_ids));
            ids = self.append(ops::ADAPTER_MATRICES, &choices, each)?;
        }
        let stack = Stack::PerAdapter((1 + self.adapters.len()) * each);
        let shrunk = self.append(ops::MATMUL, &[inputs.x, ids], Matmul { stack, ..Matmul::new(down) })?;
        let expand = Matmul { stack, kind: matmul.kind, ..Matmul::new(up) };
        let change = self.append(ops::MATMUL, &[shrunk, ids], expand)?;
        self.adapt(result, change, Adapt::Add)
    }

    /// The stacks of down and up factors for a matmul's weight, if any adapter changes it.
    fn stacks(&mut self, Matmul { weight, stack, .. }: Matmul) -> Result<Option<[Param; 2]>> {
        if let Some(&known) = self.added.stacks.get(&weight) {
            return Ok(known);
        }
        let of_each = |adapter: &Named| adapter.find(|changes| changes.of_matmul(weight, stack.matrices()));
        let factors = self.adapters.iter().map(of_each).collect::<Result<_>>()?;
        let stacks = FactorStacks::new(factors, weight, stack.matrices())?;
        let params =
            stacks.map(|FactorStacks { down, up }| [down, up].map(|one| self.module.add_weight(one)));
        self.added.stacks.insert(weight, params);
        Ok(params)
    }

    /// The whole matrix that an adapter has in place of this one, if the two differ.
    fn replacement(&mut self, adapter: &Named, base: Param) -> Result<Option<Param>> {
        let Some(own) = adapter.changes.replacement(base) else { return Ok(None) };
        if let Some(&known) = self.added.replacements.get(&(base, adapter.id)) {
            return Ok(known);
        }
        // It may have differed only because the base's was quantized at load, as it now is too.
        let differs = !same_values(self.module.weight(base)?, own)?;
        let param = differs.then(|| self.module.add_weight(own.clone()));
        self.added.replacements.insert((base, adapter.id), param);
        Ok(param)
    }

    fn adapt(&mut self, base: Value, other: Value, how: Adapt) -> Result<Value> {
        let ids = self.adapter_ids(base);
        self.append(ops::ADAPT, &[base, other, ids], how)
    }

    /// The adapter of each row of a value.
    fn adapter_ids(&mut self, value: Value) -> Value {
        self.module.derived(self.graph, Derived::AdapterIds(self.module.shape(value).rows))
    }

    fn append<A: Attributes>(&mut self, op: Op<A>, inputs: &[Value], attrs: A) -> Result<Value> {
        let node = self.module.node(op, inputs, attrs)?;
        let result = node.outputs[0];
        self.nodes.push(node);
        Ok(result)
    }
}
