//! Attention with one head that is both key and value. Every layer sees a sliding window. Most also see one pooled entry
//! for each earlier group of tokens: all of them where the groups are long, and an indexer's choice where they are short.

use celer_core::ops::{self, GroupKeys, Matmul, PoolGroups, SparseAttention, Stack};
use celer_core::{Config, Declared, Graph, Kind, Paged, Role, Value, Values, Weights};
use celer_layers::{Block, Indexer, Norm, Result, Rotary, linear};

use crate::layer_kinds::{LayerKind, layer_kinds, rotary};

#[derive(Clone)]
pub(crate) struct CompressedAttention {
    heads: usize,
    query_rank: usize,
    window: usize,
    /// The output projection is low in rank, and its first half takes the heads in this many groups.
    out_groups: usize,
    out_rank: usize,
    rotary: Rotary,
    norm: Norm,
    /// The tokens in a group, if the layer pools them.
    period: Option<usize>,
    indexer: Option<Indexer>,
}

impl CompressedAttention {
    pub(crate) fn of_each_layer(config: &Config) -> Result<Vec<Self>> {
        layer_kinds(config)?.into_iter().map(|kind| Self::new(config, kind)).collect()
    }

    fn new(config: &Config, kind: LayerKind) -> Result<Self> {
        config.only("num_key_value_heads", 1)?;
        config.only("attention_bias", false)?;
        let (period, indexer) = match kind {
            LayerKind::Sliding => (None, None),
            LayerKind::Pooled { period } => (Some(period), None),
            LayerKind::Indexed { period } => {
                let (heads, top_k) = (config.count("index_n_heads")?, config.width("index_topk")?);
                let rotary = rotary(config, kind, "index_head_dim")?;
                (Some(period), Some(Indexer { heads, period, top_k, rotary }))
            }
        };
        let (heads, out_groups) = (config.count("num_attention_heads")?, config.count("o_groups")?);
        if !heads.is_multiple_of(out_groups) {
            return Err(config.invalid("o_groups", "a divisor of `num_attention_heads`"));
        }
        Ok(Self {
            heads,
            query_rank: config.width("q_lora_rank")?,
            window: config.length("sliding_window")?,
            out_groups,
            out_rank: config.width("o_lora_rank")?,
            rotary: rotary(config, kind, "head_dim")?,
            norm: Norm::new(config)?,
            period,
            indexer,
        })
    }

    /// The entry of each token's group so far, before RoPE. An indexed layer's groups overlap.
    fn pool(&self, g: &mut Graph, x: Value, w: &Weights, period: usize, dim: usize) -> Result<Value> {
        let overlaps = self.indexer.is_some();
        let width = if overlaps { 2 * dim } else { dim };
        let inputs =
            [linear(g, x, w.at("kv_proj"), width, false)?, linear(g, x, w.at("gate_proj"), width, false)?];
        let bias = Declared::matrix(period, width, w.at("position_bias").tensor(&[period, width]));
        let gate_bias = Some(g.declare(bias.with_role(Role::Small)));
        let state = g.states.add_recurrent(PoolGroups::STATE_PER_CHANNEL * width);
        let pooled = g.op(ops::POOL_GROUPS, inputs, PoolGroups { period, overlaps, gate_bias, state })?;
        self.norm.apply(g, pooled, w.at("kv_norm"))
    }

    fn choose(
        &self,
        g: &mut Graph,
        indexer: &Indexer,
        [x, query_input]: [Value; 2],
        w: &Weights,
    ) -> Result<Value> {
        let q = linear(g, query_input, w.at("q_b_proj"), indexer.heads * indexer.head_dim(), false)?;
        let k = self.pool(g, x, w, indexer.period, indexer.head_dim())?;
        let weight = w.at("scorer.weights_proj").matrix(indexer.heads, g.shape(x).width);
        let weight = g.declare(weight.with_role(Role::Router));
        let head_weights = g.op(ops::MATMUL, [x], Matmul { kind: Kind::Exact, ..Matmul::new(weight) })?;
        indexer.choose(g, [q, k], Some(head_weights))
    }

    /// Appends `entries` to a new cache, in which each head is its own value.
    fn remember(
        &self,
        g: &mut Graph,
        entries: Value,
        window: Option<usize>,
        w: &Weights,
    ) -> Result<ops::Attention> {
        let key_dim = self.rotary.rope.head_dim;
        let heads = g.shape(entries).width / key_dim;
        let cache = g.states.add_paged(Paged { heads, key_dim, values: Values::KeyPrefix(key_dim), window });
        let [] = g.op_n(ops::KV_APPEND, [entries], cache)?;
        let sinks = Some(g.declare(w.at("sinks").vector(self.heads)));
        Ok(ops::Attention {
            cache,
            scale: (key_dim as f32).sqrt().recip(),
            cap: None,
            sinks,
            looks_ahead: false,
        })
    }

    fn attend(&self, g: &mut Graph, [x, query_input]: [Value; 2], w: &Weights) -> Result<Value> {
        let dim = self.rotary.rope.head_dim;
        let q = linear(g, query_input, w.at("q_b_proj"), self.heads * dim, false)?;
        let q = self.norm.weightless(g, q, dim)?;
        let q = self.rotary.apply(g, q)?;
        let token = linear(g, x, w.at("kv_proj"), dim, false)?;
        let token = self.norm.apply(g, token, w.at("kv_norm"))?;
        let token = self.rotary.apply(g, token)?;
        let Some(period) = self.period else {
            let attention = self.remember(g, token, Some(self.window), w)?;
            return g.op(ops::ATTENTION, [q], attention);
        };

        let group = self.pool(g, x, &w.at("compressor"), period, dim)?;
        let group = self.rotary.at_group_start(period).apply(g, group)?;
        let entries = g.op(ops::CONCAT, [token, group], 1)?;
        let attention = self.remember(g, entries, None, w)?;
        let mut inputs = vec![q];
        if let Some(indexer) = &self.indexer {
            inputs.push(self.choose(g, indexer, [x, query_input], &w.at("compressor.indexer"))?);
        }
        let keys = GroupKeys::Pooled { window: self.window };
        g.op(ops::SPARSE_ATTENTION, inputs, SparseAttention { attention, period, keys })
    }
}

impl Block for CompressedAttention {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let w = layer.at("self_attn");
        let query_input = linear(g, x, w.at("q_a_proj"), self.query_rank, false)?;
        let query_input = self.norm.apply(g, query_input, w.at("q_a_norm"))?;
        let h = self.attend(g, [x, query_input], &w)?;

        // The values were rotated, as they are the keys. Turning the result back leaves only relative positions.
        let mut backwards = self.rotary.clone();
        backwards.rope.frequencies = backwards.rope.frequencies.iter().map(|frequency| -frequency).collect();
        let h = backwards.apply(g, h)?;

        let Self { out_groups, out_rank, .. } = *self;
        let weight = g.declare(w.at("o_a_proj").matrix(out_groups * out_rank, g.shape(h).width / out_groups));
        let h =
            g.op(ops::MATMUL, [h], Matmul { stack: Stack::PerHead(out_groups), ..Matmul::new(weight) })?;
        linear(g, h, w.at("o_b_proj"), g.shape(x).width, false)
    }
}
