//! The op and the rule that fuse the head norms, RoPE and the cache append into attention.

use anyhow::Result;
use celer_core::ops::{self, Attention, PositionScale, RmsNorm, Rope};
use celer_core::{Attributes, FusionRule, Kind, Node, Op, Rewrite, Shape, Site, Value, inventory};

/// `[q, k, v]`, with the positions last if it needs them: normalises the heads, scales `q`, rotates `q` and `k`, caches
/// `k` and `v`, and attends. Where another layer fills the cache, it has no `k` and `v`.
pub(super) const ROPE_ATTENTION: Op<RopeAttention> =
    Op { name: "rope_attention", shapes: RopeAttention::shapes };

inventory::submit!(FusionRule { name: ROPE_ATTENTION.name, priority: 15, switch: None, propose });

#[derive(Clone, Debug)]
pub(super) struct RopeAttention {
    pub(super) q_norm: Option<RmsNorm>,
    /// If the op has keys, it normalises both them and the queries, or neither.
    pub(super) k_norm: Option<RmsNorm>,
    pub(super) v_norm: Option<RmsNorm>,
    pub(super) q_scale: Option<PositionScale>,
    pub(super) rope: Option<Rope>,
    pub(super) attention: Attention,
}

impl RopeAttention {
    fn plain(attention: Attention) -> Self {
        Self { q_norm: None, k_norm: None, v_norm: None, q_scale: None, rope: None, attention }
    }

    /// What a node computes, whether it is this op or a plain `attention`.
    pub(super) fn of(node: &Node) -> Result<Self> {
        match node.attrs(ops::ATTENTION) {
            Some(&attention) => Ok(Self::plain(attention)),
            None => node.expect(ROPE_ATTENTION).cloned(),
        }
    }

    fn shapes(&self, shapes: &[Shape]) -> Result<Vec<Shape>> {
        let has_positions = shapes.last().is_some_and(|last| last.kind == Kind::Position);
        let shapes = if has_positions { ops::before_positions(shapes)? } else { shapes };
        if shapes.len() > 1 {
            (ops::KV_APPEND.shapes)(&self.attention.cache, &shapes[1..])?;
        }
        (ops::ATTENTION.shapes)(&self.attention, &shapes[..1])
    }
}

/// The fused op so far, as the rule works back from an `attention`.
struct Fusion {
    op: RopeAttention,
    q: Value,
    /// The keys and the values, if it appends them.
    k: Option<Value>,
    v: Option<Value>,
    positions: Option<Value>,
    /// Where in the graph the nodes that it replaces are, apart from the `attention`.
    absorbed: Vec<usize>,
}

/// The node that gives a value which nothing else reads.
struct Producer<'a, A> {
    position: usize,
    inputs: &'a [Value],
    op: &'a A,
}

impl<'a, A: Attributes> Producer<'a, A> {
    fn find(site: &'a Site, value: Value, op: Op<A>) -> Option<Self> {
        let (position, node) = site.sole_producer(value)?;
        Some(Self { position, inputs: &node.inputs, op: node.attrs(op)? })
    }
}

impl Fusion {
    fn at_attention(site: &Site) -> Option<Self> {
        let op = RopeAttention::plain(*site.node().attrs(ops::ATTENTION)?);
        Some(Self { op, q: site.node().inputs[0], k: None, v: None, positions: None, absorbed: Vec::new() })
    }

    fn head_dim(&self) -> usize {
        self.op.attention.cache.layout.key_dim
    }

    /// Takes in the append to the cache, if that directly precedes the attention.
    fn absorb_append(&mut self, site: &Site) -> Option<()> {
        let position = (0..site.position()).rfind(|&position| site.node_at(position).is_some())?;
        let append = site.node_at(position)?;
        let &[k, v] = &append.inputs[..] else { return None };
        (*append.attrs(ops::KV_APPEND)? == self.op.attention.cache).then(|| {
            (self.k, self.v) = (Some(k), Some(v));
            self.absorbed.push(position);
        })
    }

    /// Takes in the RoPE of the queries, if any keys have the same one.
    fn absorb_rope(&mut self, site: &Site) -> Option<()> {
        let q = Producer::find(site, self.q, ops::ROPE).filter(|q| q.op.head_dim == self.head_dim())?;
        if let Some(k) = self.k {
            let k = Producer::find(site, k, ops::ROPE).filter(|k| k.op == q.op)?;
            self.k = Some(self.absorb(&k));
        }
        (self.op.rope, self.positions) = (Some(q.op.clone()), Some(q.inputs[1]));
        self.q = self.absorb(&q);
        Some(())
    }

    fn absorb_query_scale(&mut self, site: &Site) -> Option<()> {
        let q = Producer::find(site, self.q, ops::POSITION_SCALE)?;
        (self.op.q_scale, self.positions) = (Some(*q.op), Some(q.inputs[1]));
        self.q = self.absorb(&q);
        Some(())
    }

    /// Takes in the norm of the queries, if any keys have one too.
    fn absorb_query_and_key_norms(&mut self, site: &Site) -> Option<()> {
        let q = self.head_norm(site, self.q)?;
        if let Some(k) = self.k {
            let k = self.head_norm(site, k)?;
            (self.op.k_norm, self.k) = (Some(*k.op), Some(self.absorb(&k)));
        }
        (self.op.q_norm, self.q) = (Some(*q.op), self.absorb(&q));
        Some(())
    }

    fn absorb_value_norm(&mut self, site: &Site) -> Option<()> {
        let v = self.head_norm(site, self.v?)?;
        (self.op.v_norm, self.v) = (Some(*v.op), Some(self.absorb(&v)));
        Some(())
    }

    fn head_norm<'a>(&self, site: &'a Site, value: Value) -> Option<Producer<'a, RmsNorm>> {
        Producer::find(site, value, ops::RMS_NORM).filter(|norm| norm.op.gain.rows == self.head_dim())
    }

    /// Gives the input that now stands in place of the producer's result.
    fn absorb<A>(&mut self, producer: &Producer<A>) -> Value {
        self.absorbed.push(producer.position);
        producer.inputs[0]
    }
}

fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let Some(mut fusion) = Fusion::at_attention(site) else { return Ok(None) };
    fusion.absorb_append(site);
    fusion.absorb_rope(site);
    fusion.absorb_query_scale(site);
    fusion.absorb_query_and_key_norms(site);
    fusion.absorb_value_norm(site);
    if fusion.absorbed.is_empty() {
        return Ok(None);
    }
    let outputs = site.node().outputs.clone();
    let inputs: Vec<_> =
        [Some(fusion.q), fusion.k, fusion.v, fusion.positions].into_iter().flatten().collect();
    let fused = site.replacement(ROPE_ATTENTION, &inputs, fusion.op, &outputs)?;
    Ok(site.rewrite(vec![fused], fusion.absorbed))
}
