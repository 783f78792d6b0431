//! Projections, declared by their module's name.

use std::ops::Range;

use anyhow::Result;
use celer_core::ops::{self, Matmul};
use celer_core::{Declared, Graph, Kind, Role, Value, Weights};

/// Projects `x` to `rows` values through the module's `weight`, and its `bias` if it has one.
pub fn linear(g: &mut Graph, x: Value, module: Weights, rows: usize, bias: bool) -> Result<Value> {
    project(g, x, module, rows, bias, |whole| whole)
}

/// Like [`linear`], for a module with several projections. It uses the rows at `pick` in every `period`.
/// The planner merges the parts again, in whatever order suits the kernels.
pub fn linear_part(
    g: &mut Graph,
    x: Value,
    module: Weights,
    rows: usize,
    bias: bool,
    (pick, period): (Range<usize>, usize),
) -> Result<Value> {
    project(g, x, module, rows, bias, |whole| whole.part(pick.clone(), period))
}

/// The last projection of a classifier that has one label. It is never quantized, and its result is exact.
pub fn score(g: &mut Graph, x: Value, module: Weights, bias: bool) -> Result<Value> {
    let weight = g.declare(module.matrix(1, g.shape(x).width).with_role(Role::Small));
    let bias = bias.then(|| g.declare(module.at("bias").vector(1)));
    g.op(ops::MATMUL, [x], Matmul { bias, kind: Kind::Exact, ..Matmul::new(weight) })
}

fn project(
    g: &mut Graph,
    x: Value,
    module: Weights,
    rows: usize,
    bias: bool,
    part: impl Fn(Declared) -> Declared,
) -> Result<Value> {
    let weight = g.declare(part(module.matrix(rows, g.shape(x).width)));
    let bias = bias.then(|| g.declare(part(module.at("bias").vector(rows))));
    g.op(ops::MATMUL, [x], Matmul { bias, ..Matmul::new(weight) })
}

/// Cuts a projection's result into parts of these widths.
pub(crate) fn split<const N: usize>(g: &mut Graph, x: Value, widths: [usize; N]) -> Result<[Value; N]> {
    let mut parts = [x; N];
    let mut start = 0;
    for (part, width) in parts.iter_mut().zip(widths) {
        *part = g.op(ops::SLICE, [x], start..start + width)?;
        start += width;
    }
    Ok(parts)
}

/// `count` copies of `x`, side by side.
pub fn repeat(g: &mut Graph, x: Value, count: usize) -> Result<Value> {
    (1..count).try_fold(x, |copies, _| g.op(ops::CONCAT, [copies, x], 1))
}
