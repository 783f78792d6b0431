//! How a family prepares a picture: the sizes that it gives it, and the text that stands for it in a prompt.

use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::Grid;
use crate::Config;
use crate::ops::Normalization;

/// What a checkpoint's processor config asks for. It holds no pixels; `celer-image` carries it out.
#[derive(Clone)]
pub struct Processor {
    pub normalization: Normalization,
    pub filter: Filter,
    pub markup: Markup,
    pub tiling: Arc<dyn Tiling>,
}

/// The kernel with which a picture is resized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    Nearest,
    Lanczos,
    Bilinear,
    Bicubic,
}

/// The tokens with which a prompt shows pictures, as they are spelt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Markup {
    /// The token that holds the place of each row of features.
    pub placeholder: String,
    /// The token that a chat template prints for a picture, and that a [layout's text](Layout::text) replaces.
    pub marker: String,
    /// What the template prints before that marker, and after it.
    pub around_marker: [String; 2],
}

/// A family's rule for the sizes of pictures.
pub trait Tiling: Send + Sync {
    /// The limits that may be put on the tokens of a tile. At the highest, no picture is made smaller for it.
    fn tile_tokens(&self) -> RangeInclusive<usize>;

    /// The layout of a picture whose sides are at least one pixel, with no more than `tile_tokens` in any tile.
    fn layout(&self, picture: Size, tile_tokens: usize) -> Layout;
}

/// A size in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

/// What becomes of one picture.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// A size that it is given first. Resizing twice does not give the pixels that resizing once does.
    pub first_size: Option<Size>,
    /// It is then resized to this many tiles, which are cut out by rows.
    pub tiles: Grid,
    pub tile: Size,
    /// What stands for it in a prompt. It has a placeholder for each token of each tile, in order.
    pub text: String,
}

impl Markup {
    /// For a family whose template prints one placeholder for a picture.
    pub fn of_one_token(placeholder: String) -> Self {
        Self { marker: placeholder.clone(), placeholder, ..Self::default() }
    }
}

impl Layout {
    /// That of a picture which is a single tile.
    pub fn whole(tile: Size, text: String) -> Self {
        Self { first_size: None, tiles: Grid { rows: 1, columns: 1 }, tile, text }
    }

    /// Whether the whole picture follows its parts, as one more tile.
    pub fn has_overview(&self) -> bool {
        self.tiles.area() > 1
    }
}

impl Size {
    pub fn square(side: usize) -> Self {
        Self { width: side, height: side }
    }

    /// That of a grid of squares.
    pub fn of(grid: Grid, side: usize) -> Self {
        Self { width: grid.columns * side, height: grid.rows * side }
    }

    /// The whole squares that fit in it.
    pub fn squares(self, side: usize) -> Grid {
        Grid { rows: self.height / side, columns: self.width / side }
    }
}

impl Processor {
    /// Reads the settings that all of transformers' image processors share.
    pub fn new(config: &Config, markup: Markup, tiling: impl Tiling + 'static) -> Result<Self> {
        config.only("do_resize", true)?;
        config.only("do_center_crop", false)?;
        let filter = match config.get("resample")? {
            0 => Filter::Nearest,
            1 => Filter::Lanczos,
            2 => Filter::Bilinear,
            3 => Filter::Bicubic,
            _ => return Err(config.invalid("resample", "from 0 to 3")),
        };
        Ok(Self { normalization: normalization(config)?, filter, markup, tiling: Arc::new(tiling) })
    }
}

fn normalization(config: &Config) -> Result<Normalization> {
    let is_on = |key| Ok::<_, anyhow::Error>(config.optional(key)?.unwrap_or(true));
    let scale = match is_on("do_rescale")? {
        true => config.maybe("rescale_factor", Config::positive)?.map_or(255.0, f32::recip),
        false => 1.0,
    };
    let (mean, deviation) = match is_on("do_normalize")? {
        true => (per_channel(config, "image_mean")?, per_channel(config, "image_std")?),
        false => ([0.0; 3], [1.0; 3]),
    };
    ensure!(deviation.iter().all(|&deviation| deviation > 0.0), config.invalid("image_std", "above zero"));
    Ok(Normalization { mean: mean.map(|mean| mean * scale), deviation: deviation.map(|each| each * scale) })
}

fn per_channel(config: &Config, key: &str) -> Result<[f32; 3]> {
    config.get(key).map(|shared| [shared; 3]).or_else(|_| config.get(key))
}
