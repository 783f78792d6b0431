//! The vision of Idefics3 and SmolVLM, whose text model is Llama. A picture is cut into squares, each of which goes
//! through SigLIP, a pixel shuffle and one projection.
//!
//! References:
//!
//! - [Building and better understanding vision-language models](https://arxiv.org/abs/2408.12637)
//! - [SmolVLM: Redefining small and efficient multimodal models](https://arxiv.org/abs/2504.05299)
//! - [`modeling_idefics3.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/idefics3/modeling_idefics3.py)

mod processor;

use anyhow::ensure;
use celer_core::ops::Merging;
use celer_core::{Graph, Tower, TowerArchitecture, Value, VisionConfig, Weights, inventory};
use celer_layers::{Result, Siglip, linear, merge_patches};

inventory::submit!(TowerArchitecture {
    model_types: &["idefics3", "smolvlm"],
    model_defaults: r#"{"image_token_id": 128257, "scale_factor": 2}"#,
    tower_defaults: r#"{"hidden_act": "gelu_pytorch_tanh", "hidden_size": 1152, "image_size": 224,
        "intermediate_size": 3072, "layer_norm_eps": 1e-6, "num_attention_heads": 16, "num_hidden_layers": 12,
        "patch_size": 32}"#,
    processor_defaults: processor::DEFAULTS,
    prefixes: &[("vision_model", "vision_model"), ("connector", "connector")],
    tower,
    processor: processor::read,
    build,
});

fn tower(config: &VisionConfig) -> Result<Tower> {
    let Siglip { patch, side } = Siglip::new(&config.tower)?;
    let merge = config.model.count("scale_factor")?;
    ensure!(
        side.is_multiple_of(merge),
        config
            .model
            .invalid("scale_factor", format_args!("a divisor of the {side} patches on a tile's side"))
    );
    Ok(Tower::new(patch, merge, config.placeholder()?))
}

fn build(g: &mut Graph, config: &VisionConfig, tower: &Tower, patches: Value) -> Result<Vec<Value>> {
    let w = Weights::default();
    let x = Siglip::new(&config.tower)?.apply(g, &config.tower, patches, &w.at("vision_model"))?;
    let x = merge_patches(g, x, tower.merge, Merging::SideBySide)?;
    let width = config.text.width("hidden_size")?;
    Ok(vec![linear(g, x, w.at("connector.modality_projection.proj"), width, false)?])
}
