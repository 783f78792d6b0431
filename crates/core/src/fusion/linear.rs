//! Rules that merge projections and fold their neighbours into them.

use anyhow::Result;

use crate::ops::{self, ExpertLinear, FusedLinear, GATE_RUN, GatedExpertLinear, Linear};
use crate::{FusionRule, Graph, Kind, Node, Rewrite, Site};

inventory::submit!(FusionRule { name: "gate_into_linear", priority: 40, switch: None, propose: gate });
inventory::submit!(FusionRule { name: "merge_projections", priority: 30, switch: None, propose: merge });
inventory::submit!(FusionRule {
    name: "residual_into_linear",
    priority: 20,
    switch: None,
    propose: residual
});
inventory::submit!(FusionRule { name: "norm_into_linear", priority: 10, switch: None, propose: norm });

/// Two projections of one input and the gating of their results become one op, with or without experts.
fn gate(site: &mut Site) -> Result<Option<Rewrite>> {
    let found = (|| {
        let activation = *site.node().attrs(ops::GATED)?;
        let (gate_at, gate) = site.sole_producer(site.node().inputs[0])?;
        let (up_at, up) = site.sole_producer(site.node().inputs[1])?;
        let stack = |node: &Node| match node.attrs(ops::EXPERT_LINEAR) {
            Some(op) => Some((op.linear, Some(op.experts))),
            None => node.attrs(ops::LINEAR).map(|&linear| (linear, None)),
        };
        let ((a, experts), (b, _)) = (stack(gate)?, stack(up)?);
        let rows = a.weight.rows / experts.unwrap_or(1);
        let twins = gate.inputs == up.inputs && a.weight.rows == b.weight.rows && alike(site.graph, &a, &b);
        (twins && a.kind == Kind::Activation && rows.is_multiple_of(GATE_RUN))
            .then(|| (vec![gate_at, up_at], gate.inputs.clone(), [a, b], experts, activation))
    })();
    let Some((remove, inputs, parts, experts, activation)) = found else { return Ok(None) };
    let linear = merged(site, &parts, Some(GATE_RUN))?;
    let outputs = site.node().outputs.clone();
    let fused = if let Some(experts) = experts {
        let attrs = GatedExpertLinear { experts: ExpertLinear { linear, experts }, gate: activation };
        site.replacement(ops::GATED_EXPERT_LINEAR, &inputs, attrs, &outputs)?
    } else {
        let attrs = FusedLinear { gate: Some(activation), ..linear.into() };
        site.replacement(ops::FUSED_LINEAR, &inputs, attrs, &outputs)?
    };
    Ok(site.rewrite(vec![fused], remove))
}

/// Projections of one input become one, and each result a slice of it.
fn merge(site: &mut Site) -> Result<Option<Rewrite>> {
    /// Keeps every slice aligned for wide loads.
    const WHOLE_ROWS: usize = 16;
    let Some(first) = site.node().attrs(ops::LINEAR) else { return Ok(None) };
    let input = site.node().inputs[0];
    let siblings = site.readers(input).iter().filter_map(|&at| {
        let node = site.node_at(at).filter(|_| at >= site.position())?;
        let linear =
            node.attrs(ops::LINEAR).filter(|linear| linear.weight.rows.is_multiple_of(WHOLE_ROWS))?;
        alike(site.graph, first, linear).then_some((at, *linear, node.outputs[0]))
    });
    let siblings: Vec<_> = siblings.collect();
    if siblings.len() < 2 || siblings[0].0 != site.position() {
        return Ok(None);
    }
    let parts: Vec<_> = siblings.iter().map(|&(_, linear, _)| linear).collect();
    let linear = merged(site, &parts, None)?;
    let mut add = vec![site.graph.node(ops::LINEAR, [input], linear)?];
    let mut start = 0;
    for &(_, part, output) in &siblings {
        let cols = start..start + part.weight.rows;
        start = cols.end;
        add.push(site.replacement(ops::SLICE, &add[0].outputs, cols, &[output])?);
    }
    Ok(site.rewrite(add, siblings[1..].iter().map(|&(at, ..)| at)))
}

/// A projection and the sum that takes its result become one op.
fn residual(site: &mut Site) -> Result<Option<Rewrite>> {
    let found = (|| {
        let factor = *site.node().attrs(ops::ADD)?;
        let (at, node) = site.sole_producer(site.node().inputs[1])?;
        let linear = as_fused(node).filter(|linear| linear.residual.is_none())?;
        Some((at, [node.inputs[0], site.node().inputs[0]], FusedLinear { residual: Some(factor), ..linear }))
    })();
    let Some((at, inputs, attrs)) = found else { return Ok(None) };
    let outputs = site.node().outputs.clone();
    let fused = site.replacement(ops::FUSED_LINEAR, &inputs, attrs, &outputs)?;
    Ok(site.rewrite(vec![fused], [at]))
}

/// A norm and the one projection that reads it become one op.
fn norm(site: &mut Site) -> Result<Option<Rewrite>> {
    let mut node = site.node().clone();
    let found = (|| {
        let linear = as_fused(&node).filter(|linear| linear.norm.is_none())?;
        let (at, source) = site.sole_producer(node.inputs[0])?;
        let norm = source.attrs(ops::RMS_NORM).filter(|norm| norm.gain.rows == linear.linear.weight.cols)?;
        Some((at, source.inputs[0], FusedLinear { norm: Some(*norm), ..linear }))
    })();
    let Some((at, input, attrs)) = found else { return Ok(None) };
    node.inputs[0] = input;
    let fused = site.replacement(ops::FUSED_LINEAR, &node.inputs, attrs, &node.outputs)?;
    Ok(site.rewrite(vec![fused], [at]))
}

fn as_fused(node: &Node) -> Option<FusedLinear> {
    node.attrs(ops::FUSED_LINEAR).copied().or_else(|| node.attrs(ops::LINEAR).map(|&linear| linear.into()))
}

/// Whether two projections' rows can stand in one matrix.
fn alike(graph: &Graph, a: &Linear, b: &Linear) -> bool {
    let layout = |param| graph.weight(param).ok().map(|weight| (weight.format, weight.cols));
    a.kind == b.kind && layout(a.weight) == layout(b.weight) && a.bias.map(layout) == b.bias.map(layout)
}

fn merged(site: &mut Site, parts: &[Linear], run: Option<usize>) -> Result<Linear> {
    let weight = site.merge_weights(parts.iter().map(|part| part.weight).collect(), run)?;
    let biases: Option<Vec<_>> = parts.iter().map(|part| part.bias).collect();
    let bias = biases.map(|biases| site.merge_weights(biases, run)).transpose()?;
    Ok(Linear { weight, bias, kind: parts[0].kind })
}
