//! Multi-head latent attention (MLA), from [DeepSeek-V2](https://arxiv.org/abs/2405.04434).

use std::ops::Range;

use anyhow::Result;
use celer_core::ops::{self, GroupKeys, Matmul, SparseAttention, Stack};
use celer_core::{Config, Declared, Graph, Origin, Paged, Value, Values, Weights};

use crate::{Block, Norm, Rotary, linear, linear_part};

/// Multi-head latent attention, in its absorbed form. A token's keys and values are all projections of one
/// small vector, the latent. The KV cache holds only that, and one RoPE key that all the heads share. Keys
/// and values are never expanded: each query is projected into the latent space, and each result out of it.
pub struct LatentAttention {
    heads: usize,
    /// The width of a bottleneck before the queries, if there is one.
    query_rank: Option<usize>,
    latent: usize,
    /// The size of the part of a query head that RoPE does not rotate.
    plain_dim: usize,
    value_dim: usize,
    pub rotary: Rotary,
    bias: bool,
    norm: Norm,
}

impl LatentAttention {
    pub fn new(config: &Config) -> Result<Self> {
        Rotary::refuse_query_scale(config)?;
        let mut rotary = Rotary::new(config, config.count("qk_rope_head_dim")?)?;
        rotary.rope.interleaved = config.flag("rope_interleave")?;
        Ok(Self {
            heads: config.count("num_attention_heads")?,
            query_rank: config.maybe("q_lora_rank", Config::width)?,
            latent: config.width("kv_lora_rank")?,
            plain_dim: config.count("qk_nope_head_dim")?,
            value_dim: config.count("v_head_dim")?,
            rotary,
            bias: config.flag("attention_bias")?,
            // The norms inside attention do not use `rms_norm_eps`.
            norm: Norm::with_eps(1e-6),
        })
    }

    fn head_dim(&self) -> usize {
        self.plain_dim + self.rotary.rope.head_dim
    }

    /// What the queries are projected from: `x`, after the bottleneck if there is one.
    pub fn query_input(&self, g: &mut Graph, x: Value, w: &Weights) -> Result<Value> {
        let Some(rank) = self.query_rank else { return Ok(x) };
        let x = linear(g, x, w.at("q_a_proj"), rank, self.bias)?;
        self.norm.apply(g, x, w.at("q_a_layernorm"))
    }

    /// For each head, its query in the latent space and then its RoPE part.
    fn queries(&self, g: &mut Graph, x: Value, w: &Weights) -> Result<Value> {
        let module = w.at(if self.query_rank.is_some() { "q_b_proj" } else { "q_proj" });
        let Self { heads, latent, plain_dim, .. } = *self;
        let dim = self.head_dim();
        let plain = linear_part(g, x, module.clone(), heads * dim, false, (0..plain_dim, dim))?;
        let rotary = linear_part(g, x, module, heads * dim, false, (plain_dim..dim, dim))?;

        let origin = w.at("embed_q").weight(&[heads, latent, plain_dim]);
        let origin = origin.or(self.expansion(w, 0..plain_dim).transposed(latent));
        let weight = g.declare(Declared::matrix(heads * latent, plain_dim, origin));
        let plain =
            g.op(ops::MATMUL, [plain], Matmul { stack: Stack::PerHead(heads), ..Matmul::new(weight) })?;
        let rotary = self.rotary.apply(g, rotary)?;
        g.op(ops::CONCAT, [plain, rotary], heads)
    }

    /// The latent, and then the RoPE key.
    fn keys(&self, g: &mut Graph, x: Value, w: &Weights) -> Result<Value> {
        let width = self.latent + self.rotary.rope.head_dim;
        let both = linear(g, x, w.at("kv_a_proj_with_mqa"), width, self.bias)?;
        let latent = g.op(ops::SLICE, [both], 0..self.latent)?;
        let latent = self.norm.apply(g, latent, w.at("kv_a_layernorm"))?;
        let rotary = g.op(ops::SLICE, [both], self.latent..width)?;
        let rotary = self.rotary.apply(g, rotary)?;
        g.op(ops::CONCAT, [latent, rotary], 1)
    }

    /// The given rows of each head of `kv_b_proj`, in which a head's key rows come before its value rows. MLX
    /// stores the two as separate tensors.
    fn expansion(&self, w: &Weights, rows: Range<usize>) -> Origin {
        let period = self.plain_dim + self.value_dim;
        w.at("kv_b_proj").weight(&[self.heads * period, self.latent]).rows(rows, period)
    }

    /// Attends to the tokens that an indexer has `chosen`, or else to all.
    pub fn attend(
        &self,
        g: &mut Graph,
        [x, query_input]: [Value; 2],
        chosen: Option<Value>,
        w: &Weights,
    ) -> Result<Value> {
        let Self { heads, latent, plain_dim, value_dim, .. } = *self;
        let (q, k) = (self.queries(g, query_input, w)?, self.keys(g, x, w)?);

        let layout =
            Paged { heads: 1, key_dim: g.shape(k).width, values: Values::KeyPrefix(latent), window: None };
        let cache = g.states.add_paged(layout);
        let [] = g.op_n(ops::KV_APPEND, [k], cache)?;
        let scale = self.rotary.score_scale / (self.head_dim() as f32).sqrt();
        let attention = ops::Attention { cache, scale, cap: None, sinks: None, looks_ahead: false };
        let sparse = SparseAttention { attention, period: 1, keys: GroupKeys::Tokens };
        let h = match chosen {
            Some(chosen) => g.op(ops::SPARSE_ATTENTION, [q, chosen], sparse)?,
            None => g.op(ops::ATTENTION, [q], attention)?,
        };

        let origin = w.at("unembed_out").weight(&[heads, value_dim, latent]);
        let origin = origin.or(self.expansion(w, plain_dim..plain_dim + value_dim));
        let weight = g.declare(Declared::matrix(heads * value_dim, latent, origin));
        let h = g.op(ops::MATMUL, [h], Matmul { stack: Stack::PerHead(heads), ..Matmul::new(weight) })?;
        linear(g, h, w.at("o_proj"), g.shape(x).width, self.bias)
    }
}

impl Block for LatentAttention {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let w = layer.at("self_attn");
        let query_input = self.query_input(g, x, &w)?;
        self.attend(g, [x, query_input], None, &w)
    }
}
