//! The vision of Qwen3-VL and Qwen3.5. The tower reads a picture at its own size and shape, and the text model gives
//! the picture's tokens their rows and columns through M-RoPE. Qwen3-VL also takes features from some of the tower's
//! middle layers.
//!
//! References:
//!
//! - [Qwen3-VL Technical Report](https://arxiv.org/abs/2511.21631)
//! - [`modeling_qwen3_vl.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/qwen3_vl/modeling_qwen3_vl.py)

mod processor;

use anyhow::ensure;
use celer_core::ops::{self, Activation, Axis, Merging};
use celer_core::{
    Alias, Config, Derived, Graph, Tower, TowerArchitecture, Value, VisionConfig, Weights, inventory,
};
use celer_layers::{
    Attention, LayerNorm, Mlp, Qkv, Result, Rotary, VitLayer, embed_patches, learned_positions, linear,
    merge_patches, repeat,
};

const TOWER: &str = "vision_tower";
const PREFIXES: [(&str, &str); 2] = [(TOWER, TOWER), ("visual", TOWER)];
const DEEPSTACK: &str = "deepstack_visual_indexes";
const ALIASES: [Alias; 2] = [
    Alias { usual: "num_attention_heads", own: "num_heads" },
    Alias { usual: "num_hidden_layers", own: "depth" },
];
const TOWER_DEFAULTS: &str = r#"{"depth": 27, "hidden_act": "gelu_pytorch_tanh", "hidden_size": 1152,
    "intermediate_size": 4304, "layer_norm_eps": 1e-6, "num_heads": 16, "num_position_embeddings": 2304,
    "out_hidden_size": 3584, "patch_size": 16, "rope_theta": 1e4, "spatial_merge_size": 2, "temporal_patch_size": 2}"#;

inventory::submit!(TowerArchitecture {
    model_types: &["qwen3_vl", "qwen3_vl_moe"],
    model_defaults: r#"{"image_token_id": 151655}"#,
    tower_defaults: TOWER_DEFAULTS,
    processor_defaults: processor::DEFAULTS,
    prefixes: &PREFIXES,
    tower: |config| tower(config, [24, 20, 20]),
    processor: processor::read,
    build: |g, config, tower, patches| {
        let deepstack = config.tower.optional(DEEPSTACK)?.unwrap_or(vec![8, 16, 24]);
        build(g, config, tower, patches, &deepstack)
    },
});

inventory::submit!(TowerArchitecture {
    model_types: &["qwen3_5", "qwen3_5_moe"],
    model_defaults: r#"{"image_token_id": 248056}"#,
    tower_defaults: TOWER_DEFAULTS,
    processor_defaults: processor::DEFAULTS,
    prefixes: &PREFIXES,
    tower: |config| tower(config, [11, 11, 10]),
    processor: processor::read,
    build: |g, config, tower, patches| build(g, config, tower, patches, &[]),
});

fn tower(config: &VisionConfig, usual_section: [usize; 3]) -> Result<Tower> {
    config.tower.only("in_channels", 3)?;
    let (patch, merge) = (config.tower.count("patch_size")?, config.tower.count("spatial_merge_size")?);
    let mrope_section = Rotary::mrope_section(&config.text)?.or(Some(usual_section));
    Ok(Tower { mrope_section, ..Tower::new(patch, merge, config.placeholder()?) })
}

/// `deepstack` has the layers after which features are taken for the text model's first layers.
fn build(
    g: &mut Graph,
    config: &VisionConfig,
    tower: &Tower,
    patches: Value,
    deepstack: &[usize],
) -> Result<Vec<Value>> {
    let (config, w) = (&config.tower.clone().with_aliases(&ALIASES), Weights::default().at(TOWER));
    let each = layer(config)?;
    let merger = Merger { norm: each.norm, merge: tower.merge, width: config.width("out_hidden_size")? };

    let mut x = embed(g, config, tower, patches, &w)?;
    let mut deep_features = Vec::new();
    for (index, layer) in w.at("blocks").each().take(config.count("num_hidden_layers")?).enumerate() {
        x = each.apply(g, x, &layer)?;
        if let Some(number) = deepstack.iter().position(|&taken| taken == index) {
            deep_features.push(merger.merge_then_norm(g, x, &w.at("deepstack_merger_list").at(number))?);
        }
    }
    ensure!(
        deep_features.len() == deepstack.len(),
        config.invalid(DEEPSTACK, "different layers of the tower")
    );
    Ok([vec![merger.norm_then_merge(g, x, &w.at("merger"))?], deep_features].concat())
}

/// The first projection was made for video, and takes a picture as several frames that are all alike. The table of
/// positions is a square, which is stretched over the picture.
fn embed(g: &mut Graph, config: &Config, tower: &Tower, patches: Value, w: &Weights) -> Result<Value> {
    let (hidden, frames) = (config.width("hidden_size")?, config.count("temporal_patch_size")?);
    let video = repeat(g, patches, frames)?;
    let x =
        embed_patches(g, video, w.at("patch_embed.proj"), hidden, &[frames, tower.patch, tower.patch], true)?;

    let count = config.width("num_position_embeddings")?;
    let side = count.isqrt();
    let corners = learned_positions(g, w.at("pos_embed").matrix(count, hidden), Derived::CornerIds { side })?;
    let shares = g.derived(Derived::CornerShares { side });
    let positions = g.op(ops::EXPERT_SUM, [corners, shares], ())?;
    g.op(ops::ADD, [positions, x], 1.0)
}

/// The first half of RoPE's pairs turn with the row, and the second half with the column.
fn layer(config: &Config) -> Result<VitLayer> {
    let usual = VitLayer::new(config)?;
    let head_dim = usual.attention.head_dim;
    let frequencies = Rotary::unscaled_frequencies(config, head_dim / 4)?;
    let along = |axis| frequencies.iter().map(move |&frequency| (frequency, axis));
    let rotary = Some(Rotary::by_grid(head_dim, 0, along(Axis::Row).chain(along(Axis::Column))));
    Ok(VitLayer {
        block_norms: ["norm1", "norm2"],
        attention: Attention {
            name: "attn",
            qkv: Qkv::Fused,
            fused_name: "qkv",
            out_name: "proj",
            rotary,
            ..usual.attention
        },
        mlp: Mlp { weights: |each| each.up_or_down("linear_fc1", "linear_fc2"), ..usual.mlp },
        ..usual
    })
}

/// Turns each square of patches into one row of the text model's width.
struct Merger {
    norm: LayerNorm,
    merge: usize,
    width: usize,
}

impl Merger {
    fn norm_then_merge(&self, g: &mut Graph, x: Value, w: &Weights) -> Result<Value> {
        let x = self.norm.apply(g, x, w.at("norm"))?;
        let x = merge_patches(g, x, self.merge, Merging::SideBySide)?;
        self.project(g, x, w)
    }

    fn merge_then_norm(&self, g: &mut Graph, x: Value, w: &Weights) -> Result<Value> {
        let x = merge_patches(g, x, self.merge, Merging::SideBySide)?;
        let x = self.norm.apply(g, x, w.at("norm"))?;
        self.project(g, x, w)
    }

    fn project(&self, g: &mut Graph, x: Value, w: &Weights) -> Result<Value> {
        let h = linear(g, x, w.at("linear_fc1"), g.shape(x).width, true)?;
        let h = g.op(ops::GATED, [h, h], Activation::NormalCdf)?;
        linear(g, h, w.at("linear_fc2"), self.width, true)
    }
}
