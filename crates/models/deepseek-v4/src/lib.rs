//! DeepSeek V4. It has several residual streams, attention over a window and over pooled groups of earlier tokens, and
//! experts that the first layers choose by token id.
//!
//! References:
//!
//! - [mHC: Manifold-Constrained Hyper-Connections](https://arxiv.org/abs/2512.24880)
//! - [`modeling_deepseek_v4.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/deepseek_v4/modeling_deepseek_v4.py)

mod attention;
mod experts;
mod layer_kinds;
mod names;
mod streams;

use celer_core::{Architecture, Config, Graph, Value, Weights, inventory};
use celer_layers::{Block, Decoder, Result, repeat};

use self::attention::CompressedAttention;
use self::experts::{HashedExperts, hashed_layers};
use self::streams::Streams;

inventory::submit! {
    Architecture::new(&["deepseek_v4"], build).with_defaults(
        r#"{"compress_rope_theta": 1.6e5, "hc_eps": 1e-6, "hc_mult": 4, "hc_sinkhorn_iters": 20, "head_dim": 512,
            "index_head_dim": 128, "index_n_heads": 64, "index_topk": 512, "max_position_embeddings": 1048576,
            "num_experts": 256, "num_experts_per_tok": 6, "num_hash_layers": 3, "o_groups": 8, "o_lora_rank": 1024,
            "q_lora_rank": 1024, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "routed_scaling_factor": 1.5,
            "sliding_window": 128, "swiglu_limit": 10.0}"#,
    )
}

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    g.rename_tensors(names::RENAMES);
    let decoder = Decoder::new(config, w.clone())?;
    let streams = Streams::new(config)?;
    let attention = CompressedAttention::of_each_layer(config)?;
    let (routed, is_hashed) = (experts::routed(config)?, hashed_layers(config)?);
    let hashed = HashedExperts { experts: &routed, vocab: config.width("vocab_size")? };

    let embeddings = decoder.embed(g)?;
    let mut x = repeat(g, embeddings, streams.count)?;
    for (index, layer) in decoder.layers().enumerate() {
        let mlp: &dyn Block = if is_hashed[index] { &hashed } else { &routed };
        x = streams.add_block(g, x, &layer, ["attn_hc", "input_layernorm"], &attention[index])?;
        x = streams.add_block(g, x, &layer, ["ffn_hc", "post_attention_layernorm"], mlp)?;
        x = decoder.select_if_last(g, x, &layer)?;
    }
    let x = streams.join(g, x, &w.at("model.hc_head"))?;
    decoder.head(g, x)
}
