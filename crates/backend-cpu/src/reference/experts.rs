//! Choosing experts, and adding up their results.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, ExpertGroups, Route, RouteByToken, Scoring};

use super::{NAME, sigmoid, softmax, softplus};
use crate::{Kernel, Loader, provide};

provide!(ops::ROUTE, NAME, route);
provide!(ops::ROUTE_BY_TOKEN, NAME, route_by_token);
provide!(ops::EXPERT_SUM, NAME, expert_sum);

fn route(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::ROUTE)?;
    let bias = loader.optional(op.bias)?;
    let expert_scales = loader.optional(op.expert_scales)?;
    Ok(Box::new(move |step, inputs, outputs| {
        let (ids, shares) = outputs.split_at_mut(1);
        step.each_row(&mut shares[0], |row, shares| {
            // SAFETY: each task takes a different row.
            let ids = unsafe { ids[0].part(row, 0..op.top_k) };
            let ids: &mut [u32] = bytemuck::cast_slice_mut(ids);
            route_row(&op, bias.as_deref(), inputs[0].row(row), ids, shares);
            if let Some(scales) = &expert_scales {
                shares.iter_mut().zip(ids).for_each(|(share, id)| *share *= scales[*id as usize]);
            }
        });
    }))
}

fn route_row(op: &Route, bias: Option<&[f32]>, logits: &[f32], ids: &mut [u32], shares: &mut [f32]) {
    let mut scores = logits.to_vec();
    match op.scoring {
        Scoring::Softmax => softmax(&mut scores),
        Scoring::Sigmoid => scores.iter_mut().for_each(|score| *score = sigmoid(*score)),
        Scoring::SqrtSoftplus => scores.iter_mut().for_each(|score| *score = softplus(*score).sqrt()),
    }
    let mut biased = scores.clone();
    biased.iter_mut().zip(bias.unwrap_or_default()).for_each(|(score, bias)| *score += bias);
    if let Some(ExpertGroups { count, keep }) = op.groups {
        let size = biased.len() / count;
        let worth = |group: &[f32]| best(group, 2).iter().map(|&at| group[at]).sum();
        let kept = best(&biased.chunks(size).map(worth).collect::<Vec<_>>(), keep);
        for (_, group) in biased.chunks_mut(size).enumerate().filter(|(index, _)| !kept.contains(index)) {
            group.fill(f32::NEG_INFINITY);
        }
    }
    let chosen = best(&biased, op.top_k);
    let total =
        if op.normalize { chosen.iter().map(|&id| scores[id]).sum::<f32>() + op.epsilon } else { 1.0 };
    for (slot, &id) in chosen.iter().enumerate() {
        (ids[slot], shares[slot]) = (id as u32, scores[id] / total * op.scale);
    }
}

/// The places of the `count` greatest scores, best first. A tie goes to the lower place.
fn best(scores: &[f32], count: usize) -> Vec<usize> {
    let mut ranked = Vec::with_capacity(count + 1);
    for (at, &score) in scores.iter().enumerate() {
        let beaten = ranked.iter().rev().take_while(|&&other| score > scores[other]).count();
        ranked.insert(ranked.len() - beaten, at);
        ranked.truncate(count);
    }
    ranked
}

fn route_by_token(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::ROUTE_BY_TOKEN)?;
    let (table, top_k) = (op.checked_table(loader.module, call.inputs[0].width)?, op.table.cols);
    Ok(Box::new(move |step, inputs, outputs| {
        for (row, logits) in (0..inputs[0].rows()).map(|row| (row, inputs[0].row(row))) {
            let experts = table[step.token_id(row) as usize * top_k..][..top_k].iter().map(|&id| id as usize);
            let score = |expert: usize| softplus(logits[expert]).sqrt();
            let total = experts.clone().map(score).sum::<f32>() + RouteByToken::EPSILON;
            for (slot, expert) in experts.enumerate() {
                bytemuck::cast_slice_mut::<_, u32>(outputs[0].row(row))[slot] = expert as u32;
                outputs[1].row(row)[slot] = score(expert) / total * op.scale;
            }
        }
    }))
}

fn expert_sum(_: &mut Loader, _: &Call) -> Result<Kernel> {
    Ok(Box::new(|step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            out.fill(0.0);
            for (result, share) in inputs[0].row(row).chunks(out.len()).zip(inputs[1].row(row)) {
                out.iter_mut().zip(result).for_each(|(out, result)| *out += share * result);
            }
        });
    }))
}
