//! The two fusions that change no byte, each with a switch of its own.

use anyhow::Result;

use crate::ops::{self, AddRmsNorm, RopeAppend};
use crate::{FusionRule, Rewrite, Site, Switch};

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
        needs: "queries and keys that turn alike, and values cached beside the keys, which this model's \
                attention does not have",
    }),
    propose: rope_qk_append,
});

/// An `add`, and the norm of its whole row. The norm moves up to the sum, which others may read sooner.
/// Where rows are selected between the two, they are selected from both terms instead.
fn add_rms_norm(site: &mut Site) -> Result<Option<Rewrite>> {
    let add = site.node().clone();
    let Some(&factor) = add.attrs(ops::ADD) else { return Ok(None) };
    let selection = match *site.readers(add.outputs[0]) {
        [at] => {
            site.node_at(at).filter(|node| node.op == ops::SELECT_ROWS.name).map(|node| (at, node.outputs[0]))
        }
        _ => None,
    };
    let sum = selection.map_or(add.outputs[0], |(_, selected)| selected);
    let found = site.readers(sum).iter().find_map(|&at| {
        let node = site.node_at(at)?;
        let norm = node.attrs(ops::RMS_NORM).filter(|norm| norm.gain.rows == site.graph.shape(sum).width)?;
        Some((at, *norm, node.outputs[0]))
    });
    let Some((at, norm, normed)) = found else { return Ok(None) };
    let (mut nodes, mut terms) = (Vec::new(), add.inputs);
    for term in terms.iter_mut().filter(|_| selection.is_some()) {
        let select = site.graph.node(ops::SELECT_ROWS, [*term], ())?;
        *term = select.outputs[0];
        nodes.push(select);
    }
    nodes.push(site.replacement(
        ops::FUSED_ADD_RMS_NORM,
        &terms,
        AddRmsNorm { factor, norm },
        &[sum, normed],
    )?);
    Ok(site.rewrite(nodes, selection.map(|(at, _)| at).into_iter().chain([at])))
}

/// A `kv_append` of turned keys, and the same turn of the queries that then attend to that cache.
fn rope_qk_append(site: &mut Site) -> Result<Option<Rewrite>> {
    let found = (|| {
        let here = site.position();
        let cache = *site.node().attrs(ops::KV_APPEND)?;
        let &[k, v] = &site.node().inputs[..] else { return None };
        let (k_at, k_rope) = site.sole_producer(k)?;
        let rope = k_rope.attrs(ops::ROPE).filter(|rope| rope.head_dim == cache.layout.key_dim)?;
        let reads_cache =
            |node: &&crate::Node| node.attrs(ops::ATTENTION).is_some_and(|op| op.cache == cache);
        let q = (here + 1..here + 8).filter_map(|at| site.node_at(at)).find(reads_cache)?.inputs[0];
        let (q_at, q_rope) = site.producer(q)?;
        // The queries now appear at the append, so nothing may need them sooner.
        let movable = q_at < here && site.readers(q).iter().all(|&reader| reader > here);
        (movable && q_rope.attrs(ops::ROPE) == Some(rope)).then(|| {
            let inputs = [q_rope.inputs[0], k_rope.inputs[0], v];
            (vec![q_at, k_at], inputs, RopeAppend { rope: rope.clone(), cache }, q)
        })
    })();
    let Some((remove, inputs, attrs, q)) = found else { return Ok(None) };
    let fused = site.replacement(ops::FUSED_ROPE_QK_APPEND, &inputs, attrs, &[q])?;
    Ok(site.rewrite(vec![fused], remove))
}
