//! Cuts a picture into squares, and labels each with its row and its column.

use std::ops::RangeInclusive;

use anyhow::ensure;
use celer_core::{Config, Grid, Layout, Markup, Processor, Size, Tiling, Tower, VisionConfig};
use celer_layers::{Result, Siglip};

pub(crate) const DEFAULTS: &str = r#"{"do_image_splitting": true, "image_mean": 0.5, "image_std": 0.5,
    "max_image_size": {"longest_edge": 364}, "resample": 1, "size": {"longest_edge": 1456}}"#;

const PLACEHOLDER: &str = "<image>";
const DELIMITER: &str = "<fake_token_around_image>";
const OVERVIEW_LABEL: &str = "<global-img>";
/// transformers makes no side longer than this, whatever the config says.
const MAX_EDGE: usize = 4096;

struct Squares {
    /// Every picture's longer side is scaled to this, up or down.
    longest_edge: usize,
    tile_edge: usize,
    tile_tokens: usize,
    splits: bool,
}

pub(crate) fn read(config: &VisionConfig, tower: &Tower) -> Result<Processor> {
    let processor = &config.processor;
    let edge = |key| processor.section(key)?.unwrap_or_default().width("longest_edge");
    let (tile_edge, side) = (edge("max_image_size")?, Siglip::new(&config.tower)?.side);
    ensure!(tile_edge / tower.patch == side, processor.invalid("max_image_size", "the tower's `image_size`"));
    ensure!(tile_edge <= Config::MAX_COUNT, processor.invalid("max_image_size", "no more than 4096"));
    let squares = Squares {
        longest_edge: edge("size")?,
        tile_edge,
        tile_tokens: side * side / tower.group(),
        splits: processor.flag("do_image_splitting")?,
    };
    Processor::new(processor, Markup::of_one_token(PLACEHOLDER.into()), squares)
}

impl Tiling for Squares {
    fn tile_tokens(&self) -> RangeInclusive<usize> {
        self.tile_tokens..=self.tile_tokens
    }

    fn layout(&self, picture: Size, _: usize) -> Layout {
        let mut scaled = with_longest_edge(picture, self.longest_edge, |side| side.next_multiple_of(2));
        if self.longest_edge > MAX_EDGE {
            scaled = with_longest_edge(scaled, MAX_EDGE, |side| side);
        }
        let in_whole_tiles = |side: usize| side.max(1).next_multiple_of(self.tile_edge);
        let tiles = match self.splits {
            true => {
                with_longest_edge(scaled, in_whole_tiles(scaled.width.max(scaled.height)), in_whole_tiles)
                    .squares(self.tile_edge)
            }
            false => Grid { rows: 1, columns: 1 },
        };
        Layout { first_size: Some(scaled), tiles, tile: Size::square(self.tile_edge), text: self.text(tiles) }
    }
}

impl Squares {
    fn text(&self, tiles: Grid) -> String {
        let tile = |label: &str| format!("{DELIMITER}{label}{}", PLACEHOLDER.repeat(self.tile_tokens));
        let mut text = String::new();
        if tiles.area() > 1 {
            for row in 1..=tiles.rows {
                text.extend((1..=tiles.columns).map(|column| tile(&format!("<row_{row}_col_{column}>"))));
                text.push('\n');
            }
            text.push('\n');
        }
        text + &tile(OVERVIEW_LABEL) + DELIMITER
    }
}

/// Scales a size so that its longer side is `edge`. The other is truncated, and then goes through `round`.
fn with_longest_edge(size: Size, edge: usize, round: impl Fn(usize) -> usize) -> Size {
    let aspect_ratio = size.width as f64 / size.height as f64;
    let other = |exact: f64| round(exact as usize).max(1);
    if size.width >= size.height {
        Size { width: edge, height: other(edge as f64 / aspect_ratio) }
    } else {
        Size { width: other(edge as f64 * aspect_ratio), height: edge }
    }
}
