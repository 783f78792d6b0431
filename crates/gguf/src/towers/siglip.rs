//! SigLIP, as Gemma 3 and Idefics3 have it.

use anyhow::Result;
use serde_json::json;

use super::{Kind, Tower};
use crate::tensors::Renames;

const LAYER: Renames = &[
    ("ln1", "layer_norm1"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_out", "self_attn.out_proj"),
    ("ln2", "layer_norm2"),
    ("ffn_up", "mlp.fc1"),
    ("ffn_down", "mlp.fc2"),
];

pub(super) const GEMMA3: Kind = Kind {
    name: "gemma3",
    models: &[("gemma3", "gemma3")],
    placeholder: "<image_soft_token>",
    ollama_names: &[
        ("v.patch_embedding", "v.patch_embd"),
        ("v.position_embedding", "v.position_embd"),
        ("v.post_layernorm", "v.post_ln"),
        ("attn_output", "attn_out"),
        ("mlp.fc1", "ffn_up"),
        ("mlp.fc2", "ffn_down"),
        ("mm.mm_input_projection", "mm.input_projection"),
        ("mm.mm_soft_emb_norm", "mm.soft_emb_norm"),
    ],
    restore: gemma3,
    renames: &[
        LAYER,
        &[
            ("v.patch_embd", "vision_tower.embeddings.patch_embedding"),
            ("v.position_embd", "vision_tower.embeddings.position_embedding"),
            ("v.post_ln", "vision_tower.post_layernorm"),
            ("mm.soft_emb_norm", "multi_modal_projector.mm_soft_emb_norm"),
            ("mm.input_projection.weight", "multi_modal_projector.mm_input_projection_weight"),
        ],
    ],
    layers: "vision_tower.encoder.layers",
};

pub(super) const IDEFICS3: Kind = Kind {
    name: "idefics3",
    models: &[("llama", "idefics3")],
    placeholder: "<image>",
    ollama_names: &[],
    restore: idefics3,
    renames: &[
        LAYER,
        &[
            ("v.patch_embd", "vision_model.embeddings.patch_embedding"),
            ("v.position_embd", "vision_model.embeddings.position_embedding"),
            ("v.post_ln", "vision_model.post_layernorm"),
            ("mm.model.fc", "connector.modality_projection.proj"),
        ],
    ],
    layers: "vision_model.encoder.layers",
};

/// The patches on a side that become one token.
const MERGE: &str = "vision.projector.scale_factor";

/// Returns the pixels on a tile's side.
fn siglip(tower: &mut Tower) -> Result<usize> {
    tower.transformer()?;
    tower.keys.copy(&mut tower.config, &[("layer_norm_eps", "vision.attention.layer_norm_epsilon")])?;
    let side = tower.keys.count("vision.image_size")?;
    tower.config["image_size"] = side.into();
    Ok(side)
}

fn gemma3(tower: &mut Tower) -> Result<()> {
    const USUAL_MERGE: usize = 4;
    let patches = siglip(tower)? / tower.keys.count("vision.patch_size")?;
    let tokens = patches / tower.keys.optional_count(MERGE)?.unwrap_or(USUAL_MERGE);
    tower.model["mm_tokens_per_image"] = tokens.pow(2).into();
    tower.tensors.subtract_one(&["mm.soft_emb_norm"])
}

fn idefics3(tower: &mut Tower) -> Result<()> {
    let side = siglip(tower)?;
    let longest_edge = tower.keys.optional("vision.preproc_image_size")?.unwrap_or(side);
    tower.processor["max_image_size"] = json!({"longest_edge": side});
    tower.processor["size"] = json!({"longest_edge": longest_edge});
    tower.keys.copy(&mut tower.model, &[("scale_factor", MERGE)])
}
