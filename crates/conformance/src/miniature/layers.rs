//! Which of a model's nodes its miniature keeps: all but the residual branches that only repeat earlier ones.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use celer_core::ops::{self, Route};
use celer_core::{Module, Node, Value};

use super::matrix_of;

pub(super) enum Part<'a> {
    Kept(&'a [Node]),
    /// A residual branch. Without it, the stream's `output` is its `input`.
    LeftOut {
        input: Value,
        output: Value,
    },
}

pub(super) struct Selection<'a> {
    pub(super) parts: Vec<Part<'a>>,
    /// One for each node that is kept.
    pub(super) signatures: Vec<String>,
}

impl<'a> Selection<'a> {
    pub(super) fn of(model: &'a Module, result: Value) -> Result<Self> {
        let mut selection = Self { parts: Vec::new(), signatures: Vec::new() };
        let sections = sections(model, result);
        for (index, section) in sections.iter().enumerate() {
            let Section { nodes, output, .. } = *section;
            let signatures = nodes.iter().map(|node| signature(model, node)).collect::<Result<Vec<_>>>()?;
            let repeats = signatures.iter().all(|signature| selection.signatures.contains(signature));
            // Fusion rules reach from one branch into the next, so the last of a run has kernels of its own.
            let ends_run = sections.get(index + 1).is_none_or(|next| next.residual.is_none());
            match section.residual {
                Some(input) if repeats && !ends_run => {
                    selection.parts.push(Part::LeftOut { input, output });
                }
                _ => {
                    selection.parts.push(Part::Kept(nodes));
                    selection.signatures.extend(signatures);
                }
            }
        }
        Ok(selection)
    }
}

/// The nodes between two places at which only one value lives on, as the residual stream does.
struct Section<'a> {
    nodes: &'a [Node],
    output: Value,
    /// Its input, if it is a residual branch, which ends by adding to that or by scaling it.
    residual: Option<Value>,
}

fn sections(model: &Module, result: Value) -> Vec<Section<'_>> {
    let mut last_reader = HashMap::new();
    for (index, node) in model.main().nodes.iter().enumerate() {
        last_reader.extend(node.inputs.iter().map(|&input| (input, index)));
    }
    // A value that each layer takes a slice of would otherwise make all the layers one section.
    for value in side_inputs(model) {
        last_reader.remove(&value);
    }
    last_reader.insert(result, model.main().nodes.len());

    let (mut sections, mut start, mut live) = (Vec::new(), 0, HashSet::new());
    for (index, node) in model.main().nodes.iter().enumerate() {
        live.extend(node.outputs.iter().copied());
        live.retain(|value| last_reader.get(value).is_some_and(|&reader| reader > index));
        if let (1, Some(&output)) = (live.len(), live.iter().next()) {
            let input = sections.last().map(|before: &Section| before.output);
            let nodes = &model.main().nodes[start..=index];
            let residual = input.filter(|&input| {
                // In a post-norm model, the branch starts by normalising the stream itself.
                let is_normed =
                    nodes[0].op == ops::LAYER_NORM.name && nodes[0].outputs.get(1) == Some(&node.inputs[0]);
                [ops::ADD.name, ops::LEARNED_SCALE.name, ops::MIX_STREAMS.name].contains(&node.op)
                    && (node.inputs[0] == input || is_normed)
            });
            sections.push(Section { nodes, output, residual });
            start = index + 1;
        }
    }
    sections
}

/// The values of which slices are taken on both sides of an attention.
fn side_inputs(model: &Module) -> HashSet<Value> {
    let (mut sliced, mut sliced_earlier, mut found) = (Vec::new(), HashSet::new(), HashSet::new());
    for node in &model.main().nodes {
        if node.op == ops::ATTENTION.name {
            sliced_earlier.extend(sliced.drain(..));
        } else if node.op == ops::SLICE.name {
            found.extend(sliced_earlier.get(&node.inputs[0]));
            sliced.push(node.inputs[0]);
        }
    }
    found
}

/// All that may decide a node's kernel, without the handles that tell one layer from another.
fn signature(model: &Module, node: &Node) -> Result<String> {
    let shapes = node.inputs.iter().chain(&node.outputs).map(|&value| model.shape(value));
    let shapes: Vec<_> = shapes.collect();
    let attributes = if let Some(matrix) = matrix_of(node) {
        let biased = node.attrs(ops::MATMUL).is_some_and(|matmul| matmul.bias.is_some());
        format!("{:?} bias {biased}", model.weight(matrix)?.format)
    } else if let Some(op) = node.attrs(ops::ATTENTION) {
        let int8 = model.states.int8.contains(&op.cache.index);
        let options = (op.cap.is_some(), op.sinks.is_some(), op.looks_ahead);
        format!("{:?} int8 {int8} {options:?}", op.cache.layout)
    } else if let Some(op) = node.attrs(ops::BIDIRECTIONAL_ATTENTION) {
        format!("{:?}", (op.head_dim, op.radius, op.bias.is_some()))
    } else if let Some(reduction) = node.attrs(ops::POOL) {
        format!("{reduction:?}")
    } else if let Some(op) = node.attrs(ops::ROPE) {
        format!(
            "{:?}",
            (
                op.head_dim,
                op.start,
                op.frequencies.len(),
                op.interleaved,
                op.long_frequencies.is_some(),
                op.axes.is_some()
            )
        )
    } else if let Some(op) = node.attrs(ops::ROUTE) {
        let weights = (op.bias.is_some(), op.expert_scales.is_some());
        format!("{:?} {weights:?}", Route { bias: None, expert_scales: None, ..*op })
    } else if let Some(op) = node.attrs(ops::RMS_NORM) {
        format!("{:?}", (op.gain.rows, op.offset))
    } else if let Some(activation) = node.attrs(ops::GATED) {
        format!("{activation:?}")
    } else if let Some(&how) = node.attrs(ops::ADAPT) {
        format!("adds {}", how == ops::Adapt::Add)
    } else if let Some(op) = node.attrs(ops::SCALE) {
        format!("cap {}", op.cap.is_some())
    } else if let Some(op) = node.attrs(ops::CAUSAL_CONV) {
        format!("{:?}", (op.taps.cols, op.bias.is_some(), op.silu, op.dilation))
    } else if let Some(op) = node.attrs(ops::SPARSE_ATTENTION) {
        format!("{:?}", (op.attention.cache.layout, op.period, op.keys))
    } else if let Some(op) = node.attrs(ops::SELECTIVE_SCAN) {
        format!("{:?}", (op.head_dim, op.state_dim))
    } else if let Some(op) = node.attrs(ops::GROUP_RMS_NORM) {
        format!("{} groups", op.groups)
    } else if let Some(op) = node.attrs(ops::DELTA_RULE) {
        format!("{:?}", (op.key_dim, op.value_dim))
    } else {
        String::new()
    };
    Ok(format!("{} {shapes:?} {attributes}", node.label()))
}
