//! Grouped-query attention (GQA) with RoPE.
//!
//! References:
//!
//! - [GQA](https://arxiv.org/abs/2305.13245)
//! - [Attention sinks](https://arxiv.org/abs/2309.17453), in the learned form that
//!   [gpt-oss](https://arxiv.org/abs/2508.10925) uses
//! - [Gated attention](https://arxiv.org/abs/2505.06708)

use std::ops::Range;

use anyhow::{Result, ensure};
use celer_core::ops::{self, Activation, BidirectionalAttention, PositionScale, RelativeBias};
use celer_core::{Config, Graph, Paged, PagedId, Value, Values, Weights};

use crate::{Block, Norm, Rotary, linear, linear_part};

#[derive(Clone, Debug)]
pub struct Attention {
    /// Its module within a layer.
    pub name: &'static str,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Without it, only the causal mask tells the layer where a token is.
    pub rotary: Option<Rotary>,
    /// The RoPE of sliding-window layers, if it differs. [`with_window`](Self::with_window) switches to it.
    pub local_rotary: Option<Rotary>,
    pub window: Option<usize>,
    /// A token sees those after it too, and its window is then half on each side. Such a layer has no KV cache.
    pub bidirectional: bool,
    /// Multiplies each `q · k`.
    pub scale: f32,
    pub query_scale: Option<PositionScale>,
    /// The soft cap on the scaled scores, which become `cap * tanh(score / cap)`.
    pub cap: Option<f32>,
    pub qkv: Qkv,
    /// The module of a [fused](Qkv::Fused) projection.
    pub fused_name: &'static str,
    pub qkv_bias: bool,
    pub out_bias: bool,
    /// The output projection's module.
    pub out_name: &'static str,
    /// Normalises the queries and keys before RoPE.
    pub qk_norm: Option<Norm>,
    pub norms: QkvNorms,
    /// Whether each head has an attention sink: a learned score that joins the softmax but has no value.
    pub sinks: bool,
}

/// How the input projections are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Qkv {
    Separate,
    /// One module holds all three.
    Fused,
    /// After each head's query, `q_proj` holds a sigmoid gate for that head's result.
    GatedQuery,
    /// A `gate_proj` beside the three gives such gates.
    SeparateGate,
    /// There is no `v_proj`, and the values are the keys before their norm and RoPE.
    KeysAsValues,
}

/// How [`Attention::qk_norm`] is applied.
#[derive(Clone, Copy, Debug)]
pub struct QkvNorms {
    /// The modules with the gains of the queries and of the keys, unless those norms are weightless.
    pub modules: Option<[&'static str; 2]>,
    /// Whether it takes all the heads together, rather than each apart.
    pub across_heads: bool,
    /// Whether each head of the values gets a weightless norm too.
    pub values: bool,
}

impl QkvNorms {
    pub const PER_HEAD: Self =
        Self { modules: Some(["q_norm", "k_norm"]), across_heads: false, values: false };
    pub const ACROSS_HEADS: Self = Self { across_heads: true, ..Self::PER_HEAD };
}

impl Attention {
    pub fn new(config: &Config) -> Result<Self> {
        let plain = Self::without_rope(config)?;
        Ok(Self {
            rotary: Some(Rotary::new(config, plain.head_dim)?),
            local_rotary: Rotary::stated_local(config, plain.head_dim)?,
            query_scale: Rotary::query_scale(config)?,
            ..plain
        })
    }

    pub fn without_rope(config: &Config) -> Result<Self> {
        let (hidden, heads) = (config.width("hidden_size")?, config.count("num_attention_heads")?);
        let kv_heads = config.maybe("num_key_value_heads", Config::count)?.unwrap_or(heads);
        ensure!(
            heads.is_multiple_of(kv_heads),
            config
                .invalid("num_key_value_heads", format_args!("a divisor of `num_attention_heads`, {heads}"))
        );
        let head_dim = config.maybe("head_dim", Config::count)?.unwrap_or(hidden / heads);
        ensure!(head_dim > 0, config.invalid("num_attention_heads", "no more than `hidden_size`"));
        ensure!(
            head_dim <= Config::MAX_COUNT,
            config.invalid(
                "num_attention_heads",
                format_args!("enough for heads of {} values at most", Config::MAX_COUNT)
            )
        );
        let bias = config.flag("attention_bias")?;
        Ok(Self {
            name: "self_attn",
            heads,
            kv_heads,
            head_dim,
            rotary: None,
            local_rotary: None,
            window: None,
            bidirectional: false,
            scale: (head_dim as f32).sqrt().recip(),
            query_scale: None,
            cap: None,
            qkv: Qkv::Separate,
            fused_name: "qkv_proj",
            qkv_bias: bias,
            out_bias: bias,
            out_name: "o_proj",
            qk_norm: None,
            norms: QkvNorms::PER_HEAD,
            sinks: false,
        })
    }

    pub fn with_window(&self, window: Option<usize>) -> Self {
        let rotary = window.and(self.local_rotary.clone()).or(self.rotary.clone());
        Self { window, rotary, ..self.clone() }
    }

    /// The queries and keys after RoPE, and the values.
    pub fn project(&self, g: &mut Graph, x: Value, w: &Weights) -> Result<[Value; 3]> {
        let (q_width, kv_width) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let q = self.projection(g, x, w, "q_proj", 0..q_width)?;
        let k = self.projection(g, x, w, "k_proj", q_width..q_width + kv_width)?;
        let mut v = match self.qkv {
            Qkv::KeysAsValues => k,
            _ => self.projection(g, x, w, "v_proj", q_width + kv_width..q_width + 2 * kv_width)?,
        };
        let q = self.prepare_queries(g, q, w)?;
        let k = self.normalise(g, k, self.norms.modules.map(|[_, keys]| w.at(keys)))?;
        let k = self.rotate(g, k)?;
        if self.norms.values {
            v = self.normalise(g, v, None)?;
        }
        Ok([q, k, v])
    }

    /// The queries alone, for a layer that attends to another's cache.
    pub fn queries(&self, g: &mut Graph, x: Value, w: &Weights) -> Result<Value> {
        let q = self.projection(g, x, w, "q_proj", 0..self.heads * self.head_dim)?;
        self.prepare_queries(g, q, w)
    }

    /// One of the input projections, which has these `rows` of a fused one.
    fn projection(
        &self,
        g: &mut Graph,
        x: Value,
        w: &Weights,
        name: &str,
        rows: Range<usize>,
    ) -> Result<Value> {
        let (dim, bias) = (self.head_dim, self.qkv_bias);
        let all = (self.heads + 2 * self.kv_heads) * dim;
        match (self.qkv, name) {
            (Qkv::Fused, _) => linear_part(g, x, w.at(self.fused_name), all, bias, (rows, all)),
            (Qkv::GatedQuery, "q_proj") => {
                linear_part(g, x, w.at(name), 2 * rows.len(), bias, (0..dim, 2 * dim))
            }
            _ => linear(g, x, w.at(name), rows.len(), bias),
        }
    }

    fn prepare_queries(&self, g: &mut Graph, q: Value, w: &Weights) -> Result<Value> {
        let mut q = self.normalise(g, q, self.norms.modules.map(|[queries, _]| w.at(queries)))?;
        if let Some(scale) = self.query_scale {
            let positions = g.positions();
            q = g.op(ops::POSITION_SCALE, [q, positions], scale)?;
        }
        self.rotate(g, q)
    }

    fn normalise(&self, g: &mut Graph, x: Value, module: Option<Weights>) -> Result<Value> {
        let Some(norm) = &self.qk_norm else { return Ok(x) };
        let len = if self.norms.across_heads { g.shape(x).width } else { self.head_dim };
        match module {
            Some(module) => norm.per_head(g, x, module, len),
            None => norm.weightless(g, x, len),
        }
    }

    fn rotate(&self, g: &mut Graph, x: Value) -> Result<Value> {
        self.rotary.as_ref().map_or(Ok(x), |rotary| rotary.apply(g, x))
    }

    /// Appends the keys and values to a new KV cache.
    pub fn remember(&self, g: &mut Graph, k: Value, v: Value) -> Result<PagedId> {
        let (heads, key_dim, window) = (self.kv_heads, self.head_dim, self.window);
        let cache = g.states.add_paged(Paged { heads, key_dim, values: Values::Own(key_dim), window });
        let [] = g.op_n(ops::KV_APPEND, [k, v], cache)?;
        Ok(cache)
    }

    pub fn attend(&self, g: &mut Graph, q: Value, cache: PagedId, w: &Weights) -> Result<Value> {
        let sinks = self.sinks.then(|| g.declare(w.at("sinks").vector(self.heads)));
        let looks_ahead = g.tower().is_some_and(|tower| tower.mask.looks_ahead(cache.layout.window));
        g.op(
            ops::ATTENTION,
            [q],
            ops::Attention { cache, scale: self.scale, cap: self.cap, sinks, looks_ahead },
        )
    }

    /// Attends to the keys and values of the query's own text.
    pub fn attend_both_ways(
        &self,
        g: &mut Graph,
        qkv: [Value; 3],
        bias: Option<RelativeBias>,
    ) -> Result<Value> {
        ensure!(self.cap.is_none() && !self.sinks, "bidirectional attention can't have a soft cap or sinks");
        let (head_dim, scale, radius) = (self.head_dim, self.scale, self.window.map(|window| window / 2));
        g.op(ops::BIDIRECTIONAL_ATTENTION, qkv, BidirectionalAttention { head_dim, scale, radius, bias })
    }

    /// Gates the heads' results by the block's input `x`, if the family does that, and projects them.
    pub fn output(&self, g: &mut Graph, x: Value, mut heads: Value, w: &Weights) -> Result<Value> {
        let (dim, width) = (self.head_dim, self.heads * self.head_dim);
        let gate = match self.qkv {
            Qkv::GatedQuery => {
                Some(linear_part(g, x, w.at("q_proj"), 2 * width, self.qkv_bias, (dim..2 * dim, 2 * dim))?)
            }
            Qkv::SeparateGate => Some(linear(g, x, w.at("gate_proj"), width, false)?),
            Qkv::Separate | Qkv::Fused | Qkv::KeysAsValues => None,
        };
        if let Some(gate) = gate {
            heads = g.op(ops::GATED, [gate, heads], Activation::Sigmoid)?;
        }
        linear(g, heads, w.at(self.out_name), g.shape(x).width, self.out_bias)
    }
}

impl Block for Attention {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let w = layer.at(self.name);
        let [q, k, v] = self.project(g, x, &w)?;
        let heads = if self.bidirectional {
            self.attend_both_ways(g, [q, k, v], None)?
        } else {
            let cache = self.remember(g, k, v)?;
            self.attend(g, q, cache, &w)?
        };
        self.output(g, x, heads, &w)
    }
}
