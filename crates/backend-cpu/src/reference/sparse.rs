//! The indexer, and attention over the groups that it chose.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, GroupKeys, SparseAttention};

use super::{NAME, soft_cap, softmax};
use crate::cache::Element;
use crate::cache_type::for_cache;
use crate::kernel::Row;
use crate::{Kernel, Loader, provide};

provide!(ops::INDEXER, NAME, for_cache!(|E| indexer::<E>));
provide!(ops::SPARSE_ATTENTION, NAME, for_cache!(|E| sparse_attention::<E>));

/// Where the entries that stand for whole groups are, as a query at `position` sees them.
pub(crate) fn group_ends(position: usize, period: usize) -> impl ExactSizeIterator<Item = usize> {
    (period - 1..position + 1).step_by(period)
}

/// Lists the groups with the best scores in order, as far as there is room in `chosen`.
pub(crate) fn choose(scores: &[f32], chosen: &mut [u32]) {
    let mut groups = Vec::from_iter(0..scores.len() as u32);
    if groups.len() > chosen.len() {
        // Adding zero makes the two zeros equal.
        let score = |group: u32| scores[group as usize] + 0.0;
        groups.select_nth_unstable_by(chosen.len(), |&a, &b| score(b).total_cmp(&score(a)).then(a.cmp(&b)));
        groups.truncate(chosen.len());
        groups.sort_unstable();
    }
    chosen[..groups.len()].copy_from_slice(&groups);
}

/// The position and the cache's head of each entry that a query sees. `kv_head` is that of its GQA group.
pub(crate) fn visible_entries(
    op: &SparseAttention,
    position: usize,
    kv_head: usize,
    chosen: Option<&[u32]>,
) -> Vec<(usize, usize)> {
    let (period, end) = (op.period, position + 1);
    let whole_groups = end / period;
    let count = chosen.map_or(whole_groups, |chosen| chosen.len().min(whole_groups));
    let starts = (0..count).map(|rank| period * chosen.map_or(rank, |chosen| chosen[rank] as usize));
    match op.keys {
        GroupKeys::Tokens => {
            let positions = starts.flat_map(|start| start..start + period).chain(whole_groups * period..end);
            positions.map(|at| (at, kv_head)).collect()
        }
        GroupKeys::Pooled { window } => {
            let latest = (end.saturating_sub(window)..end).map(|at| (at, 0));
            starts.map(|start| (start + period - 1, 1)).chain(latest).collect()
        }
    }
}

fn indexer<E: Element>(_: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::INDEXER)?;
    Ok(Box::new(move |step, inputs, outputs| {
        let (cache, rows, spans) = (step.state.cache::<E>(op.cache), step.rows, &step.batch.spans);
        step.pool.run(rows.len(), &|row| {
            let Row { span, position, .. } = rows[row];
            let score = |at| {
                let heads = inputs[0].row(row).chunks(op.cache.layout.key_dim).enumerate();
                let term = |(head, query): (usize, &[f32])| {
                    let dot: f32 = cache.key(&spans[span], at, 0).zip(query).map(|(k, q)| k * q).sum();
                    dot.max(0.0) * inputs.get(1).map_or(1.0, |weights| weights.row(row)[head])
                };
                heads.map(term).sum()
            };
            let scores: Vec<f32> = group_ends(position, op.period).map(score).collect();
            // SAFETY: each task takes a different row.
            choose(&scores, bytemuck::cast_slice_mut(unsafe { outputs[0].part(row, 0..op.top_k) }));
        });
    }))
}

fn sparse_attention<E: Element>(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::SPARSE_ATTENTION)?;
    let ops::Attention { cache, scale, cap, sinks, .. } = op.attention;
    let (layout, sinks) = (cache.layout, loader.optional(sinks)?);
    let (key_dim, value_dim, heads) =
        (layout.key_dim, layout.value_dim(), call.inputs[0].width / layout.key_dim);
    Ok(Box::new(move |step, inputs, outputs| {
        let (cache, rows, spans) = (step.state.cache::<E>(cache), step.rows, &step.batch.spans);
        step.pool.run(rows.len() * heads, &|task| {
            let (row, head) = (task / heads, task % heads);
            let (span, query) = (&spans[rows[row].span], &inputs[0].row(row)[head * key_dim..]);
            let chosen = inputs.get(1).map(|chosen| chosen.indices(row));
            let entries = visible_entries(&op, rows[row].position, head * layout.heads / heads, chosen);

            let dot =
                |&(at, kv_head)| cache.key(span, at, kv_head).zip(query).map(|(k, q)| k * q).sum::<f32>();
            let mut weights: Vec<_> = entries.iter().map(|entry| soft_cap(dot(entry) * scale, cap)).collect();
            weights.extend(sinks.as_ref().map(|sinks| sinks[head]));
            softmax(&mut weights);

            // SAFETY: each task takes a different head of a different row.
            let out = unsafe { outputs[0].part(row, head * value_dim..(head + 1) * value_dim) };
            out.fill(0.0);
            for ((at, kv_head), weight) in entries.into_iter().zip(weights) {
                out.iter_mut().zip(cache.value(span, at, kv_head)).for_each(|(out, v)| *out += weight * v);
            }
        });
    }))
}
