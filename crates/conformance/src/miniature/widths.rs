//! Which of a model's values its miniature may narrow, and to what.

use std::collections::HashSet;

use anyhow::Result;
use celer_core::ops::{self, Matmul, Stack};
use celer_core::{Format, Module, Node, Value};

use super::matrix_of;

/// Several tiles of any kernel, so that loops and reductions take more than one pass.
const MIN_WIDTH: usize = 256;
/// No kernel asks for a coarser alignment than this.
const ALIGNMENT: usize = 128;

pub(super) struct Widths {
    /// Values whose columns have a structure, such as heads or experts, that kernels are compiled for.
    fixed: HashSet<Value>,
    /// A narrowed width keeps its remainder by this, and so its alignment and whole quantization groups.
    period: usize,
}

impl Widths {
    pub(super) fn of(model: &Module) -> Result<Self> {
        let (mut fixed, mut ties, mut period) = (HashSet::new(), Vec::new(), ALIGNMENT);
        for node in &model.main().nodes {
            match same_widths(model, node) {
                Some(tie) => ties.push(tie),
                None => fixed.extend(node.inputs.iter().chain(&node.outputs)),
            }
            if let Some(matrix) = matrix_of(node)
                && let Format::Quantized(format) = model.weight(matrix)?.format
            {
                period = least_common_multiple(period, format.section());
            }
        }
        // One fixed value fixes all that are tied to it.
        while let Some(index) = ties.iter().position(|tie| tie.iter().any(|value| fixed.contains(value))) {
            fixed.extend(ties.swap_remove(index));
        }
        Ok(Self { fixed, period })
    }

    /// The miniature's width for `value`, or for each expert's part of it, which in the model is `width`.
    pub(super) fn narrowed(&self, value: Value, width: usize) -> usize {
        let narrow = MIN_WIDTH.next_multiple_of(self.period) + width % self.period;
        if self.fixed.contains(&value) { width } else { width.min(narrow) }
    }
}

/// For an op that works at any width, the values that must be narrowed alike. Any other op fixes all of its own.
fn same_widths(model: &Module, node: &Node) -> Option<Vec<Value>> {
    let is = |names: &[&str]| names.contains(&node.op);
    let width = |input: usize| model.shape(node.inputs[input]).width;
    let with_outputs = |inputs: &[Value]| Some([inputs, &node.outputs].concat());
    let has_no_heads = |matmul: &Matmul| !matches!(matmul.stack, Stack::PerHead(_));
    if is(&[ops::EMBED.name]) || node.attrs(ops::MATMUL).is_some_and(has_no_heads) {
        Some(Vec::new())
    } else if is(&[
        ops::ADD.name,
        ops::SCALE.name,
        ops::LEARNED_SCALE.name,
        ops::SELECT_ROWS.name,
        ops::LAYER_NORM.name,
        ops::CLAMP.name,
        ops::SPLICE_FEATURES.name,
    ]) || is(&[ops::GATED.name]) && width(0) == width(1)
        || node.attrs(ops::RMS_NORM).is_some_and(|norm| norm.gain.rows == width(0))
    {
        with_outputs(&node.inputs)
    } else if is(&[ops::GATED.name]) && width(0) == 1 {
        with_outputs(&node.inputs[1..])
    } else if is(&[ops::ADAPT.name]) {
        with_outputs(&node.inputs[..2])
    } else if is(&[ops::EXPERT_SUM.name, ops::PERMUTE.name, ops::POOL.name]) {
        with_outputs(&node.inputs[..1])
    } else {
        None
    }
}

fn least_common_multiple(a: usize, b: usize) -> usize {
    (1..b).map(|times| a * times).find(|multiple| multiple.is_multiple_of(b)).unwrap_or(a * b)
}
