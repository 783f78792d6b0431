//! The vision of Mistral 3, whose text model is Mistral or Ministral 3. Pixtral's tower reads a picture at its own
//! size and shape, with RoPE by row and column.
//!
//! References:
//!
//! - [Pixtral 12B](https://arxiv.org/abs/2410.07073)
//! - [`modeling_pixtral.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/pixtral/modeling_pixtral.py)
//! - [`modeling_mistral3.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/mistral3/modeling_mistral3.py)

mod processor;

use celer_core::ops::{self, Axis, Merging, Scale};
use celer_core::{Config, Graph, Tower, TowerArchitecture, Value, VisionConfig, Weights, inventory};
use celer_layers::{Attention, Block, Mlp, Norm, Result, Rotary, embed_patches, linear, merge_patches};

const TOWER: &str = "vision_tower.vision_model";
const PROJECTOR: &str = "multi_modal_projector";
/// No key of the config states it.
const NORM_EPS: f32 = 1e-5;

inventory::submit!(TowerArchitecture {
    model_types: &["mistral3"],
    model_defaults: r#"{"image_token_id": 10, "projector_hidden_act": "gelu", "spatial_merge_size": 2}"#,
    tower_defaults: r#"{"hidden_act": "gelu", "hidden_size": 1024, "intermediate_size": 4096,
        "num_attention_heads": 16, "num_hidden_layers": 24, "patch_size": 16, "rope_theta": 1e4}"#,
    processor_defaults: processor::DEFAULTS,
    prefixes: &[(TOWER, TOWER), ("vision_tower", TOWER), (PROJECTOR, PROJECTOR)],
    tower,
    processor: processor::read,
    build,
});

fn tower(config: &VisionConfig) -> Result<Tower> {
    config.model.only("vision_feature_layer", -1)?;
    Ok(Tower::new(
        config.tower.count("patch_size")?,
        config.model.count("spatial_merge_size")?,
        config.placeholder()?,
    ))
}

fn build(g: &mut Graph, config: &VisionConfig, tower: &Tower, patches: Value) -> Result<Vec<Value>> {
    let x = pixtral(g, &config.tower, tower, patches)?;

    let w = Weights::default().at(PROJECTOR);
    let (hidden, width) = (g.shape(x).width, config.text.width("hidden_size")?);
    let bias = config.model.flag("multimodal_projector_bias")?;
    let x = Norm::new(&config.text)?.apply(g, x, w.at("norm"))?;
    let x = merge_patches(g, x, tower.merge, Merging::Interleaved)?;
    let x = linear(g, x, w.at("patch_merger.merging_layer"), hidden, false)?;
    let x = linear(g, x, w.at("linear_1"), width, bias)?;
    let x = g.op(ops::GATED, [x, x], Mlp::self_gate(&config.model, "projector_hidden_act")?)?;
    Ok(vec![linear(g, x, w.at("linear_2"), width, bias)?])
}

fn pixtral(g: &mut Graph, config: &Config, tower: &Tower, patches: Value) -> Result<Value> {
    let (w, norm) = (Weights::default().at(TOWER), Norm::with_eps(NORM_EPS));
    let attention = attention(config)?;
    let mlp = Mlp { name: "feed_forward", ..Mlp::new(config)? };
    let blocks: [(_, &dyn Block); 2] = [("attention_norm", &attention), ("ffn_norm", &mlp)];

    let x = embed_patches(
        g,
        patches,
        w.at("patch_conv"),
        config.width("hidden_size")?,
        &[tower.patch; 2],
        false,
    )?;
    let x = norm.apply(g, x, w.at("ln_pre"))?;
    let mut x = g.op(ops::SCALE, [x], Scale::NONE)?;
    for layer in w.at("transformer.layers").each().take(config.count("num_hidden_layers")?) {
        for (block_norm, block) in blocks {
            let h = norm.apply(g, x, layer.at(block_norm))?;
            let h = block.apply(g, h, &layer)?;
            x = g.op(ops::ADD, [x, h], 1.0)?;
        }
    }
    Ok(x)
}

/// Of the usual frequencies, the even ones turn with the row, and the odd ones with the column.
fn attention(config: &Config) -> Result<Attention> {
    let plain = Attention::without_rope(config)?;
    let frequencies = Rotary::unscaled_frequencies(config, plain.head_dim / 2)?;
    let along =
        |axis, first| frequencies.iter().skip(first).step_by(2).map(move |&frequency| (frequency, axis));
    let rotary = Rotary::by_grid(plain.head_dim, 0, along(Axis::Row, 0).chain(along(Axis::Column, 1)));
    Ok(Attention { name: "attention", bidirectional: true, rotary: Some(rotary), ..plain })
}
