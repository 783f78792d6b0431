//! Copies the ops that only the families with sparse attention have.

use anyhow::Result;
use celer_core::ops::{self, GroupKeys, Indexer, SparseAttention, StreamWeights};
use celer_core::{Node, Value};

use super::{LONGEST_WINDOW, Rebuilder};

/// More groups than the scripts' sequences have. Rounding could flip a real choice.
const ALL_GROUPS: usize = 2048;

impl Rebuilder<'_> {
    /// It gives `None` for any other op.
    pub(super) fn copy_sparse(&mut self, node: &Node, inputs: &[Value]) -> Result<Option<Value>> {
        let output = if let Some(&op) = node.attrs(ops::SPARSE_ATTENTION) {
            let keys = match op.keys {
                GroupKeys::Pooled { window } => GroupKeys::Pooled { window: window.min(LONGEST_WINDOW) },
                GroupKeys::Tokens => GroupKeys::Tokens,
            };
            let op = SparseAttention { attention: self.attention(op.attention)?, keys, ..op };
            self.b.graph.op(ops::SPARSE_ATTENTION, inputs, op)
        } else if let Some(&op) = node.attrs(ops::INDEXER) {
            let op = Indexer { cache: self.cache_like(op.cache)?, top_k: ALL_GROUPS, ..op };
            self.b.graph.op(ops::INDEXER, inputs, op)
        } else if let Some(op) = node.attrs(ops::POOL_GROUPS) {
            let op = self.b.pooling(self.width(inputs[0]), op.period, op.overlaps, op.gate_bias.is_some());
            self.b.graph.op(ops::POOL_GROUPS, inputs, op)
        } else if let Some(op) = node.attrs(ops::NGRAM_IDS) {
            self.b.ngram_ids(op.multipliers.len(), op.heads.len())
        } else if let Some(&op) = node.attrs(ops::STREAM_WEIGHTS) {
            let (scales, bias) = (self.b.vector(op.scales.rows, 0.5), self.b.vector(op.bias.rows, 0.5));
            self.b.graph.op(ops::STREAM_WEIGHTS, inputs, StreamWeights { scales, bias, ..op })
        } else if node.op == ops::MIX_STREAMS.name {
            self.b.graph.op(ops::MIX_STREAMS, inputs, ())
        } else {
            return Ok(None);
        };
        output.map(Some)
    }
}
