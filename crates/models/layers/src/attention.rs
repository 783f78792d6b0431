//! Grouped-query attention (GQA) with RoPE, and the choice of which layers use a sliding window.
//!
//! References:
//!
//! - [GQA](https://arxiv.org/abs/2305.13245)
//! - [Attention sinks](https://arxiv.org/abs/2309.17453), in the learned form that
//!   [gpt-oss](https://arxiv.org/abs/2508.10925) uses
//! - [Gated attention](https://arxiv.org/abs/2505.06708)

use anyhow::{Result, ensure};
use celer_core::ops::{self, Activation};
use celer_core::{Config, Graph, Paged, PagedId, Value, Values, Weights};

use crate::rope::SLIDING;
use crate::{Block, Norm, Rotary, linear, linear_part};

#[derive(Clone, Debug)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub rotary: Rotary,
    /// The RoPE of sliding-window layers, if it differs. [`with_window`](Self::with_window) switches to it.
    pub local_rotary: Option<Rotary>,
    pub window: Option<usize>,
    /// Multiplies each `q · k`.
    pub scale: f32,
    /// The soft cap on the scaled scores, which become `cap * tanh(score / cap)`.
    pub cap: Option<f32>,
    pub qkv: Qkv,
    pub qkv_bias: bool,
    pub out_bias: bool,
    /// Normalises each head of the queries and keys before RoPE.
    pub qk_norm: Option<Norm>,
    /// Whether each head has an attention sink: a learned score that joins the softmax but has no value.
    pub sinks: bool,
}

/// How the input projections are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Qkv {
    Separate,
    /// One `qkv_proj` holds all three.
    Fused,
    /// After each head's query, `q_proj` holds a sigmoid gate for that head's result.
    GatedQuery,
}

impl Attention {
    pub fn new(config: &Config) -> Result<Self> {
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
            heads,
            kv_heads,
            head_dim,
            rotary: Rotary::new(config, head_dim)?,
            local_rotary: Rotary::stated_local(config, head_dim)?,
            window: None,
            scale: (head_dim as f32).sqrt().recip(),
            cap: None,
            qkv: Qkv::Separate,
            qkv_bias: bias,
            out_bias: bias,
            qk_norm: None,
            sinks: false,
        })
    }

    pub fn with_window(&self, window: Option<usize>) -> Self {
        let rotary = window.and(self.local_rotary.as_ref()).unwrap_or(&self.rotary).clone();
        Self { window, rotary, ..self.clone() }
    }

    /// The queries and keys after RoPE, and the values.
    pub fn project(&self, g: &mut Graph, x: Value, w: &Weights) -> Result<[Value; 3]> {
        let (dim, bias) = (self.head_dim, self.qkv_bias);
        let (q_width, kv_width) = (self.heads * dim, self.kv_heads * dim);
        let all = q_width + 2 * kv_width;
        let mut project = |name, start, width| match (self.qkv, name) {
            (Qkv::Fused, _) => linear_part(g, x, w.at("qkv_proj"), all, bias, (start..start + width, all)),
            (Qkv::GatedQuery, "q_proj") => linear_part(g, x, w.at(name), 2 * width, bias, (0..dim, 2 * dim)),
            _ => linear(g, x, w.at(name), width, bias),
        };
        let mut q = project("q_proj", 0, q_width)?;
        let mut k = project("k_proj", q_width, kv_width)?;
        let v = project("v_proj", q_width + kv_width, kv_width)?;
        if let Some(norm) = &self.qk_norm {
            q = norm.per_head(g, q, w.at("q_norm"), dim)?;
            k = norm.per_head(g, k, w.at("k_norm"), dim)?;
        }
        Ok([self.rotary.apply(g, q)?, self.rotary.apply(g, k)?, v])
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
        g.op(ops::ATTENTION, [q], ops::Attention { cache, scale: self.scale, cap: self.cap, sinks })
    }
}

impl Block for Attention {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let (w, dim) = (layer.at("self_attn"), self.head_dim);
        let [q, k, v] = self.project(g, x, &w)?;
        let cache = self.remember(g, k, v)?;
        let mut h = self.attend(g, q, cache, &w)?;
        if self.qkv == Qkv::GatedQuery {
            let rows = 2 * self.heads * dim;
            let gate = linear_part(g, x, w.at("q_proj"), rows, self.qkv_bias, (dim..2 * dim, 2 * dim))?;
            h = g.op(ops::GATED, [gate, h], Activation::Sigmoid)?;
        }
        linear(g, h, w.at("o_proj"), g.shape(x).width, self.out_bias)
    }
}

/// For each layer, whether `layer_types` calls it `kind` rather than `full_attention`. Without that list,
/// `usual` decides from the layer's index.
pub fn layer_types(config: &Config, kind: &str, usual: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
    let depth = config.count("num_hidden_layers")?;
    let Some(types) = config.optional::<Vec<String>>("layer_types")? else {
        return Ok((0..depth).map(usual).collect());
    };
    ensure!(
        types.len() == depth,
        "the config's `layer_types` lists {} layers, but `num_hidden_layers` is {depth}",
        types.len()
    );
    let check = |found: &String| {
        ensure!(
            found == kind || found == "full_attention",
            "the config's `layer_types` has `{found}`, but this family has only `{kind}` and `full_attention`"
        );
        Ok(found == kind)
    };
    types.iter().map(check).collect()
}

/// Each layer's sliding window. Without `layer_types`, `slides` says which layers have one.
pub fn windows(config: &Config, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
    let window = |slides| if slides { config.maybe("sliding_window", Config::length) } else { Ok(None) };
    layer_types(config, SLIDING, slides)?.into_iter().map(window).collect()
}
