//! The built-in ops: their names, attributes and shape rules.
//!
//! Each op's doc comment lists its inputs in brackets and defines its result. The CPU backend's plain
//! kernels are the reference for all of them.

mod adapters;
mod attention;
mod elementwise;
mod embed;
mod encoder;
mod experts;
mod fused;
mod layout;
mod matmul;
mod recurrent;
mod shortlist;
mod sparse;
mod streams;
mod vision;

use anyhow::{Result, anyhow, bail, ensure};

pub use self::adapters::*;
pub use self::attention::*;
pub use self::elementwise::*;
pub use self::embed::*;
pub use self::encoder::*;
pub use self::experts::*;
pub use self::fused::*;
pub use self::layout::*;
pub use self::matmul::*;
pub use self::recurrent::*;
pub use self::shortlist::*;
pub use self::sparse::*;
pub use self::streams::*;
pub use self::vision::*;
use crate::{Kind, Shape};

/// Exactly `N` input shapes, all with the same rows.
fn inputs<const N: usize>(shapes: &[Shape]) -> Result<[Shape; N]> {
    expect_alike(shapes)?;
    shapes.try_into().map_err(|_| anyhow!("it takes {N} inputs, not {}", shapes.len()))
}

/// Refuses inputs whose rows differ, and token ids or positions where a computed value belongs.
fn expect_alike(shapes: &[Shape]) -> Result<()> {
    ensure!(shapes.windows(2).all(|pair| pair[0].rows == pair[1].rows), "the inputs have different rows");
    let computed = shapes.iter().all(|shape| !shape.kind.is_in_step_table());
    ensure!(computed, "it can't take token ids or positions there");
    Ok(())
}

/// The inputs before the last, which must be the graph's positions.
pub fn before_positions(shapes: &[Shape]) -> Result<&[Shape]> {
    let [others @ .., positions @ Shape { kind: Kind::Position, .. }] = shapes else {
        bail!("its last input must be the graph's positions");
    };
    ensure!(others.iter().all(|shape| shape.rows == positions.rows), "selected rows have no positions");
    Ok(others)
}

fn expect_width(what: &str, found: usize, expected: usize) -> Result<()> {
    ensure!(found == expected, "{what} is {found} wide, not {expected}");
    Ok(())
}

/// How many parts of `part` elements make up `whole`.
fn count_of(what: &str, part: usize, whole: usize) -> Result<usize> {
    ensure!(part > 0 && whole.is_multiple_of(part), "{what} ({part}) does not divide {whole}");
    Ok(whole / part)
}
