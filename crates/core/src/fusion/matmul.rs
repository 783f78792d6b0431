//! Rules that merge matmuls, and fill their prologues and epilogues.

use anyhow::Result;

use crate::ops::{
    self, Activation, AdapterFactors, Epilogue, GATE_RUN, Matmul, MatmulInputs, Prologue, Stack,
};
use crate::{FusionRule, Kind, Module, Rewrite, Site, Value};

inventory::submit!(FusionRule { name: "gate_into_matmul", priority: 40, switch: None, propose: gate });
inventory::submit!(FusionRule {
    name: "activation_into_matmul",
    priority: 35,
    switch: None,
    propose: activation
});
inventory::submit!(FusionRule { name: "merge_matmuls", priority: 30, switch: None, propose: merge });
inventory::submit!(FusionRule {
    name: "residual_into_matmul",
    priority: 20,
    switch: None,
    propose: residual
});
inventory::submit!(FusionRule { name: "norm_into_matmul", priority: 10, switch: None, propose: norm });

/// Matmuls that give activations merge only if each has a multiple of this many rows, which keeps every slice aligned
/// for wide loads. So do those with adapters, since a tile of rows must meet the factors of one part.
const MERGED_ROW_ALIGNMENT: usize = 16;

/// A matmul node, as a rule found it.
#[derive(Clone, Copy)]
pub(super) struct MatmulNode {
    pub(super) position: usize,
    pub(super) op: Matmul,
    pub(super) inputs: MatmulInputs<Value>,
    pub(super) result: Value,
}

impl MatmulNode {
    pub(super) fn at(site: &Site, position: usize) -> Option<Self> {
        let node = site.node_at(position)?;
        let op = *node.attrs(ops::MATMUL)?;
        Some(Self { position, op, inputs: op.inputs(&node.inputs).ok()?, result: node.outputs[0] })
    }

    /// The matmul that gives `value`, if only one node reads that value.
    pub(super) fn sole_producer(site: &Site, value: Value) -> Option<Self> {
        let (position, _) = site.sole_producer(value)?;
        Self::at(site, position)
    }
}

/// The gate and up projections of a gated MLP, and the activation that combines them.
struct GatedPair {
    gate: MatmulNode,
    up: MatmulNode,
    activation: Activation,
}

impl GatedPair {
    fn find(site: &Site) -> Option<Self> {
        let activation = *site.node().attrs(ops::GATED)?;
        let gate = MatmulNode::sole_producer(site, site.node().inputs[0])?;
        let up = MatmulNode::sole_producer(site, site.node().inputs[1])?;

        let same_inputs = (gate.inputs.x, gate.inputs.expert_ids) == (up.inputs.x, up.inputs.expert_ids);
        let same_shape = gate.op.weight.rows == up.op.weight.rows;
        let can_interleave = can_share_weight(site.module, &gate.op, &up.op)
            && !matches!(gate.op.stack, Stack::PerHead(_))
            && gate.op.matrix_rows().is_multiple_of(GATE_RUN);
        let fits = same_inputs && same_shape && can_interleave && gate.op.kind == Kind::Activation;
        fits.then_some(Self { gate, up, activation })
    }
}

/// Two matmuls of one input and the gating of their results become one op, with or without experts.
fn gate(site: &mut Site) -> Result<Option<Rewrite>> {
    let Some(GatedPair { gate, up, activation }) = GatedPair::find(site) else { return Ok(None) };
    let (mut matmul, inputs) = merged(site, &[gate, up], Some(GATE_RUN))?;
    matmul.epilogue.gate = Some(activation);
    let outputs = site.node().outputs.clone();
    let fused = site.replacement(ops::MATMUL, &inputs, matmul, &outputs)?;
    Ok(site.rewrite(vec![fused], [gate.position, up.position]))
}

/// A matmul whose result gates itself, and that gating, become one op.
fn activation(site: &mut Site) -> Result<Option<Rewrite>> {
    let gated = site.node().clone();
    let Some(&activation) = gated.attrs(ops::GATED) else { return Ok(None) };
    let x = gated.inputs[0];
    if gated.inputs[1] != x || !site.is_read_only_here(x) {
        return Ok(None);
    }
    let Some(mut matmul) = site.producer(x).and_then(|(position, _)| MatmulNode::at(site, position)) else {
        return Ok(None);
    };
    if !has_at_most_adapters(&matmul.op) || matmul.op.kind != Kind::Activation {
        return Ok(None);
    }
    matmul.op.epilogue.self_gate = Some(activation);
    let fused = site.replacement(ops::MATMUL, &matmul.inputs.into_list(), matmul.op, &gated.outputs)?;
    Ok(site.rewrite(vec![fused], [matmul.position]))
}

/// Matmuls of one input, such as the query, key and value projections, become one, and each result a slice of it.
fn merge(site: &mut Site) -> Result<Option<Rewrite>> {
    let Some(first) = MatmulNode::at(site, site.position()) else { return Ok(None) };
    let is_aligned = |other: &MatmulNode| other.op.weight.rows.is_multiple_of(MERGED_ROW_ALIGNMENT);
    let can_merge = |other: &MatmulNode| {
        other.op.stack == Stack::One
            && (other.op.kind == Kind::Exact || is_aligned(other))
            && can_share_weight(site.module, &first.op, &other.op)
    };
    let later_readers = site.readers(first.inputs.x).iter().filter(|&&position| position >= first.position);
    let mut siblings: Vec<_> =
        later_readers.filter_map(|&position| MatmulNode::at(site, position)).filter(can_merge).collect();
    if siblings.iter().any(|sibling| sibling.op.epilogue.adapters.is_some()) {
        siblings.retain(is_aligned);
        siblings.truncate(AdapterFactors::MAX_PARTS);
    }
    if siblings.len() < 2 || siblings[0].position != first.position {
        return Ok(None);
    }

    let (matmul, inputs) = merged(site, &siblings, None)?;
    let mut nodes = vec![site.module.node(ops::MATMUL, inputs, matmul)?];
    let whole = nodes[0].outputs[0];
    let mut start = 0;
    for sibling in &siblings {
        let end = start + sibling.op.weight.rows;
        nodes.push(site.replacement(ops::SLICE, &[whole], start..end, &[sibling.result])?);
        start = end;
    }
    Ok(site.rewrite(nodes, siblings[1..].iter().map(|sibling| sibling.position)))
}

/// A matmul and the sum that takes its result become one op.
fn residual(site: &mut Site) -> Result<Option<Rewrite>> {
    let add = site.node().clone();
    let Some(&factor) = add.attrs(ops::ADD) else { return Ok(None) };
    let Some(mut matmul) = MatmulNode::sole_producer(site, add.inputs[1]) else { return Ok(None) };
    if matmul.op.stack != Stack::One || matmul.op.epilogue.residual.is_some() || matmul.op.has_split_norm() {
        return Ok(None);
    }
    matmul.op.epilogue.residual = Some(factor);
    matmul.inputs.residual = Some(add.inputs[0]);
    let fused = site.replacement(ops::MATMUL, &matmul.inputs.into_list(), matmul.op, &add.outputs)?;
    Ok(site.rewrite(vec![fused], [matmul.position]))
}

/// A norm and the one matmul that reads it become one op.
fn norm(site: &mut Site) -> Result<Option<Rewrite>> {
    let Some(mut matmul) = MatmulNode::at(site, site.position()) else { return Ok(None) };
    if matmul.op.stack != Stack::One || matmul.op.prologue.is_some() || matmul.op.has_split_norm() {
        return Ok(None);
    }
    let Some((position, source)) = site.sole_producer(matmul.inputs.x) else { return Ok(None) };
    let Some(&norm) = source.attrs(ops::RMS_NORM) else { return Ok(None) };
    if norm.gain.rows != matmul.op.weight.cols {
        return Ok(None);
    }
    matmul.op.prologue = Some(Prologue::RmsNorm(norm));
    matmul.inputs.x = source.inputs[0];
    let fused = site.replacement(ops::MATMUL, &matmul.inputs.into_list(), matmul.op, &[matmul.result])?;
    Ok(site.rewrite(vec![fused], [position]))
}

/// Whether it is plain, or would be but for adapters that have not been merged with any others.
fn has_at_most_adapters(matmul: &Matmul) -> bool {
    let others = Epilogue { adapters: None, ..matmul.epilogue };
    Matmul { epilogue: others, ..*matmul }.is_plain()
        && matmul.epilogue.adapters.is_none_or(|factors| factors.parts() == 1)
}

/// Whether the rows of two matmuls can stand in one weight.
fn can_share_weight(module: &Module, a: &Matmul, b: &Matmul) -> bool {
    let layout = |param| module.weight(param).ok().map(|weight| (weight.format, weight.cols));
    has_at_most_adapters(a)
        && has_at_most_adapters(b)
        && a.stack == b.stack
        && a.kind == b.kind
        && layout(a.weight) == layout(b.weight)
        && a.bias.map(layout) == b.bias.map(layout)
}

/// One matmul with the rows of all the parts, end to end or interleaved `run` at a time, and its inputs.
fn merged(site: &mut Site, parts: &[MatmulNode], run: Option<usize>) -> Result<(Matmul, Vec<Value>)> {
    let weight = site.merge_weights(parts.iter().map(|part| part.op.weight).collect(), run)?;
    let biases: Option<Vec<_>> = parts.iter().map(|part| part.op.bias).collect();
    let bias = biases.map(|biases| site.merge_weights(biases, run)).transpose()?;
    let adapters = site.merge_factors(weight, &Vec::from_iter(parts.iter().map(|part| part.op)), run)?;
    let adapter_ids = parts.iter().find_map(|part| part.inputs.adapter_ids);
    let epilogue = Epilogue { adapters, ..Epilogue::default() };
    let inputs = MatmulInputs { adapter_ids, ..parts[0].inputs };
    Ok((Matmul { weight, bias, epilogue, ..parts[0].op }, inputs.into_list()))
}
