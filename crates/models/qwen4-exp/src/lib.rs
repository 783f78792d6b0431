//! The text model of Qwen4-Exp. It is Qwen3.5 with several gated residual streams, embeddings of hashed n-grams, and an
//! indexer that chooses the groups of tokens that attention sees.
//!
//! Reference: [`modeling_qwen4_exp.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/qwen4_exp/modeling_qwen4_exp.py).

mod attention;
mod ngram_layer;
mod ngram_table;
mod streams;

use celer_core::ops::{self, Activation};
use celer_core::{Architecture, Config, Graph, Value, Weights, inventory};
use celer_layers::{Block, Decoder, DeltaNet, DeltaProjections, Experts, Result, layer_types, repeat};

use self::attention::IndexedAttention;
use self::ngram_layer::NgramLayer;
use self::streams::Streams;

inventory::submit! {
    Architecture::new(&["qwen4_exp", "qwen4_exp_text"], build).with_turn_enders(&["<|im_end|>"]).with_defaults(
        r#"{"full_attention_interval": 4, "hc_count": 4, "hc_lowrank": 320, "head_dim": 256, "heads_per_ngram": 8,
            "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_num_key_heads": 16,
            "linear_num_value_heads": 32, "linear_value_head_dim": 128, "make_ngram_vocab_size_divisible_by": 128,
            "max_position_embeddings": 32768, "moe_intermediate_size": 512, "ngram_size": 3,
            "ngram_vocab_size_base": 20000000, "norm_topk_prob": true, "num_experts": 512, "num_experts_per_tok": 10,
            "num_key_value_heads": 2, "ple_conv_kernel_size": 4, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "seed": 1234,
            "shared_expert_intermediate_size": 512, "split_ngram_parts": 512}"#,
    )
}

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let decoder = Decoder::new(config, w.clone())?;
    let interval = config.count("full_attention_interval")?;
    let recurrent = layer_types(config, "linear_attention", |index| (index + 1) % interval > 0)?;
    let delta_net = delta_net(config)?;
    let norm = delta_net.offset_norm(config, &decoder, &recurrent)?;
    let (streams, attention) = (Streams::new(config, &norm)?, IndexedAttention::new(config, &norm)?);
    let mut experts = Experts::with_gated_shared_expert(config)?;
    experts.route.normalize = config.flag("norm_topk_prob")?;
    let ngram_layers = NgramLayer::of_each_layer(config, &norm)?;

    let embeddings = decoder.embed(g)?;
    let mut x = repeat(g, embeddings, streams.count)?;
    for (index, layer) in decoder.layers().enumerate() {
        if let Some(ngrams) = &ngram_layers[index] {
            let h = ngrams.apply(g, x, &layer)?;
            x = g.op(ops::ADD, [x, h], 1.0)?;
        }
        let mixer: &dyn Block = if recurrent[index] { &delta_net } else { &attention };
        x = streams.add_block(g, x, &layer, "attn_hyper_connection", mixer)?;
        x = decoder.select_if_last(g, x, &layer)?;
        x = streams.add_block(g, x, &layer, "mlp_hyper_connection", &experts)?;
    }
    let x = streams.join(g, x, &w.at("model.hyper_connection_mixer"))?;
    decoder.logits(g, x)
}

fn delta_net(config: &Config) -> Result<DeltaNet> {
    let gate = match config.optional::<String>("output_gate_type")?.as_deref() {
        None | Some("silu") => Activation::Silu,
        Some("sigmoid") => Activation::Sigmoid,
        Some(_) => return Err(config.invalid("output_gate_type", "silu or sigmoid")),
    };
    Ok(DeltaNet { gate, ..DeltaNet::new(config, DeltaProjections::Separate)? })
}
