//! Several residual streams side by side, joined by
//! [manifold-constrained hyper-connections](https://arxiv.org/abs/2512.24880).
//!
//! With `n` streams, a block reads a weighted sum of them, as [`EXPERT_SUM`](super::EXPERT_SUM) makes one.

use anyhow::ensure;

use super::{count_of, expect_width, inputs};
use crate::{Kind, Op, Param};

/// `[logits]`: the weights of one block's connections. Each part of the logits is multiplied by its element of `scales`,
/// and has its part of `bias` added. The parts then become:
///
/// ```text
/// n       what the block reads of each stream     sigmoid(x) + eps
/// n       what each stream gets of its result     2 * sigmoid(x)
/// n × n   what stream j gets of stream i          softmax(x) + eps along each row, and then Sinkhorn's iterations
/// ```
///
/// An iteration divides each row and then each column by its sum plus `eps`, but the first leaves the rows alone.
/// With only one scale, there is only the first part.
pub const STREAM_WEIGHTS: Op<StreamWeights> = Op {
    name: "stream_weights",
    shapes: |op, shapes| {
        let [logits] = inputs(shapes)?;
        ensure!([1, 3].contains(&op.scales.rows), "it takes one scale or three");
        ensure!(op.streams <= StreamWeights::MAX_STREAMS, "{} streams are too many", op.streams);
        expect_width("the input", logits.width, op.streams * if op.mixes() { 2 + op.streams } else { 1 })?;
        expect_width("the bias", op.bias.rows, logits.width)?;
        Ok(vec![logits.with(logits.width, Kind::Exact)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StreamWeights {
    pub streams: usize,
    pub scales: Param,
    pub bias: Param,
    pub iterations: usize,
    pub eps: f32,
}

impl StreamWeights {
    /// One GPU thread holds a whole matrix.
    pub const MAX_STREAMS: usize = 8;

    /// Whether it has all three parts.
    pub fn mixes(&self) -> bool {
        self.scales.rows > 1
    }
}

/// `[streams, result, weights]`: each stream's new value, made from a block's result and all the streams. The weights
/// are the last two parts of those of [`STREAM_WEIGHTS`].
pub const MIX_STREAMS: Op<()> = Op {
    name: "mix_streams",
    shapes: |(), shapes| {
        let [streams, result, weights] = inputs(shapes)?;
        let count = count_of("the result's width", result.width, streams.width)?;
        expect_width("the list of weights", weights.width, count * (1 + count))?;
        Ok(vec![streams.with(streams.width, Kind::Exact)])
    },
};
