//! DeepSeek V3.2 and GLM-5. They are DeepSeek V3 with sparse attention: an indexer chooses the tokens that each query
//! sees. In GLM-5, a layer may reuse the choice of the one before.
//!
//! References:
//!
//! - [DeepSeek-V3.2](https://arxiv.org/abs/2512.02556)
//! - [`modeling_deepseek_v32.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/deepseek_v32/modeling_deepseek_v32.py)
//! - [`modeling_glm_moe_dsa.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/glm_moe_dsa/modeling_glm_moe_dsa.py)

use std::cell::Cell;

use celer_core::ops::{self, LayerNorm, Matmul};
use celer_core::{Architecture, Config, Graph, Kind, Role, Value, Weights, inventory};
use celer_layers::{
    Block, Decoder, Experts, Indexer, LatentAttention, Mlp, Result, linear, per_layer, sparse_layers,
};

inventory::submit! {
    Architecture::new(&["deepseek_v32"], deepseek).with_defaults(
        r#"{"first_k_dense_replace": 3, "index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048,
            "kv_lora_rank": 512, "max_position_embeddings": 163840, "n_group": 8, "n_shared_experts": 1,
            "norm_topk_prob": true, "num_experts": 256, "num_experts_per_tok": 8, "q_lora_rank": 1536,
            "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-6, "rope_interleave": true,
            "rope_theta": 1e4, "routed_scaling_factor": 2.5, "topk_group": 4, "v_head_dim": 128}"#,
    )
}

inventory::submit! {
    Architecture::new(&["glm_moe_dsa"], glm).with_turn_enders(&["<|user|>", "<|observation|>"]).with_defaults(
        r#"{"first_k_dense_replace": 3, "index_head_dim": 128, "index_n_heads": 32, "index_topk": 2048,
            "kv_lora_rank": 512, "max_position_embeddings": 202752, "n_group": 1, "n_shared_experts": 1,
            "norm_topk_prob": true, "num_experts": 256, "num_experts_per_tok": 8, "q_lora_rank": 2048,
            "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-5, "rope_interleave": true,
            "rope_theta": 1e4, "routed_scaling_factor": 2.5, "topk_group": 1, "v_head_dim": 256}"#,
    )
}

fn deepseek(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let mut attention = IndexedAttention::new(config)?;
    attention.indexer.rotary.rope.interleaved = false;
    build(g, config, w, attention, &vec![true; config.count("num_hidden_layers")?])
}

fn glm(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    config.only("indexer_rope_interleave", true)?;
    build(g, config, w, IndexedAttention::new(config)?, &indexed_layers(config)?)
}

fn build(
    g: &mut Graph,
    config: &Config,
    w: Weights,
    attention: IndexedAttention,
    indexed: &[bool],
) -> Result<Value> {
    let decoder = Decoder::new(config, w)?;
    let (mlp, experts) = (Mlp::new(config)?, Experts::balanced(config)?);
    let sparse = sparse_layers(config, config.get("first_k_dense_replace")?)?;

    let mut x = decoder.embed(g)?;
    for (index, layer) in decoder.layers().enumerate() {
        if indexed[index] {
            attention.chosen.set(None);
        } else {
            g.ignore(layer.at("self_attn.indexer"));
        }
        x = decoder.layer(g, x, &layer, &attention, if sparse[index] { &experts } else { &mlp })?;
    }
    decoder.head(g, x)
}

/// For each layer, whether it has an indexer of its own. A config says so with a list, a string or a period.
fn indexed_layers(config: &Config) -> Result<Vec<bool>> {
    const PATTERN: &str = "index_topk_pattern";
    let period = config.optional::<usize>("index_topk_freq")?.unwrap_or(1).max(1);
    let offset = config.optional::<usize>("index_skip_topk_offset")?.unwrap_or(2);
    let usual = |index: usize| {
        if (index + 1).saturating_sub(offset).is_multiple_of(period) { "full" } else { "shared" }.to_owned()
    };
    let key = if config.states("indexer_types") { "indexer_types" } else { PATTERN };
    let types = match config.optional::<String>(key) {
        Ok(Some(letters)) => letters.chars().map(String::from).collect(),
        _ => per_layer(config, key, usual)?,
    };
    let own = |kind: &String| match kind.as_str() {
        "full" | "F" => Some(true),
        "shared" | "S" => Some(false),
        _ => None,
    };
    let depth = config.count("num_hidden_layers")?;
    let layers = types.iter().map(own).collect::<Option<Vec<_>>>().filter(|own| own.len() == depth && own[0]);
    layers.ok_or_else(|| config.invalid(key, "`full` or `shared` for each layer, and `full` for the first"))
}

struct IndexedAttention {
    latent: LatentAttention,
    indexer: Indexer,
    /// The latest choice of tokens. A layer that finds none makes one.
    chosen: Cell<Option<Value>>,
}

impl IndexedAttention {
    fn new(config: &Config) -> Result<Self> {
        let latent = LatentAttention::new(config)?;
        let indexer = Indexer {
            heads: config.count("index_n_heads")?,
            period: 1,
            top_k: config.width("index_topk")?,
            rotary: latent.rotary.for_heads_of(config.count("index_head_dim")?),
        };
        Ok(Self { latent, indexer, chosen: Cell::new(None) })
    }

    fn choose(&self, g: &mut Graph, [x, query_input]: [Value; 2], w: &Weights) -> Result<Value> {
        let (heads, dim) = (self.indexer.heads, self.indexer.head_dim());
        let q = linear(g, query_input, w.at("wq_b"), heads * dim, false)?;
        let k = linear(g, x, w.at("wk"), dim, false)?;
        let (gain, bias) = (g.declare(w.at("k_norm").gain(dim)), g.declare(w.at("k_norm.bias").vector(dim)));
        let k = g.op(ops::LAYER_NORM, [k], LayerNorm { gain, bias, eps: 1e-6, is_in_stream: false })?;
        let weight = g.declare(w.at("weights_proj").matrix(heads, g.shape(x).width).with_role(Role::Router));
        let head_weights = g.op(ops::MATMUL, [x], Matmul { kind: Kind::Exact, ..Matmul::new(weight) })?;
        self.indexer.choose(g, [q, k], Some(head_weights))
    }
}

impl Block for IndexedAttention {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let w = layer.at("self_attn");
        let inputs = [x, self.latent.query_input(g, x, &w)?];
        if self.chosen.get().is_none() {
            self.chosen.set(Some(self.choose(g, inputs, &w.at("indexer"))?));
        }
        self.latent.attend(g, inputs, self.chosen.get(), &w)
    }
}
