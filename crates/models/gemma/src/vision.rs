//! Gemma 3's vision. A picture is stretched to a square, and SigLIP's rows for it are averaged down to a fixed number of
//! tokens, which all see each other.

use std::ops::RangeInclusive;

use anyhow::ensure;
use celer_core::ops::{self, Matmul, Merging};
use celer_core::{
    Declared, Graph, Layout, Markup, Processor, Size, TileMask, Tiling, Tower, TowerArchitecture, Value,
    VisionConfig, Weights, inventory,
};
use celer_layers::{Norm, Result, Siglip, merge_patches};

const TOWER: &str = "vision_tower.vision_model";
const PROJECTOR: &str = "multi_modal_projector";
const TOKENS: &str = "mm_tokens_per_image";
const PAD_TOKEN: u32 = 0;

inventory::submit!(TowerArchitecture {
    model_types: &["gemma3"],
    model_defaults: r#"{"image_token_id": 262144, "mm_tokens_per_image": 256}"#,
    tower_defaults: r#"{"hidden_act": "gelu_pytorch_tanh", "hidden_size": 768, "image_size": 224,
        "intermediate_size": 3072, "layer_norm_eps": 1e-6, "num_attention_heads": 12, "num_hidden_layers": 12,
        "patch_size": 16}"#,
    processor_defaults: r#"{"image_mean": 0.5, "image_std": 0.5, "resample": 2,
        "boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}"#,
    prefixes: &[(TOWER, TOWER), ("vision_tower", TOWER), (PROJECTOR, PROJECTOR)],
    tower,
    processor,
    build,
});

fn tower(config: &VisionConfig) -> Result<Tower> {
    let Siglip { patch, side } = Siglip::new(&config.tower)?;
    let tokens = config.model.count(TOKENS)?;
    let merge = side / tokens.isqrt();
    ensure!(
        merge * merge * tokens == side * side,
        config.model.invalid(
            TOKENS,
            format_args!("the square of a divisor of the {side} patches on a picture's side")
        )
    );
    // Some checkpoints' tables end just before the placeholder.
    let looked_up_as = Some(PAD_TOKEN);
    Ok(Tower { mask: TileMask::BothWays, looked_up_as, ..Tower::new(patch, merge, config.placeholder()?) })
}

fn build(g: &mut Graph, config: &VisionConfig, tower: &Tower, patches: Value) -> Result<Vec<Value>> {
    let x = Siglip::new(&config.tower)?.apply(g, &config.tower, patches, &Weights::default().at(TOWER))?;
    let x = merge_patches(g, x, tower.merge, Merging::Mean)?;

    let w = Weights::default().at(PROJECTOR);
    let norm = Norm { offset: 1.0, ..Norm::read(&config.tower, "layer_norm_eps")? };
    let x = norm.apply(g, x, w.at("mm_soft_emb_norm"))?;
    let (hidden, width) = (g.shape(x).width, config.text.width("hidden_size")?);
    let origin = w.at("mm_input_projection_weight").tensor(&[hidden, width]).transposed(width);
    let weight = g.declare(Declared::matrix(width, hidden, origin));
    Ok(vec![g.op(ops::MATMUL, [x], Matmul::new(weight))?])
}

/// The one layout of all pictures.
struct Square {
    layout: Layout,
    tokens: usize,
}

fn processor(config: &VisionConfig, _: &Tower) -> Result<Processor> {
    let (processor, side) = (&config.processor, config.tower.count("image_size")?);
    if let Some(size) = processor.section("size")? {
        size.only("width", side).and(size.only("height", side))?;
    }
    let markup =
        Markup { marker: processor.get("boi_token")?, ..Markup::of_one_token(processor.get("image_token")?) };
    let (tokens, end) = (config.model.count(TOKENS)?, processor.get::<String>("eoi_token")?);
    let text = format!("\n\n{}{}{end}\n\n", markup.marker, markup.placeholder.repeat(tokens));
    Processor::new(processor, markup, Square { layout: Layout::whole(Size::square(side), text), tokens })
}

impl Tiling for Square {
    fn tile_tokens(&self) -> RangeInclusive<usize> {
        self.tokens..=self.tokens
    }

    fn layout(&self, _: Size, _: usize) -> Layout {
        self.layout.clone()
    }
}
