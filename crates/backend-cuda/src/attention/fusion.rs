//! The op and the rule that fuse the head norms, RoPE and the cache append into attention.

use anyhow::Result;
use celer_core::ops::{self, Attention, RmsNorm, Rope};
use celer_core::{FusionRule, Node, Op, Rewrite, Shape, Site, Value, inventory};

/// `[q, k, v]`, with the positions last if it has RoPE: normalises and rotates the heads of `q` and `k`, caches `k` and
/// `v`, and attends.
pub(super) const ROPE_ATTENTION: Op<RopeAttention> =
    Op { name: "rope_attention", shapes: RopeAttention::shapes };

inventory::submit!(FusionRule { name: ROPE_ATTENTION.name, priority: 15, switch: None, propose });

#[derive(Clone, Debug)]
pub(super) struct RopeAttention {
    pub(super) norms: Option<HeadNorms>,
    pub(super) rope: Option<Rope>,
    pub(super) attention: Attention,
}

/// The norm of each head of the queries, and that of each head of the keys.
#[derive(Clone, Copy, Debug)]
pub(super) struct HeadNorms {
    pub(super) q: RmsNorm,
    pub(super) k: RmsNorm,
}

impl RopeAttention {
    /// What a node computes, whether it is this op or a plain `attention`.
    pub(super) fn of(node: &Node) -> Result<Self> {
        match node.attrs(ops::ATTENTION) {
            Some(&attention) => Ok(Self { norms: None, rope: None, attention }),
            None => node.expect(ROPE_ATTENTION).cloned(),
        }
    }

    fn shapes(&self, shapes: &[Shape]) -> Result<Vec<Shape>> {
        let shapes = if self.rope.is_some() { ops::before_positions(shapes)? } else { shapes };
        let keys_and_values = shapes.get(1..).unwrap_or_default();
        (ops::KV_APPEND.shapes)(&self.attention.cache, keys_and_values)?;
        (ops::ATTENTION.shapes)(&self.attention, &shapes[..1])
    }
}

/// The fused op so far, as the rule works back from an `attention`.
struct Fusion {
    op: RopeAttention,
    q: Value,
    k: Value,
    v: Value,
    /// The tokens' positions, if it has RoPE.
    positions: Option<Value>,
    /// Where in the graph the nodes that it replaces are, apart from the `attention`.
    absorbed: Vec<usize>,
}

impl Fusion {
    /// Finds an `attention` that directly follows the append to its cache.
    fn find(site: &Site) -> Option<Self> {
        let attention = *site.node().attrs(ops::ATTENTION)?;
        let append_position = (0..site.position()).rfind(|&position| site.node_at(position).is_some())?;
        let append = site.node_at(append_position)?;
        let &[k, v] = &append.inputs[..] else { return None };
        if *append.attrs(ops::KV_APPEND)? != attention.cache {
            return None;
        }
        let op = RopeAttention { norms: None, rope: None, attention };
        Some(Self { op, q: site.node().inputs[0], k, v, positions: None, absorbed: vec![append_position] })
    }

    fn head_dim(&self) -> usize {
        self.op.attention.cache.layout.key_dim
    }

    /// Takes in the RoPE of the queries and the keys, if both have the same one.
    fn absorb_rope(&mut self, site: &Site) {
        if let Some(producers) = Producers::find(site, self.q, self.k)
            && let Some(rope) = producers.q.attrs(ops::ROPE)
            && producers.k.attrs(ops::ROPE) == Some(rope)
            && rope.head_dim == self.head_dim()
        {
            self.op.rope = Some(rope.clone());
            self.positions = Some(producers.q.inputs[1]);
            self.absorb(&producers);
        }
    }

    /// Takes in the norms of the queries and the keys, if both are norms of each head.
    fn absorb_norms(&mut self, site: &Site) {
        if let Some(producers) = Producers::find(site, self.q, self.k)
            && let Some(&q) = producers.q.attrs(ops::RMS_NORM)
            && let Some(&k) = producers.k.attrs(ops::RMS_NORM)
            && q.gain.rows == self.head_dim()
            && k.gain.rows == self.head_dim()
        {
            self.op.norms = Some(HeadNorms { q, k });
            self.absorb(&producers);
        }
    }

    fn absorb(&mut self, producers: &Producers) {
        self.q = producers.q.inputs[0];
        self.k = producers.k.inputs[0];
        self.absorbed.extend([producers.q_position, producers.k_position]);
    }
}

/// The nodes that give the queries and the keys, where nothing else reads either.
struct Producers<'a> {
    q: &'a Node,
    k: &'a Node,
    q_position: usize,
    k_position: usize,
}

impl<'a> Producers<'a> {
    fn find(site: &'a Site, q: Value, k: Value) -> Option<Self> {
        let (q_position, q) = site.sole_producer(q)?;
        let (k_position, k) = site.sole_producer(k)?;
        Some(Self { q, k, q_position, k_position })
    }
}

fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let Some(mut fusion) = Fusion::find(site) else { return Ok(None) };
    fusion.absorb_rope(site);
    fusion.absorb_norms(site);
    let outputs = site.node().outputs.clone();
    let mut inputs = vec![fusion.q, fusion.k, fusion.v];
    inputs.extend(fusion.positions);
    let fused = site.replacement(ROPE_ATTENTION, &inputs, fusion.op, &outputs)?;
    Ok(site.rewrite(vec![fused], fusion.absorbed))
}
