//! Moves the path through a row's adapter into the matmul that it changes, where the other rules can see past it.

use anyhow::Result;

use super::matmul::MatmulNode;
use crate::ops::{self, Adapt, AdapterFactors, Matmul, Stack};
use crate::{DType, Format, FusionRule, Module, Rewrite, Site, Weight};

// It runs before the rules that merge matmuls and fill their epilogues.
inventory::submit!(FusionRule { name: "adapters_into_matmul", priority: 50, switch: None, propose });

/// The three matmuls that end in an [`ADAPT`](ops::ADAPT).
struct AdaptedMatmul {
    base: MatmulNode,
    down: MatmulNode,
    up: MatmulNode,
}

impl AdaptedMatmul {
    fn find(site: &Site) -> Option<Self> {
        site.node().attrs(ops::ADAPT).filter(|&&how| how == Adapt::Add)?;
        let &[result, change, ids] = &site.node().inputs[..] else { return None };
        let base = MatmulNode::sole_producer(site, result)?;
        let up = MatmulNode::sole_producer(site, change)?;
        let down = MatmulNode::sole_producer(site, up.inputs.x)?;

        let is_factor = |MatmulNode { op, inputs, .. }: &MatmulNode| {
            matches!(op.stack, Stack::PerAdapter(_))
                && op.is_plain()
                && op.bias.is_none()
                && inputs.expert_ids == Some(ids)
        };
        let is_single = base.op.stack == Stack::One && base.op.is_plain();
        let fits = is_single && is_factor(&down) && is_factor(&up) && down.inputs.x == base.inputs.x;
        (fits && site.is_graph_input(ids)).then_some(Self { base, down, up })
    }
}

fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let Some(AdaptedMatmul { mut base, down, up }) = AdaptedMatmul::find(site) else { return Ok(None) };
    base.op.epilogue.adapters = Some(AdapterFactors {
        count: up.op.stack.matrices(),
        down: down.op.weight,
        up: up.op.weight,
        part_rows: part_rows(&[base.op]),
    });
    base.inputs.adapter_ids = up.inputs.expert_ids;
    let outputs = site.node().outputs.clone();
    let fused = site.replacement(ops::MATMUL, &base.inputs.into_list(), base.op, &outputs)?;
    Ok(site.rewrite(vec![fused], [base.position, down.position, up.position]))
}

fn part_rows(parts: &[Matmul]) -> [usize; AdapterFactors::MAX_PARTS] {
    std::array::from_fn(|part| parts.get(part).map_or(0, |matmul| matmul.weight.rows))
}

/// The factors for a weight that has the rows of all these parts, end to end or interleaved `run` at a time. A part
/// that no adapter changes gets zeros.
pub(super) fn merged_factors(
    module: &mut Module,
    parts: &[Matmul],
    run: Option<usize>,
) -> Result<Option<AdapterFactors>> {
    let adapted = Vec::from_iter(parts.iter().filter_map(|part| part.epilogue.adapters));
    let Some(widest) = adapted.iter().max_by_key(|factors| factors.rank()) else { return Ok(None) };
    let (count, rank) = (widest.count, widest.rank());
    let mut dtype = DType::Bf16;
    for factor in adapted.iter().flat_map(|factors| [factors.down, factors.up]) {
        if module.weight(factor)?.format != Format::Dense(DType::Bf16) {
            dtype = DType::F32;
        }
    }

    let (mut downs, mut ups) = (Vec::new(), Vec::new());
    for Matmul { weight, epilogue, .. } in parts {
        let Some(factors) = epilogue.adapters else {
            downs.push(Weight::zeros(count * rank, weight.cols, dtype));
            ups.push(Weight::zeros(count * weight.rows, rank, dtype));
            continue;
        };
        downs.push(module.weight(factors.down)?.clone().padded(count, [rank, weight.cols], dtype));
        ups.push(module.weight(factors.up)?.clone().padded(count, [weight.rows, rank], dtype));
    }
    let up = match run {
        Some(run) => Weight::interleave(ups, run)?,
        None => joined_by_matrix(&ups, count)?,
    };
    let down = joined_by_matrix(&downs, count)?;
    let (down, up) = (module.add_weight(down), module.add_weight(up));
    Ok(Some(AdapterFactors { count, down, up, part_rows: part_rows(parts) }))
}

/// One stack of `count` matrices, each of which has the rows of that matrix in all the `stacks`.
fn joined_by_matrix(stacks: &[Weight], count: usize) -> Result<Weight> {
    let mut pieces = Vec::new();
    for matrix in 0..count {
        for stack in stacks {
            let height = stack.rows / count;
            pieces.push(stack.clone().pick_rows(matrix * height..(matrix + 1) * height, stack.rows)?);
        }
    }
    Weight::concat(pieces)
}
