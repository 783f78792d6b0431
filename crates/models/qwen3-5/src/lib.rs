//! Qwen3.5's text model, dense and with experts, and Qwen3-Next before it. Most layers use Gated DeltaNet, a linear
//! attention whose recurrent state has a fixed size. The others use full attention with an output gate.
//!
//! References:
//!
//! - [Qwen3.5: Towards Native Multimodal Agents](https://qwen.ai/blog?id=qwen3.5)
//! - [Gated Delta Networks: Improving Mamba2 with Delta Rule](https://arxiv.org/abs/2412.06464)
//! - [`modeling_qwen3_5.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/qwen3_5/modeling_qwen3_5.py)
//! - [`modeling_qwen3_5_moe.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/qwen3_5_moe/modeling_qwen3_5_moe.py)
//! - [`modeling_qwen3_next.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/qwen3_next/modeling_qwen3_next.py)

use celer_core::{Architecture, Config, Graph, Value, Weights, inventory};
use celer_layers::{
    Attention, Block, Decoder, DeltaNet, DeltaProjections, Experts, Mlp, Mtp, Qkv, Result, layer_types,
    stepped_sparse_layers,
};

inventory::submit! {
    Architecture::new(&["qwen3_5", "qwen3_5_text"], dense).with_own_head(own_head).with_turn_enders(&["<|im_end|>"]).with_defaults(
        r#"{"full_attention_interval": 4, "head_dim": 256, "hidden_size": 4096, "intermediate_size": 12288,
            "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_num_key_heads": 16,
            "linear_num_value_heads": 32, "linear_value_head_dim": 128, "max_position_embeddings": 32768,
            "num_attention_heads": 16, "num_hidden_layers": 32, "num_key_value_heads": 4,
            "partial_rotary_factor": 0.25, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "vocab_size": 248320}"#,
    )
}

inventory::submit! {
    Architecture::new(&["qwen3_5_moe", "qwen3_5_moe_text"], with_experts)
        .with_own_head(own_head).with_turn_enders(&["<|im_end|>"])
        .with_defaults(
            r#"{"full_attention_interval": 4, "head_dim": 256, "hidden_size": 2048, "linear_conv_kernel_dim": 4,
                "linear_key_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
                "linear_value_head_dim": 128, "max_position_embeddings": 32768, "moe_intermediate_size": 512,
                "num_attention_heads": 16, "num_experts": 256, "num_experts_per_tok": 8,
                "num_hidden_layers": 40, "num_key_value_heads": 2, "partial_rotary_factor": 0.25,
                "rms_norm_eps": 1e-6, "rope_theta": 1e4, "shared_expert_intermediate_size": 512,
                "vocab_size": 248320}"#,
        )
}

inventory::submit! {
    Architecture::new(&["qwen3_next"], next).with_own_head(own_head).with_turn_enders(&["<|im_end|>"]).with_defaults(
        r#"{"decoder_sparse_step": 1, "full_attention_interval": 4, "head_dim": 256, "intermediate_size": 5632,
            "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_num_key_heads": 16,
            "linear_num_value_heads": 32, "linear_value_head_dim": 128, "max_position_embeddings": 32768,
            "mlp_only_layers": [], "moe_intermediate_size": 512, "norm_topk_prob": true, "num_experts": 512,
            "num_experts_per_tok": 10, "num_key_value_heads": 2, "partial_rotary_factor": 0.25,
            "rms_norm_eps": 1e-6, "rope_theta": 1e4, "shared_expert_intermediate_size": 512}"#,
    )
}

fn own_head(config: &Config) -> Result<Option<Weights>> {
    Mtp::root(Mtp::in_own_module(config))
}

fn dense(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let mlp = Mlp::new(config)?;
    build(g, config, w, DeltaProjections::Separate, |_| &mlp)
}

fn with_experts(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    config.only("norm_topk_prob", true)?;
    let experts = Experts::with_gated_shared_expert(config)?;
    build(g, config, w, DeltaProjections::Separate, |_| &experts)
}

fn next(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let (mlp, mut experts) = (Mlp::new(config)?, Experts::with_gated_shared_expert(config)?);
    experts.route.normalize = config.flag("norm_topk_prob")?;
    let sparse = stepped_sparse_layers(config)?;
    build(g, config, w, DeltaProjections::ByKeyHead, |index| if sparse[index] { &experts } else { &mlp })
}

fn build<'a>(
    g: &mut Graph,
    config: &Config,
    w: Weights,
    projections: DeltaProjections,
    mlp_of: impl Fn(usize) -> &'a dyn Block,
) -> Result<Value> {
    config.only("attn_output_gate", true)?;
    let interval = config.count("full_attention_interval")?;
    let recurrent = layer_types(config, "linear_attention", |index| (index + 1) % interval > 0)?;
    let delta_net = DeltaNet::new(config, projections)?;

    let mut decoder = Decoder::new(config, w)?;
    decoder.norm = delta_net.offset_norm(config, &decoder, &recurrent)?;
    let attention =
        Attention { qkv: Qkv::GatedQuery, qk_norm: Some(decoder.norm.clone()), ..Attention::new(config)? };

    let mut x = decoder.embed(g)?;
    for (index, layer) in decoder.layers().enumerate() {
        x = decoder.layer(
            g,
            x,
            &layer,
            if recurrent[index] { &delta_net } else { &attention },
            mlp_of(index),
        )?;
    }
    decoder.head_with_mtp(g, x, Mtp::in_own_module(config)?, [&attention, mlp_of(decoder.depth - 1)])
}
