//! Shrinks a picture that is too large, and ends each row of its tokens with a break.

use std::ops::RangeInclusive;

use celer_core::{Grid, Layout, Markup, Processor, Size, Tiling, Tower, VisionConfig};
use celer_layers::Result;

pub(crate) const DEFAULTS: &str = r#"{"image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711], "resample": 3, "size": {"longest_edge": 1024},
    "image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}"#;

struct Rows {
    largest: Size,
    token_side: usize,
    placeholder: String,
    row_end: String,
    last_row_end: String,
}

pub(crate) fn read(config: &VisionConfig, tower: &Tower) -> Result<Processor> {
    let processor = &config.processor;
    let size = processor.section("size")?.unwrap_or_default();
    let largest = match size.states("longest_edge") {
        true => Size::square(size.width("longest_edge")?),
        false => Size { width: size.width("width")?, height: size.width("height")? },
    };
    let rows = Rows {
        largest,
        token_side: tower.token_side(),
        placeholder: processor.get("image_token")?,
        row_end: processor.get("image_break_token")?,
        last_row_end: processor.get("image_end_token")?,
    };
    Processor::new(processor, Markup::of_one_token(rows.placeholder.clone()), rows)
}

impl Rows {
    /// The tokens that cover a size, which is stretched to fill them.
    fn covering(&self, size: Size) -> Grid {
        let tokens = |side: usize| side.div_ceil(self.token_side).max(1);
        Grid { rows: tokens(size.height), columns: tokens(size.width) }
    }
}

impl Tiling for Rows {
    fn tile_tokens(&self) -> RangeInclusive<usize> {
        1..=self.covering(self.largest).area()
    }

    fn layout(&self, picture: Size, tile_tokens: usize) -> Layout {
        let (width, height) = (picture.width as f64, picture.height as f64);
        let excess = (width / self.largest.width as f64).max(height / self.largest.height as f64).max(1.0);
        let shrunk = Size { width: (width / excess) as usize, height: (height / excess) as usize };
        let tokens = self.covering(shrunk).shrunk_to(tile_tokens);

        let rows = vec![self.placeholder.repeat(tokens.columns); tokens.rows];
        Layout::whole(Size::of(tokens, self.token_side), rows.join(&self.row_end) + &self.last_row_end)
    }
}
