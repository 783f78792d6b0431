//! The two fusions that are bit-identical to the ops that they replace. Each has a switch of its own.

use anyhow::Result;

use crate::ops::{self, AddRmsNorm, RmsNorm, RopeAppend};
use crate::{FusionRule, Node, Rewrite, Site, Switch, Value};

inventory::submit!(FusionRule {
    name: ops::FUSED_ADD_RMS_NORM.name,
    priority: 0,
    switch: Some(Switch {
        variable: "MLXCEL_FUSED_ADD_RMSNORM",
        setting: |settings| settings.fused_add_rms_norm,
        needs: "a residual sum that is normalised next, which this model does not have",
    }),
    propose: add_rms_norm,
});

inventory::submit!(FusionRule {
    name: ops::FUSED_ROPE_QK_APPEND.name,
    priority: 0,
    switch: Some(Switch {
        variable: "MLXCEL_FUSED_ROPE_APPEND",
        setting: |settings| settings.fused_rope_append,
        needs: "the same RoPE on queries and keys, and values cached beside the keys, which this model's \
                attention does not have",
    }),
    propose: rope_qk_append,
});

/// How many nodes after a `kv_append` are searched for the attention that reads it.
const ATTENTION_DISTANCE: usize = 7;

/// A norm of a value's whole row.
struct RowNorm {
    position: usize,
    op: RmsNorm,
    result: Value,
}

impl RowNorm {
    fn reading(site: &Site, value: Value) -> Option<Self> {
        site.readers(value).iter().find_map(|&position| {
            let node = site.node_at(position)?;
            let op = *node.attrs(ops::RMS_NORM)?;
            let is_whole_row = op.gain.rows == site.module.shape(value).width;
            is_whole_row.then_some(Self { position, op, result: node.outputs[0] })
        })
    }
}

/// An `add`, and the norm of its whole row. The norm moves up to the sum, which others may read sooner.
/// Where rows are selected between the two, they are selected from both terms instead.
fn add_rms_norm(site: &mut Site) -> Result<Option<Rewrite>> {
    let add = site.node().clone();
    let Some(&factor) = add.attrs(ops::ADD) else { return Ok(None) };
    let mut sum = add.outputs[0];
    let mut selection = None;
    if let Some((position, reader)) = site.sole_reader(sum)
        && reader.op == ops::SELECT_ROWS.name
    {
        sum = reader.outputs[0];
        selection = Some(position);
    }
    let Some(norm) = RowNorm::reading(site, sum) else { return Ok(None) };

    let mut nodes = Vec::new();
    let mut terms = add.inputs;
    if selection.is_some() {
        for term in &mut terms {
            let select = site.module.node(ops::SELECT_ROWS, [*term], ())?;
            *term = select.outputs[0];
            nodes.push(select);
        }
    }
    let attrs = AddRmsNorm { factor, norm: norm.op };
    nodes.push(site.replacement(ops::FUSED_ADD_RMS_NORM, &terms, attrs, &[sum, norm.result])?);
    Ok(site.rewrite(nodes, selection.into_iter().chain([norm.position])))
}

/// A `kv_append` of rotated keys, and the same RoPE on the queries that then attend to that cache.
struct RotatedAppend {
    op: RopeAppend,
    /// The fused op's: the queries and keys before RoPE, the values and the positions.
    inputs: [Value; 4],
    rotated_queries: Value,
    /// Where the two `rope` nodes are.
    ropes: [usize; 2],
}

impl RotatedAppend {
    fn find(site: &Site) -> Option<Self> {
        let here = site.position();
        let cache = *site.node().attrs(ops::KV_APPEND)?;
        let &[rotated_keys, values] = &site.node().inputs[..] else { return None };
        let (key_position, key_rope) = site.sole_producer(rotated_keys)?;
        let rope = key_rope.attrs(ops::ROPE)?;

        let reads_cache = |node: &&Node| node.attrs(ops::ATTENTION).is_some_and(|op| op.cache == cache);
        let mut following =
            (here + 1..=here + ATTENTION_DISTANCE).filter_map(|position| site.node_at(position));
        let rotated_queries = following.find(reads_cache)?.inputs[0];
        let (query_position, query_rope) = site.producer(rotated_queries)?;

        let same_rope = rope.head_dim == cache.layout.key_dim && query_rope.attrs(ops::ROPE) == Some(rope);
        // The queries will appear at the append, so nothing may need them sooner.
        let can_move =
            query_position < here && site.readers(rotated_queries).iter().all(|&reader| reader > here);
        if !same_rope || !can_move {
            return None;
        }
        Some(Self {
            op: RopeAppend { rope: rope.clone(), cache },
            inputs: [query_rope.inputs[0], key_rope.inputs[0], values, key_rope.inputs[1]],
            rotated_queries,
            ropes: [query_position, key_position],
        })
    }
}

fn rope_qk_append(site: &mut Site) -> Result<Option<Rewrite>> {
    let Some(found) = RotatedAppend::find(site) else { return Ok(None) };
    let fused =
        site.replacement(ops::FUSED_ROPE_QK_APPEND, &found.inputs, found.op, &[found.rotated_queries])?;
    Ok(site.rewrite(vec![fused], found.ropes))
}
