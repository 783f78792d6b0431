//! The indexer and sparse attention. The entries that they read lie scattered, so each is gathered once and then used
//! for many heads.

use anyhow::Result;
use celer_core::ops::{self, GroupKeys};
use celer_core::{BLOCK_TOKENS, Call};

use super::{NAME, PRIORITY};
use crate::cache::Element;
use crate::cache_type::for_cache;
use crate::reference::sparse::{choose, group_ends, visible_entries};
use crate::reference::{dot, soft_cap, softmax};
use crate::simd::{Simd, vectorize, with_simd};
use crate::workspace::Parts;
use crate::{Kernel, Loader, provide};

provide!(ops::INDEXER, NAME, for_cache!(|E| with_simd!(indexer::<_, E>)), PRIORITY, |_| Ok(()));
provide!(
    ops::SPARSE_ATTENTION,
    NAME,
    for_cache!(|E| with_simd!(sparse_attention::<_, E>)),
    PRIORITY,
    |_| Ok(())
);

/// The groups that one task of the indexer scores.
const TASK_GROUPS: usize = 4 * BLOCK_TOKENS;
/// The most query heads in one task of attention.
const TASK_HEADS: usize = 16;

#[inline(always)]
fn gather(elements: impl Iterator<Item = f32>, to: &mut [f32]) {
    to.iter_mut().zip(elements).for_each(|(to, element)| *to = element);
}

fn indexer<S: Simd, E: Element>(s: S, _: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::INDEXER)?;
    let key_dim = op.cache.layout.key_dim;
    Ok(Box::new(move |step, inputs, outputs| {
        let cache = step.state.cache::<E>(op.cache);
        for (row, (span, position)) in step.batch.rows().enumerate() {
            let groups = group_ends(position, op.period).len();
            let mut scores = vec![0.0; groups];
            let parts = Parts::new(&mut scores);
            // While every group is chosen, no score matters.
            let tasks = if groups > op.top_k { groups.div_ceil(TASK_GROUPS) } else { 0 };
            step.pool.run(tasks, &|task| {
                let first = task * TASK_GROUPS;
                // SAFETY: each task has its own groups.
                let scores = unsafe { parts.part(first..groups.min(first + TASK_GROUPS)) };
                let mut key = vec![0.0; key_dim];
                vectorize!(s, {
                    for (score, at) in scores.iter_mut().zip(group_ends(position, op.period).skip(first)) {
                        gather(cache.key(span, at, 0), &mut key);
                        for (head, query) in inputs[0].row(row).chunks(key_dim).enumerate() {
                            let weight = inputs.get(1).map_or(1.0, |weights| weights.row(row)[head]);
                            *score += weight * dot(query, &key).max(0.0);
                        }
                    }
                });
            });
            choose(&scores, bytemuck::cast_slice_mut(outputs[0].row(row)));
        }
    }))
}

fn sparse_attention<S: Simd, E: Element>(s: S, loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::SPARSE_ATTENTION)?;
    let ops::Attention { cache, scale, cap, sinks, .. } = op.attention;
    let (layout, sinks) = (cache.layout, loader.optional(sinks)?);
    let (key_dim, value_dim, heads) =
        (layout.key_dim, layout.value_dim(), call.inputs[0].width / layout.key_dim);
    let gqa_group = if op.keys == GroupKeys::Tokens { heads / layout.heads } else { heads };
    let task_heads = (1..=TASK_HEADS).rfind(|&count| gqa_group.is_multiple_of(count)).unwrap_or(1);
    Ok(Box::new(move |step, inputs, outputs| {
        let (cache, rows, spans) = (step.state.cache::<E>(cache), step.rows, &step.batch.spans);
        step.pool.run(rows.len() * heads / task_heads, &|task| {
            let (row, first_head) = (task * task_heads / heads, task * task_heads % heads);
            let span = &spans[rows[row].span];
            let queries = &inputs[0].row(row)[first_head * key_dim..][..task_heads * key_dim];
            let chosen = inputs.get(1).map(|chosen| chosen.indices(row));
            let entries = visible_entries(&op, rows[row].position, first_head / gqa_group, chosen);
            // SAFETY: each task takes different heads or a different row.
            let out = unsafe {
                outputs[0].part(row, first_head * value_dim..(first_head + task_heads) * value_dim)
            };
            out.fill(0.0);

            let mut weights = vec![Vec::with_capacity(entries.len() + 1); task_heads];
            let (mut key, mut value) = (vec![0.0; key_dim], vec![0.0; value_dim]);
            vectorize!(s, {
                for &(at, kv_head) in &entries {
                    gather(cache.key(span, at, kv_head), &mut key);
                    for (weights, query) in weights.iter_mut().zip(queries.chunks(key_dim)) {
                        weights.push(soft_cap(dot(query, &key) * scale, cap));
                    }
                }
                for (head, weights) in (first_head..).zip(&mut weights) {
                    weights.extend(sinks.as_ref().map(|sinks| sinks[head]));
                    softmax(weights);
                }
                for (index, &(at, kv_head)) in entries.iter().enumerate() {
                    gather(cache.value(span, at, kv_head), &mut value);
                    for (weights, out) in weights.iter().zip(out.chunks_mut(value_dim)) {
                        let weight = weights[index];
                        out.iter_mut().zip(&value).for_each(|(out, value)| *out += weight * value);
                    }
                }
            });
        });
    }))
}
