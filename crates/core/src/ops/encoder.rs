//! The ops that read all the rows of a span, so that each span must be a whole text.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::{count_of, expect_width, inputs};
use crate::{Kind, Module, Op, Param, Rows, Shape};

/// `[q, k, v]`: attention in which a row sees the rows of its own span, before it and after it. There is no cache.
/// Neighbouring query heads share a head of the keys and values.
pub const BIDIRECTIONAL_ATTENTION: Op<BidirectionalAttention> = Op {
    name: "bidirectional_attention",
    shapes: |attention, shapes| {
        let [q, k, v] = inputs(shapes)?;
        let heads = count_of("the head size", attention.head_dim, q.width)?;
        let kv_heads = count_of("the head size", attention.head_dim, k.width)?;
        count_of("the number of key heads", kv_heads, heads)?;
        expect_width("the value", v.width, k.width)?;
        if let Some(RelativeBias { table, buckets }) = &attention.bias {
            expect_width("the table of biases", table.cols, heads)?;
            let is_sound = buckets.len() % 2 == 1 && buckets.iter().all(|&bucket| bucket < table.rows);
            ensure!(is_sound, "the buckets must be rows of the table, with as many on each side of zero");
        }
        Ok(vec![q.with(q.width, Kind::Activation)])
    },
};

#[derive(Clone, Debug, PartialEq)]
pub struct BidirectionalAttention {
    pub head_dim: usize,
    /// Multiplies each `q · k`.
    pub scale: f32,
    /// A query sees the keys up to and including this far from it, on each side.
    pub radius: Option<usize>,
    pub bias: Option<RelativeBias>,
}

/// A learned term of each score, which depends on the head and on how far the key lies after the query, as in
/// [T5](https://arxiv.org/abs/1910.10683).
#[derive(Clone, Debug, PartialEq)]
pub struct RelativeBias {
    /// A row for each bucket, and a column for each head.
    pub table: Param,
    /// The bucket of each distance from `-reach` to `reach`. A greater distance has that of the nearest end.
    pub buckets: Arc<[usize]>,
}

impl RelativeBias {
    pub fn reach(&self) -> usize {
        self.buckets.len() / 2
    }

    /// For each head in turn, its bias at each distance from `-reach` to `reach`.
    pub fn by_distance(&self, module: &Module) -> Result<Vec<f32>> {
        let (table, heads) = (module.weight(self.table)?.to_f32()?, self.table.cols);
        let places = (0..heads).flat_map(|head| self.buckets.iter().map(move |bucket| bucket * heads + head));
        Ok(places.map(|place| table[place]).collect())
    }
}

/// `[x, shares]`: for each selected row, one row that stands for all the rows of its span. `shares` has a number for
/// each of those, and a row whose share is zero is left out.
pub const POOL: Op<Reduction> = Op {
    name: "pool",
    shapes: |_, shapes| {
        let [x, shares] = inputs(shapes)?;
        ensure!(x.rows == Rows::Tokens, "the rows are already selected");
        ensure!((shares.width, shares.kind) == (1, Kind::Exact), "the shares must be one exact value a row");
        Ok(vec![Shape { rows: Rows::Outputs, width: x.width, kind: Kind::Exact }])
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    /// The sum of the rows, each times its share.
    WeightedSum,
    /// The greatest element of each column.
    Max,
}
