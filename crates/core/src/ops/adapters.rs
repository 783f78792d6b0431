//! The ops with which each row of a step goes through an adapter of its own.
//!
//! A row's [adapter id](crate::Derived::AdapterIds) chooses its factors from two
//! [stacks](super::Stack::PerAdapter), and [`ADAPT`] adds what they give to the base model's result:
//!
//! ```text
//!   x --+--> matmul by the base weight ---------------> adapt --> y
//!       +--> matmul by `down` --> matmul by `up` -------^
//! ```
//!
//! Punica batches adapters in the same way: <https://arxiv.org/abs/2310.18547>

use anyhow::{Result, bail, ensure};

use super::{expect_alike, expect_width, inputs};
use crate::{Kind, Op, Param, Shape};

/// The adapter id of a row that has no adapter.
pub const NO_ADAPTER: u32 = 0;

/// The id of the adapter that a [span](crate::Span::adapter) names, which is its place in a stack of factors.
pub fn adapter_id(adapter: Option<usize>) -> u32 {
    adapter.map_or(NO_ADAPTER, |place| place as u32 + 1)
}

/// `[base, other, adapter_ids]`: `base`, as the row's adapter changes it. The result has the precision of `base`.
pub const ADAPT: Op<Adapt> = Op {
    name: "adapt",
    shapes: |_, shapes| {
        let [base, other, ids] = inputs(shapes)?;
        expect_width("the second input", other.width, base.width)?;
        ensure!(ids.kind == Kind::Index && ids.width == 1, "the third input must be the rows' adapters");
        Ok(vec![base])
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Adapt {
    /// `other` is added in every row that has an adapter.
    Add,
    /// `other` is taken instead in the rows that have this adapter id.
    ReplaceFor(u32),
}

/// `[adapter_ids]` or `[adapter_ids, expert_ids]`: a row's places in a stack that has this many matrices for each
/// adapter. They are those of the row's experts, or else all of its adapter's, as for heads.
pub const ADAPTER_MATRICES: Op<usize> = Op {
    name: "adapter_matrices",
    shapes: |&each, shapes| {
        expect_alike(shapes)?;
        match *shapes {
            [ids @ Shape { kind: Kind::Index, width: 1, .. }] => Ok(vec![ids.with(each, Kind::Index)]),
            [Shape { kind: Kind::Index, width: 1, .. }, experts @ Shape { kind: Kind::Index, .. }] => {
                Ok(vec![experts])
            }
            _ => bail!("it takes the rows' adapters, and perhaps their experts"),
        }
    },
};

/// The two stacks of factors, once they are in a matmul's [epilogue](super::Epilogue::adapters).
///
/// A merged weight has several parts, such as queries, keys and values, and each part has factors of its own. All have
/// one rank. So one adapter's factors are:
///
/// ```text
///           the input's columns                    rank
///          +-------------------+                  +----+
///   down   | part 0: rank rows |            up    |    |  a row for each row of the weight,
///          | part 1: rank rows |                  |    |  which takes the results of its own part
///          +-------------------+                  +----+
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdapterFactors {
    /// The matrices in each stack. The first stands for [no adapter](NO_ADAPTER), and is never used.
    pub count: usize,
    pub down: Param,
    pub up: Param,
    /// The weight's rows in each part, and then zeros. The parts follow each other, except that a gated weight
    /// [alternates](super::GATE_RUN) its two.
    pub part_rows: [usize; Self::MAX_PARTS],
}

impl AdapterFactors {
    pub const MAX_PARTS: usize = 4;

    pub fn rank(&self) -> usize {
        self.up.cols
    }

    pub fn parts(&self) -> usize {
        self.part_rows.iter().filter(|&&rows| rows > 0).count()
    }

    pub(super) fn check(&self, weight: Param) -> Result<()> {
        let fits = (self.down.rows, self.down.cols) == (self.count * self.parts() * self.rank(), weight.cols)
            && self.up.rows == self.count * weight.rows
            && self.part_rows.iter().sum::<usize>() == weight.rows;
        ensure!(fits, "the adapters' factors don't fit the weight");
        Ok(())
    }
}
