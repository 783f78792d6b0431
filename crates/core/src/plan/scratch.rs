//! Places every value in one scratch buffer, reusing the space of those that are no longer needed.

use std::collections::HashMap;
use std::ops::Range;

use crate::{DType, Graph, Kind, Limits, Rows, Value, ops};

/// Every value starts at a multiple of this many bytes.
const VALUE_ALIGNMENT: usize = 256;
/// Every row starts at a multiple of this many elements from its value's start, so wide loads are aligned.
const ROW_ALIGNMENT: usize = 16;

/// Where a value lies in scratch memory. A slice shares its source's rows, so it may start at any element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    /// Bytes from the buffer's start.
    pub offset: usize,
    /// Elements from one row to the next.
    pub stride: usize,
    pub width: usize,
    pub dtype: DType,
    pub rows: Rows,
}

/// Each value's view, and the buffer's size.
pub(super) fn lay_out(
    graph: &Graph,
    logits: Value,
    activation: DType,
    limits: &Limits,
) -> (HashMap<Value, View>, usize) {
    let last_use = last_uses(graph, logits);
    let mut views = HashMap::<Value, View>::new();
    // Sorted by offset, each with the index of the last node that needs it.
    let mut live = Vec::<(Range<usize>, usize)>::new();
    let mut total = 0;
    for (index, node) in graph.nodes.iter().enumerate() {
        if let Some(cols) = node.attrs(ops::SLICE) {
            let source = views[&node.inputs[0]];
            let offset = source.offset + cols.start * source.dtype.bytes();
            views.insert(node.outputs[0], View { offset, width: cols.len(), ..source });
            continue;
        }
        live.retain(|&(_, until)| until >= index);
        for &value in &node.outputs {
            let shape = graph.shape(value);
            let dtype = match shape.kind {
                Kind::Activation => activation,
                Kind::Exact => DType::F32,
                Kind::Index => DType::U32,
            };
            let rows = if shape.rows == Rows::Tokens { limits.rows } else { limits.outputs };
            let stride = shape.width.next_multiple_of(ROW_ALIGNMENT);
            let bytes = (rows * stride * dtype.bytes()).next_multiple_of(VALUE_ALIGNMENT);
            let (place, offset) = first_gap(&live, bytes);
            live.insert(place, (offset..offset + bytes, last_use.get(&value).copied().unwrap_or(index)));
            total = total.max(offset + bytes);
            views.insert(value, View { offset, stride, width: shape.width, dtype, rows: shape.rows });
        }
    }
    (views, total)
}

/// The index of the last node that reads each value, directly or through a slice.
fn last_uses(graph: &Graph, logits: Value) -> HashMap<Value, usize> {
    let mut last = HashMap::from([(logits, usize::MAX)]);
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        let through_slice = node.attrs(ops::SLICE).and_then(|_| last.get(&node.outputs[0]).copied());
        for &input in &node.inputs {
            let until = last.entry(input).or_default();
            *until = through_slice.unwrap_or(index).max(*until);
        }
    }
    last
}

/// The place in `live` and the offset of the lowest gap that holds `bytes`.
fn first_gap(live: &[(Range<usize>, usize)], bytes: usize) -> (usize, usize) {
    let mut offset = 0;
    for (place, (taken, _)) in live.iter().enumerate() {
        if taken.start >= offset + bytes {
            return (place, offset);
        }
        offset = taken.end;
    }
    (live.len(), offset)
}
