//! Matmuls, for one row or thousands, with or without experts.
//!
//! The inputs are first *staged*: cut into tiles of a few rows, and converted to the form that a [`Method`]
//! multiplies. Each task then takes one strip of the weights through a band of tiles, with the sums in
//! registers. A lane owns one result and adds its columns in order, so results are bit-identical for any
//! height of tile.
//!
//! The tiling follows [Goto and van de Geijn](https://doi.org/10.1145/1356052.1356053), with the weights packed once, at
//! load.

#[cfg(target_arch = "x86_64")]
mod bf16;
mod codes;
mod driver;
mod float;
#[cfg(target_arch = "x86_64")]
mod int16;
mod int8;
mod outliers;
mod rounding;
mod super_blocks;

use anyhow::Result;
use celer_core::{Format, Kind, Precision, Query, ops, require};

use crate::matrix::Layout;
use crate::simd::Simd;

/// Columns that every method takes at a time.
const RUN: usize = 16;

/// The most inputs in a tile, on any instruction set.
const TILE_ROWS: usize = 8;

/// A way to multiply: the form of the staged inputs, and the kernel that reads them.
trait Method<S: Simd>: Send + Sync + 'static {
    /// The most inputs in a tile.
    const HEIGHT: usize = S::TILE_ROWS;

    /// The 32-bit words that one staged input takes.
    fn words(&self) -> usize;

    /// Fills a tile with some inputs.
    fn stage(&self, s: S, inputs: &[&[f32]], tile: &mut [u32]);

    /// Calls a kernel that is compiled for all the instructions of this method.
    #[inline]
    fn run(&self, s: S, kernel: impl FnOnce()) {
        s.run(kernel);
    }

    /// Multiplies a tile of `R` inputs by `P` neighbouring panels, and adds the results to `totals`.
    fn multiply<const P: usize, const R: usize>(
        &self,
        s: S,
        panels: [&[u8]; P],
        tile: &[u32],
        totals: &mut [[S::Floats; P]; R],
    );
}

/// The format of a matmul's weight, provided that the tuned kernels can take it.
fn format_of(query: &Query) -> Result<Format> {
    crate::matmul::supported(query)?;
    let weight = query.module.weight(query.node.expect(ops::MATMUL)?.weight)?;
    let whole =
        matches!(weight.format, Format::Dense(_)) || Layout::new(weight.format, weight.cols).is_unpadded();
    require(whole, "needs groups of a multiple of 32 weights")?;
    Ok(weight.format)
}

/// Declines a node whose inputs must not be rounded.
fn may_round(query: &Query) -> Result<()> {
    /// A projection with no more results than this costs little in f32.
    const NARROW: usize = 512;
    celer_core::require_device(
        query.abilities.precision == Precision::Fast,
        "a device that is set to fast precision",
    )?;
    let shape = query.module.shape(query.node.outputs[0]);
    let router = query.node.expect(ops::MATMUL)?.kind == Kind::Exact && shape.width <= NARROW;
    require(!router, "a router's choices must not hang on rounding")
}
