//! The ops with which a vision tower starts and ends, and the one that brings its features to the text.

use anyhow::ensure;

use super::{expect_width, inputs};
use crate::{Kind, Op, Rows, Shape};

/// `[words]`: the bytes of each row, from the lowest of a word on, as `(byte - mean) / deviation`. They are red, green
/// and blue in turn.
pub const UNPACK_PIXELS: Op<UnpackPixels> = Op {
    name: "unpack_pixels",
    shapes: |op, shapes| {
        let [words] = inputs(shapes)?;
        ensure!(words.kind == Kind::Index, "its input must be words");
        expect_width("the input", words.width, op.width.div_ceil(size_of::<u32>()))?;
        Ok(vec![words.with(op.width, Kind::Activation)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UnpackPixels {
    /// The bytes in a row.
    pub width: usize,
    pub normalization: Normalization,
}

/// For red, green and blue, on the scale of a byte.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalization {
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
}

/// `[x]`: one row for each group of neighbouring rows. Every span must have whole groups.
pub const MERGE_ROWS: Op<MergeRows> = Op {
    name: "merge_rows",
    shapes: |op, shapes| {
        let [x] = inputs(shapes)?;
        ensure!(x.rows == Rows::Tokens && op.group > 0, "it takes a row for each token");
        let (width, kind) = match op.merging {
            Merging::SideBySide | Merging::Interleaved => (op.group * x.width, x.kind),
            Merging::Mean => (x.width, Kind::Exact),
        };
        Ok(vec![Shape { rows: Rows::groups(op.group), width, kind }])
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MergeRows {
    pub group: usize,
    pub merging: Merging,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merging {
    /// `a0 a1 a2 b0 b1 b2`, which is also called a pixel shuffle.
    SideBySide,
    /// `a0 b0 a1 b1 a2 b2`.
    Interleaved,
    Mean,
}

/// `[x]`: writes each row to this level of the feature store, at the [row](crate::Place::feature_row) that the first
/// token of its group names, if that names one. No output.
pub const STORE_FEATURES: Op<usize> = Op {
    name: "store_features",
    shapes: |_, shapes| {
        let [x] = inputs(shapes)?;
        ensure!(x.rows.group().is_some(), "selected rows have no place in the feature store");
        Ok(Vec::new())
    },
};

/// `[x]`: for a token that names a [row](crate::Place::feature_row) of the feature store, that row, or its sum with
/// `x`. For any other token, `x`.
pub const SPLICE_FEATURES: Op<Splice> = Op {
    name: "splice_features",
    shapes: |_, shapes| {
        let [x] = inputs(shapes)?;
        ensure!(x.rows == Rows::Tokens, "selected rows have no place in the feature store");
        Ok(vec![x.with(x.width, Kind::Exact)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Splice {
    pub level: usize,
    pub adds: bool,
}
