//! Qwen3.5's text model, dense and with experts. Most layers use Gated DeltaNet, a linear attention whose
//! recurrent state has a fixed size. The others use full attention with an output gate.
//!
//! References:
//!
//! - [Qwen3.5: Towards Native Multimodal Agents](https://qwen.ai/blog?id=qwen3.5)
//! - [Gated Delta Networks: Improving Mamba2 with Delta Rule](https://arxiv.org/abs/2412.06464)
//! - [`modeling_qwen3_5.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/qwen3_5/modeling_qwen3_5.py)
//! - [`modeling_qwen3_5_moe.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/qwen3_5_moe/modeling_qwen3_5_moe.py)

use celer_core::ops::{self, Activation, CausalConv, DeltaRule};
use celer_core::{Architecture, Config, Declared, Graph, Role, Value, Weights, inventory};
use celer_layers::{
    Attention, Block, Decoder, Experts, Mlp, Norm, Qkv, Result, SharedExperts, layer_types, linear,
};

inventory::submit! {
    Architecture::new(&["qwen3_5", "qwen3_5_text"], dense).with_turn_enders(&["<|im_end|>"]).with_defaults(
        r#"{"full_attention_interval": 4, "head_dim": 256, "hidden_size": 4096, "intermediate_size": 12288,
            "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_num_key_heads": 16,
            "linear_num_value_heads": 32, "linear_value_head_dim": 128, "max_position_embeddings": 32768,
            "num_attention_heads": 16, "num_hidden_layers": 32, "num_key_value_heads": 4,
            "partial_rotary_factor": 0.25, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "vocab_size": 248320}"#,
    )
}

inventory::submit! {
    Architecture::new(&["qwen3_5_moe", "qwen3_5_moe_text"], with_experts)
        .with_turn_enders(&["<|im_end|>"])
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

fn dense(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    build(g, config, w, &Mlp::new(config)?)
}

fn with_experts(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    config.only("norm_topk_prob", true)?;
    let mut experts = Experts::new(config, "moe_intermediate_size")?;
    let mlp =
        Mlp::sized("shared_expert", config.width("shared_expert_intermediate_size")?, experts.activation);
    experts.shared = Some(SharedExperts { mlp, gate: Some("shared_expert_gate") });
    build(g, config, w, &experts)
}

fn build(g: &mut Graph, config: &Config, w: Weights, mlp: &dyn Block) -> Result<Value> {
    config.only("attn_output_gate", true)?;
    let interval = config.count("full_attention_interval")?;
    let recurrent = layer_types(config, "linear_attention", |index| (index + 1) % interval > 0)?;
    let delta_net = DeltaNet::new(config)?;

    // The published norms multiply by `1 + weight`, but MLX's checkpoints have the 1 already added. MLX also
    // reorders the convolution's axes, so that tensor's shape tells the two kinds apart.
    let mut decoder = Decoder::new(config, w)?;
    let first_recurrent = decoder.layers().zip(&recurrent).find(|(_, recurrent)| **recurrent);
    let Some((layer, _)) = first_recurrent else {
        return Err(config.invalid("layer_types", "a list with some `linear_attention`"));
    };
    decoder.norm.whole_beside = Some((layer.at("linear_attn.conv1d.weight"), delta_net.mlx_taps().into()));
    let attention =
        Attention { qkv: Qkv::GatedQuery, qk_norm: Some(decoder.norm.clone()), ..Attention::new(config)? };

    let mut x = decoder.embed(g)?;
    for (layer, recurrent) in decoder.layers().zip(recurrent) {
        x = decoder.layer(g, x, &layer, if recurrent { &delta_net } else { &attention }, mlp)?;
    }
    decoder.head(g, x)
}

struct DeltaNet {
    key_heads: usize,
    key_dim: usize,
    value_heads: usize,
    value_dim: usize,
    taps: usize,
    norm: Norm,
}

impl DeltaNet {
    fn new(config: &Config) -> Result<Self> {
        config.only("hidden_act", "silu")?;
        Ok(Self {
            key_heads: config.count("linear_num_key_heads")?,
            key_dim: config.count("linear_key_head_dim")?,
            value_heads: config.count("linear_num_value_heads")?,
            value_dim: config.count("linear_value_head_dim")?,
            taps: config.count("linear_conv_kernel_dim")?,
            norm: Norm::new(config)?,
        })
    }

    /// The queries, keys and values, side by side.
    fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }

    fn mlx_taps(&self) -> [usize; 3] {
        [self.channels(), self.taps, 1]
    }

    fn convolve(&self, g: &mut Graph, x: Value, module: Weights) -> Result<Value> {
        let taps = Declared::matrix(self.channels(), self.taps, module.weight(&self.mlx_taps()));
        let taps = g.declare(taps.with_role(Role::Small));
        let state = g.states.add_recurrent(self.channels() * (self.taps - 1));
        g.op(ops::CAUSAL_CONV, [x], CausalConv { taps, state })
    }
}

impl Block for DeltaNet {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let Self { key_dim, value_dim, value_heads, .. } = *self;
        let (keys, values) = (self.key_heads * key_dim, value_heads * value_dim);
        let w = layer.at("linear_attn");
        let qkv = linear(g, x, w.at("in_proj_qkv"), self.channels(), false)?;
        let gate = linear(g, x, w.at("in_proj_z"), values, false)?;
        let decay = linear(g, x, w.at("in_proj_a"), value_heads, false)?;
        let rate = linear(g, x, w.at("in_proj_b"), value_heads, false)?;

        let qkv = self.convolve(g, qkv, w.at("conv1d"))?;
        let q = g.op(ops::SLICE, [qkv], 0..keys)?;
        let k = g.op(ops::SLICE, [qkv], keys..2 * keys)?;
        let v = g.op(ops::SLICE, [qkv], 2 * keys..self.channels())?;
        let [a_log, dt_bias] = ["A_log", "dt_bias"].map(|name| g.declare(w.at(name).vector(value_heads)));
        let state = g.states.add_recurrent(values * key_dim);
        let rule = DeltaRule { key_dim, value_dim, a_log, dt_bias, state };
        let h = g.op(ops::DELTA_RULE, [q, k, v, decay, rate], rule)?;

        let h = self.norm.per_head(g, h, w.at("norm"), value_dim)?;
        let h = g.op(ops::GATED, [gate, h], Activation::Silu)?;
        linear(g, h, w.at("out_proj"), g.shape(x).width, false)
    }
}
