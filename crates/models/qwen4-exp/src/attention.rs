//! Qwen3.5's gated attention, over the groups of tokens that an indexer chooses by their mean keys.

use celer_core::ops::{self, GroupKeys, PoolGroups, SparseAttention};
use celer_core::{Config, Graph, Value, Weights};
use celer_layers::{Attention, Block, Indexer, Norm, Qkv, Result, Rotary, linear};

pub(crate) struct IndexedAttention {
    attention: Attention,
    indexer: Indexer,
    norm: Norm,
}

impl IndexedAttention {
    pub(crate) fn new(config: &Config, norm: &Norm) -> Result<Self> {
        config.only("indexer_kv_heads", 1)?;
        let attention =
            Attention { qkv: Qkv::GatedQuery, qk_norm: Some(norm.clone()), ..Attention::new(config)? };
        let (period, budget) = (config.count("indexer_compress_ratio")?, config.width("indexer_budget")?);
        if !budget.is_multiple_of(period) {
            return Err(config.invalid("indexer_budget", "a multiple of `indexer_compress_ratio`"));
        }
        let rotary = Rotary::new(config, attention.head_dim)?.for_heads_of(config.count("indexer_head_dim")?);
        let indexer =
            Indexer { heads: config.count("indexer_n_heads")?, period, top_k: budget / period, rotary };
        Ok(Self { attention, indexer, norm: norm.clone() })
    }

    fn choose(&self, g: &mut Graph, x: Value, w: &Weights) -> Result<Value> {
        let (Indexer { heads, period, .. }, dim) = (&self.indexer, self.indexer.head_dim());
        let both = linear(g, x, w.at("index_qk_proj"), (heads + 1) * dim, false)?;
        let q = g.op(ops::SLICE, [both], 0..heads * dim)?;
        let q = self.norm.per_head(g, q, w.at("q_layernorm"), dim)?;
        let k = g.op(ops::SLICE, [both], heads * dim..(heads + 1) * dim)?;
        let state = g.states.add_recurrent(PoolGroups::STATE_PER_CHANNEL * dim);
        let k = g.op(
            ops::POOL_GROUPS,
            [k],
            PoolGroups { period: *period, overlaps: false, gate_bias: None, state },
        )?;
        let k = self.norm.apply(g, k, w.at("k_layernorm"))?;
        self.indexer.choose(g, [q, k], None)
    }
}

impl Block for IndexedAttention {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let w = layer.at(self.attention.name);
        let [q, k, v] = self.attention.project(g, x, &w)?;
        let cache = self.attention.remember(g, k, v)?;
        let chosen = self.choose(g, x, &w.at("indexer"))?;
        let attention =
            ops::Attention { cache, scale: self.attention.scale, cap: None, sinks: None, looks_ahead: false };
        let sparse = SparseAttention { attention, period: self.indexer.period, keys: GroupKeys::Tokens };
        let heads = g.op(ops::SPARSE_ATTENTION, [q, chosen], sparse)?;
        self.attention.output(g, x, heads, &w)
    }
}
