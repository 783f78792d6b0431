//! Rounds a picture's sides to whole tokens, and scales it only if its area is out of bounds.

use std::ops::RangeInclusive;

use anyhow::ensure;
use celer_core::{Config, Grid, Layout, Markup, Processor, Size, Tiling, Tower, VisionConfig};
use celer_layers::Result;

/// The bounds on the area are those of the published models.
pub(crate) const DEFAULTS: &str = r#"{"image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711], "resample": 3,
    "size": {"shortest_edge": 65536, "longest_edge": 16777216},
    "image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}"#;

/// transformers refuses a picture that is more times as long as it is wide. Here it only may be squeezed.
const MAX_ASPECT_RATIO: usize = 200;

struct BoundedArea {
    min_pixels: usize,
    max_pixels: usize,
    token_side: usize,
    placeholder: String,
}

pub(crate) fn read(config: &VisionConfig, tower: &Tower) -> Result<Processor> {
    let processor = &config.processor;
    processor.only("patch_size", tower.patch)?;
    processor.only("merge_size", tower.merge)?;
    // In spite of their names, the edges in `size` are areas.
    let size = processor.section("size")?.unwrap_or_default();
    let area = |key, in_size| match processor.maybe(key, Config::length)?.or(size.maybe(key, Config::length)?)
    {
        Some(pixels) => Ok(pixels),
        None => size.length(in_size),
    };
    let (min_pixels, max_pixels) =
        (area("min_pixels", "shortest_edge")?, area("max_pixels", "longest_edge")?);
    ensure!(min_pixels <= max_pixels, processor.invalid("size", "a smaller area and then a larger one"));

    let markup = Markup {
        around_marker: [processor.get("vision_start_token")?, processor.get("vision_end_token")?],
        ..Markup::of_one_token(processor.get("image_token")?)
    };
    let placeholder = markup.placeholder.clone();
    Processor::new(
        processor,
        markup,
        BoundedArea { min_pixels, max_pixels, token_side: tower.token_side(), placeholder },
    )
}

impl Tiling for BoundedArea {
    /// A thin picture can pass either bound, since its short side is rounded up to a whole token.
    fn tile_tokens(&self) -> RangeInclusive<usize> {
        let [fewest, most] =
            [self.min_pixels, self.max_pixels].map(|pixels| pixels.div_ceil(self.token_side.pow(2)));
        let longest_side = |tokens: usize| (tokens * MAX_ASPECT_RATIO).isqrt() + 1;
        1..=most.max(longest_side(most)).max(fewest + 2 * longest_side(fewest))
    }

    fn layout(&self, picture: Size, tile_tokens: usize) -> Layout {
        let pixels = (picture.width * picture.height) as f64;
        let in_tokens = |resize: &dyn Fn(f64) -> f64, round: fn(f64) -> f64| {
            let tokens = |side: usize| round(resize(side as f64) / self.token_side as f64) as usize;
            Grid { rows: tokens(picture.height), columns: tokens(picture.width) }
        };
        let mut tokens = in_tokens(&|side| side, f64::round_ties_even);
        let rounded_pixels = tokens.area() * self.token_side.pow(2);
        if rounded_pixels > self.max_pixels {
            let excess = (pixels / self.max_pixels as f64).sqrt();
            tokens = in_tokens(&|side| side / excess, |tokens| tokens.floor().max(1.0));
        } else if rounded_pixels < self.min_pixels {
            let growth = (self.min_pixels as f64 / pixels).sqrt();
            tokens = in_tokens(&|side| side * growth, f64::ceil);
        }
        let tokens = tokens.shrunk_to(tile_tokens);
        Layout::whole(Size::of(tokens, self.token_side), self.placeholder.repeat(tokens.area()))
    }
}
