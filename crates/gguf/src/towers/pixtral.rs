//! Pixtral, as Mistral 3 has it.

use anyhow::Result;
use serde_json::json;

use super::{Kind, Tower};
use crate::rope;

pub(super) const KIND: Kind = Kind {
    name: "pixtral",
    models: &[("mistral3", "mistral3"), ("llama", "mistral3")],
    placeholder: "[IMG]",
    ollama_names: &[
        ("v.patch_conv", "v.patch_embd"),
        ("v.encoder_norm", "v.pre_ln"),
        ("attn_norm", "ln1"),
        ("attn_output", "attn_out"),
        ("ffn_norm", "ln2"),
        ("mm.norm", "mm.input_norm"),
        ("mm.patch_merger.merging_layer", "mm.patch_merger"),
        ("mm.linear_1", "mm.1"),
        ("mm.linear_2", "mm.2"),
    ],
    restore,
    renames: &[&[
        ("v.patch_embd", "vision_tower.patch_conv"),
        ("v.pre_ln", "vision_tower.ln_pre"),
        ("ln1", "attention_norm"),
        ("attn_q", "attention.q_proj"),
        ("attn_k", "attention.k_proj"),
        ("attn_v", "attention.v_proj"),
        ("attn_out", "attention.o_proj"),
        ("ln2", "ffn_norm"),
        ("ffn_gate", "feed_forward.gate_proj"),
        ("ffn_up", "feed_forward.up_proj"),
        ("ffn_down", "feed_forward.down_proj"),
        ("mm.input_norm", "multi_modal_projector.norm"),
        ("mm.patch_merger", "multi_modal_projector.patch_merger.merging_layer"),
        ("mm.1", "multi_modal_projector.linear_1"),
        ("mm.2", "multi_modal_projector.linear_2"),
    ]],
    layers: "vision_tower.transformer.layers",
};

fn restore(tower: &mut Tower) -> Result<()> {
    let (head_dim, keys) = (tower.transformer()?, tower.keys);
    if !tower.is_ollamas() {
        rope::restore_halves(&mut tower.tensors, head_dim)?;
    }
    // This repeats a row of the text model's table.
    tower.tensors.remove("v.token_embd.img_break");
    tower.config["hidden_act"] =
        if keys.optional("use_gelu")? == Some(true) { "gelu" } else { "silu" }.into();
    tower.model["multimodal_projector_bias"] = tower.tensors.has("mm.1.bias").into();
    tower.processor["size"] = json!({"longest_edge": keys.count("vision.image_size")?});
    keys.copy(&mut tower.model, &[("spatial_merge_size", "vision.spatial_merge_size")])
}
