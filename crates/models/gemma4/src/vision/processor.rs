//! Scales a picture, up or down, to the most tokens that it may have.

use std::ops::RangeInclusive;

use celer_core::{Grid, Layout, Markup, Processor, Size, Tiling, Tower, VisionConfig};
use celer_layers::Result;

pub(super) const DEFAULTS: &str = r#"{"do_normalize": false, "image_mean": 0, "image_std": 1, "max_soft_tokens": 280,
    "resample": 3, "boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}"#;

struct FixedArea {
    tokens: usize,
    token_side: usize,
    start: String,
    placeholder: String,
    end: String,
}

pub(super) fn read(config: &VisionConfig, tower: &Tower) -> Result<Processor> {
    let processor = &config.processor;
    for key in ["patch_size", "pooling_kernel_size"] {
        processor.only(key, config.tower.count(key)?)?;
    }
    let tiling = FixedArea {
        tokens: processor.count("max_soft_tokens")?,
        token_side: tower.token_side(),
        start: processor.get("boi_token")?,
        placeholder: processor.get("image_token")?,
        end: processor.get("eoi_token")?,
    };
    Processor::new(processor, Markup::of_one_token(tiling.placeholder.clone()), tiling)
}

/// The tower takes `2 * (x - 0.5)` for each value `x` that the processor gives.
pub(super) fn centred_on_zero(mut processor: Processor) -> Processor {
    let normalization = &mut processor.normalization;
    for (mean, deviation) in normalization.mean.iter_mut().zip(&mut normalization.deviation) {
        *deviation /= 2.0;
        *mean += *deviation;
    }
    processor
}

impl Tiling for FixedArea {
    fn tile_tokens(&self) -> RangeInclusive<usize> {
        1..=self.tokens
    }

    fn layout(&self, Size { width, height }: Size, tile_tokens: usize) -> Layout {
        let most = self.tokens.min(tile_tokens);
        let scale = ((most * self.token_side.pow(2)) as f64 / (width * height) as f64).sqrt();
        let in_tokens = |side: usize| (scale * side as f64 / self.token_side as f64) as usize;
        let tokens = match (in_tokens(height), in_tokens(width)) {
            (0, _) => Grid { rows: 1, columns: (width / height).clamp(1, most) },
            (_, 0) => Grid { rows: (height / width).clamp(1, most), columns: 1 },
            (rows, columns) => Grid { rows, columns },
        };
        let text = format!("{}{}{}", self.start, self.placeholder.repeat(tokens.area()), self.end);
        Layout::whole(Size::of(tokens, self.token_side), text)
    }
}
