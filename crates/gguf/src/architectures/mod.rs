//! What llama.cpp's converter does to each family, and how that is undone.

mod deepseek;
mod deepseek_v4;
mod encoders;
mod gemma;
mod hybrid;
mod llama;
mod qwen;

use anyhow::{Result, bail};

use crate::model::Model;
use crate::tensors::Renames;

/// One of the values of `general.architecture`, with any others that mean the same.
pub(crate) struct Architecture {
    names: &'static [&'static str],
    /// States the config, and rearranges the tensors.
    pub(crate) restore: fn(&mut Model) -> Result<()>,
    /// The names that differ from [`USUAL_NAMES`].
    pub(crate) renames: Renames,
    /// The whole name of a layer's tensor, from the model's depth, the layer's number and the name within it.
    pub(crate) in_layer: fn(usize, usize, &str) -> String,
}

impl Architecture {
    const fn new(names: &'static [&'static str], restore: fn(&mut Model) -> Result<()>) -> Self {
        Self {
            names,
            restore,
            renames: &[],
            in_layer: |_, layer, name| format!("model.layers.{layer}.{name}"),
        }
    }

    const fn renaming(self, renames: Renames) -> Self {
        Self { renames, ..self }
    }

    pub(crate) fn find(name: &str) -> Result<&'static Self> {
        let families =
            [llama::ALL, gemma::ALL, qwen::ALL, deepseek::ALL, deepseek_v4::ALL, hybrid::ALL, encoders::ALL];
        let all = families.into_iter().flatten();
        match all.clone().find(|architecture| architecture.names.contains(&name)) {
            Some(architecture) => Ok(architecture),
            None if name == crate::towers::ARCHITECTURE => {
                bail!("it holds only a vision tower; give the model's own file, and this one as --mmproj")
            }
            None => {
                let mut known = Vec::from_iter(all.flat_map(|architecture| architecture.names).copied());
                known.sort_unstable();
                bail!("the GGUF architecture {name:.80?} is not supported; these are: {}", known.join(", "))
            }
        }
    }
}

/// Llama's names, with MLX's for stacks of experts and DeepSeek's for the rest.
pub(crate) const USUAL_NAMES: Renames = &[
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_sinks.weight", "self_attn.sinks"),
    ("attn_sinks", "self_attn.sinks"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    ("ffn_gate_exps", "mlp.switch_mlp.gate_proj"),
    ("ffn_up_exps", "mlp.switch_mlp.up_proj"),
    ("ffn_down_exps", "mlp.switch_mlp.down_proj"),
    ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
    ("nextn.eh_proj", "eh_proj"),
    ("nextn.embed_tokens", "embed_tokens"),
    ("nextn.enorm", "enorm"),
    ("nextn.hnorm", "hnorm"),
    ("nextn.shared_head_head", "shared_head.head"),
    ("nextn.shared_head_norm", "shared_head.norm"),
    // The steps that follow an embedder's pooling.
    ("dense_2", "2_Dense.linear"),
    ("dense_3", "3_Dense.linear"),
];
