//! BERT, and the encoders that keep its layers: RoBERTa, XLM-RoBERTa and MPNet. They have learned positions, and a
//! LayerNorm after each residual sum. MPNet adds a relative bias to every layer's attention scores.
//!
//! References:
//!
//! - [BERT](https://arxiv.org/abs/1810.04805)
//! - [RoBERTa](https://arxiv.org/abs/1907.11692)
//! - [XLM-RoBERTa](https://arxiv.org/abs/1911.02116)
//! - [MPNet](https://arxiv.org/abs/2004.09297)
//! - [`modeling_bert.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/bert/modeling_bert.py)
//! - [`modeling_mpnet.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/mpnet/modeling_mpnet.py)

use celer_core::ops::{self, Activation, RelativeBias};
use celer_core::{Architecture, Config, Graph, Readout, Role, Value, Weights, inventory};
use celer_layers::{Attention, Block, Embeddings, LayerNorm, Mlp, Result, first_token_head, linear};

inventory::submit! {
    Architecture::new(&["bert"], bert).encoder().with_defaults(
        r#"{"hidden_act": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512, "type_vocab_size": 2}"#,
    )
}

inventory::submit! {
    Architecture::new(&["roberta", "xlm-roberta"], roberta).encoder().with_defaults(
        r#"{"hidden_act": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512, "pad_token_id": 1,
            "type_vocab_size": 2}"#,
    )
}

inventory::submit! {
    Architecture::new(&["mpnet"], mpnet).encoder().with_defaults(
        r#"{"hidden_act": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512}"#,
    )
}

/// A checkpoint that has a head puts the family's name before the encoder's, and the first BERTs kept TensorFlow's
/// names for a norm's weights.
const RENAMES: [(&str, &str); 11] = [
    ("bert.embeddings", "embeddings"),
    ("bert.encoder", "encoder"),
    ("bert.pooler", "pooler"),
    ("roberta.embeddings", "embeddings"),
    ("roberta.encoder", "encoder"),
    ("roberta.pooler", "pooler"),
    ("mpnet.embeddings", "embeddings"),
    ("mpnet.encoder", "encoder"),
    ("mpnet.pooler", "pooler"),
    ("LayerNorm.gamma", "LayerNorm.weight"),
    ("LayerNorm.beta", "LayerNorm.bias"),
];

/// The heads that an encoder may have been trained with.
const HEADS: [&str; 4] = ["classifier", "cls", "lm_head", "pooler"];

/// MPNet's code has these built in, whatever its config says.
const MPNET_PADDING: u32 = 1;
const MPNET_BUCKETS: usize = 32;
const MPNET_MAX_DISTANCE: usize = 128;

fn bert(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let x =
        embed(g, config, &w, None)?.plus_token_types(g, config, w.at("embeddings.token_type_embeddings"))?;
    let x = encode(g, config, &w, x, &SelfAttention::new(config)?)?;
    read_out(g, x, &w, ["pooler.dense", "classifier"])
}

fn roberta(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let x = embed(g, config, &w, Some(config.get("pad_token_id")?))?;
    let x = x.plus_token_types(g, config, w.at("embeddings.token_type_embeddings"))?;
    let x = encode(g, config, &w, x, &SelfAttention::new(config)?)?;
    read_out(g, x, &w, ["classifier.dense", "classifier.out_proj"])
}

fn mpnet(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    config.only("relative_attention_num_buckets", MPNET_BUCKETS)?;
    let table =
        w.at("encoder.relative_attention_bias").matrix(MPNET_BUCKETS, config.count("num_attention_heads")?);
    let reach = MPNET_MAX_DISTANCE as isize;
    let attention = SelfAttention {
        modules: ["attn.q", "attn.k", "attn.v", "attn.o"],
        norm: "attention.LayerNorm",
        bias: Some(RelativeBias {
            table: g.declare(table.with_role(Role::Small)),
            buckets: (-reach..=reach).map(mpnet_bucket).collect(),
        }),
        ..SelfAttention::new(config)?
    };
    let x = embed(g, config, &w, Some(MPNET_PADDING))?;
    let x = encode(g, config, &w, x, &attention)?;
    read_out(g, x, &w, ["classifier.dense", "classifier.out_proj"])
}

/// Half of the buckets are for the keys after the query. In each half, the nearest keys have a bucket each, and the
/// other buckets widen geometrically.
fn mpnet_bucket(key_after_query: isize) -> usize {
    let (half, exact) = (MPNET_BUCKETS / 2, MPNET_BUCKETS / 4);
    let distance = key_after_query.unsigned_abs();
    let growth = (distance as f32 / exact as f32).log2() / ((MPNET_MAX_DISTANCE / exact) as f32).log2();
    let bucket = if distance < exact { distance } else { exact + (growth * (half - exact) as f32) as usize };
    bucket.min(half - 1) + if key_after_query > 0 { half } else { 0 }
}

fn embed(g: &mut Graph, config: &Config, w: &Weights, padding: Option<u32>) -> Result<Embeddings> {
    config.only("position_embedding_type", "absolute")?;
    let words = Embeddings::of_tokens(g, config, w.at("embeddings.word_embeddings"))?;
    words.plus_positions(g, config, w.at("embeddings.position_embeddings"), padding)
}

fn encode(
    g: &mut Graph,
    config: &Config,
    w: &Weights,
    x: Embeddings,
    attention: &SelfAttention,
) -> Result<Value> {
    config.only("is_decoder", false)?;
    g.rename_tensors(&RENAMES);
    let norm = LayerNorm::read(config, "layer_norm_eps")?;
    let mlp = FeedForward {
        width: config.width("intermediate_size")?,
        gate: Mlp::self_gate(config, "hidden_act")?,
    };

    let mut x = norm.apply_to_stream(g, x.sum, w.at("embeddings.LayerNorm"))?;
    for layer in w.at("encoder.layer").each().take(config.count("num_hidden_layers")?) {
        x = norm.add_block(g, x, &layer, attention, attention.norm)?;
        x = norm.add_block(g, x, &layer, &mlp, "output.LayerNorm")?;
    }
    Ok(x.exact)
}

fn read_out(g: &mut Graph, x: Value, w: &Weights, [dense, out]: [&str; 2]) -> Result<Value> {
    HEADS.iter().for_each(|head| g.ignore(w.at(head)));
    if g.readout == Readout::Score { first_token_head(g, x, w.at(dense), w.at(out)) } else { Ok(x) }
}

struct SelfAttention {
    heads: Attention,
    /// Those of the queries, the keys, the values and the output, within a layer's `attention`.
    modules: [&'static str; 4],
    /// The module of the norm that follows it.
    norm: &'static str,
    bias: Option<RelativeBias>,
}

impl SelfAttention {
    fn new(config: &Config) -> Result<Self> {
        Ok(Self {
            heads: Attention::without_rope(config)?,
            modules: ["self.query", "self.key", "self.value", "output.dense"],
            norm: "attention.output.LayerNorm",
            bias: None,
        })
    }
}

impl Block for SelfAttention {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let hidden = g.shape(x).width;
        let [q, k, v, out] = self.modules.map(|module| layer.at("attention").at(module));
        let qkv =
            [linear(g, x, q, hidden, true)?, linear(g, x, k, hidden, true)?, linear(g, x, v, hidden, true)?];
        let heads = self.heads.attend_both_ways(g, qkv, self.bias.clone())?;
        linear(g, heads, out, hidden, true)
    }
}

struct FeedForward {
    width: usize,
    gate: Activation,
}

impl Block for FeedForward {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let h = linear(g, x, layer.at("intermediate.dense"), self.width, true)?;
        let h = g.op(ops::GATED, [h, h], self.gate)?;
        linear(g, h, layer.at("output.dense"), g.shape(x).width, true)
    }
}
