//! A vision tower's layers, as a model of their own. They read whole spans both ways, just as an encoder's do.

use celer_core::{Derived, Kind, Module, NamedGraph, Node, Port, Rows, ops};

/// The tower's ops that have a row for each patch, as the main graph of a module. What it makes of the pixels and of
/// the tables of positions becomes its inputs.
pub(crate) fn trunk_of(model: &Module) -> Option<Module> {
    let tower = model.tower()?;
    let is_per_patch =
        |node: &&Node| node.outputs.first().is_some_and(|&value| model.shape(value).rows == Rows::Tokens);
    let is_source =
        |node: &Node| [ops::UNPACK_PIXELS.name, ops::EMBED.name, ops::EXPERT_SUM.name].contains(&node.op);
    let (sources, nodes): (Vec<_>, Vec<_>) =
        tower.nodes.iter().filter(is_per_patch).cloned().partition(is_source);

    let derived = Vec::from_iter(
        tower.derived.iter().copied().filter(|&(_, derived)| derived == Derived::AdapterIds(Rows::Tokens)),
    );
    let kept = tower.inputs.iter().filter(|port| {
        model.shape(port.value).kind == Kind::Position || derived.iter().any(|&(ids, _)| ids == port.value)
    });
    let inputs =
        sources.iter().map(|node| Port { name: node.op, value: node.outputs[0] }).chain(kept.copied());
    let outputs = vec![Port { name: NamedGraph::LOGITS, value: nodes.last()?.outputs[0] }];
    let mut trunk = model.clone();
    trunk.graphs =
        vec![NamedGraph { inputs: inputs.collect(), derived, nodes, outputs, ..NamedGraph::default() }];
    Some(trunk)
}
