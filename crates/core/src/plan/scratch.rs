//! Places every value in one scratch buffer, reusing the space of those that are no longer needed.
//!
//! ```text
//! | feature store | a tower's values | outputs that are kept, of every graph | the other values of the running graph |
//! ```
//!
//! Only one graph runs at a time, so they share the last part. A vision tower does not, because the others run between
//! the [parts](crate::Part) of its step.

use std::collections::HashMap;
use std::ops::Range;

use crate::{DType, Kind, Limits, Module, NamedGraph, Rows, Value, ops};

/// Every value starts at a multiple of this many bytes.
const VALUE_ALIGNMENT: usize = 256;
/// Every row starts at a multiple of this many elements from its value's start, so wide loads are aligned.
const ROW_ALIGNMENT: usize = 16;
/// The last use of a value that is read after its graph has run.
const AFTER_THE_GRAPH: usize = usize::MAX;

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

impl View {
    /// Bytes from the buffer's start to a row.
    pub fn row_offset(&self, row: usize) -> usize {
        self.offset + row * self.stride * self.dtype.bytes()
    }

    /// Bytes from the start of a row to the end of the last of `rows` rows.
    pub fn bytes(&self, rows: usize) -> usize {
        match rows {
            0 => 0,
            _ => ((rows - 1) * self.stride + self.width) * self.dtype.bytes(),
        }
    }
}

pub(super) struct ScratchLayout {
    /// Every value but those of the step table has one.
    pub(super) views: HashMap<Value, View>,
    pub(super) features: Vec<View>,
    pub(super) bytes: usize,
}

pub(super) fn lay_out(module: &Module, activation: DType, limits: &Limits) -> ScratchLayout {
    let mut allocator = Allocator {
        module,
        activation,
        limits: limits.clone(),
        views: HashMap::new(),
        live: Vec::new(),
        bytes: 0,
    };
    let features = allocator.place_feature_store();
    if let Some(tower) = module.tower() {
        allocator.limits = module.limits_of(tower, limits);
        allocator.place_graph(tower);
        allocator.limits = limits.clone();
        allocator.live = vec![Allocation { bytes: 0..allocator.bytes, last_use: AFTER_THE_GRAPH }];
    }

    let others = || module.graphs.iter().filter(|graph| !graph.is_tower());
    for graph in others() {
        for port in graph.outputs.iter().filter(|port| port.name != NamedGraph::LOGITS) {
            allocator.place(graph.slice_source(port.value), AFTER_THE_GRAPH);
        }
    }
    let kept = allocator.live.clone();
    for graph in others() {
        allocator.live.clone_from(&kept);
        allocator.place_graph(graph);
    }
    ScratchLayout { views: allocator.views, features, bytes: allocator.bytes }
}

/// A first-fit allocator over the buffer.
struct Allocator<'a> {
    module: &'a Module,
    activation: DType,
    /// Those of the graph that is being placed.
    limits: Limits,
    views: HashMap<Value, View>,
    /// Sorted by offset.
    live: Vec<Allocation>,
    /// The end of the highest allocation so far.
    bytes: usize,
}

#[derive(Clone)]
struct Allocation {
    bytes: Range<usize>,
    /// The index of the last node that needs it.
    last_use: usize,
}

impl Allocator<'_> {
    fn place_feature_store(&mut self) -> Vec<View> {
        let Some(vision) = &self.module.vision else { return Vec::new() };
        let level = |&width: &usize| {
            let (stride, dtype) = (width.next_multiple_of(ROW_ALIGNMENT), self.activation);
            let bytes = (vision.feature_rows * stride * dtype.bytes()).next_multiple_of(VALUE_ALIGNMENT);
            View { offset: self.allocate(bytes, AFTER_THE_GRAPH), stride, width, dtype, rows: Rows::Tokens }
        };
        vision.levels.iter().map(level).collect()
    }

    fn place_graph(&mut self, graph: &NamedGraph) {
        let last_uses = last_uses(graph);
        for port in &graph.inputs {
            self.place(port.value, last_uses.get(&port.value).copied().unwrap_or(0));
        }
        for (index, node) in graph.nodes.iter().enumerate() {
            if let Some(cols) = node.attrs(ops::SLICE) {
                let source = self.views[&node.inputs[0]];
                let offset = source.offset + cols.start * source.dtype.bytes();
                self.views.insert(node.outputs[0], View { offset, width: cols.len(), ..source });
                continue;
            }
            self.live.retain(|allocation| allocation.last_use >= index);
            for &value in &node.outputs {
                self.place(value, last_uses.get(&value).copied().unwrap_or(index));
            }
        }
    }

    /// Finds room for a value, unless it has some or needs none.
    fn place(&mut self, value: Value, last_use: usize) {
        if self.views.contains_key(&value) {
            return;
        }
        let shape = self.module.shape(value);
        let dtype = match shape.kind {
            Kind::Activation => self.activation,
            Kind::Exact => DType::F32,
            Kind::Index => DType::U32,
            Kind::TokenId | Kind::Position => return,
        };
        // Kernels read these an element at a time, and padding would be nearly all that a step uploads.
        let is_derived =
            self.module.graphs.iter().flat_map(|graph| &graph.derived).any(|&(other, _)| other == value);
        let stride = if is_derived { shape.width } else { shape.width.next_multiple_of(ROW_ALIGNMENT) };
        let bytes =
            (self.limits.max_rows(shape.rows) * stride * dtype.bytes()).next_multiple_of(VALUE_ALIGNMENT);
        let offset = self.allocate(bytes, last_use);
        self.views.insert(value, View { offset, stride, width: shape.width, dtype, rows: shape.rows });
    }

    /// Takes the lowest gap that holds `bytes`, and gives its offset.
    fn allocate(&mut self, bytes: usize, last_use: usize) -> usize {
        let mut offset = 0;
        let mut index = 0;
        while index < self.live.len() && self.live[index].bytes.start < offset + bytes {
            offset = self.live[index].bytes.end;
            index += 1;
        }
        self.live.insert(index, Allocation { bytes: offset..offset + bytes, last_use });
        self.bytes = self.bytes.max(offset + bytes);
        offset
    }
}

/// The index of the last node that reads each value, directly or through a slice.
fn last_uses(graph: &NamedGraph) -> HashMap<Value, usize> {
    let mut last_uses: HashMap<_, _> =
        graph.outputs.iter().map(|port| (port.value, AFTER_THE_GRAPH)).collect();
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        let mut needed_until = index;
        if node.op == ops::SLICE.name {
            needed_until = last_uses.get(&node.outputs[0]).copied().unwrap_or(index);
        }
        for &input in &node.inputs {
            let last_use = last_uses.entry(input).or_default();
            *last_use = needed_until.max(*last_use);
        }
    }
    last_uses
}
