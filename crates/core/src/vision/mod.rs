//! Vision: a tower that turns a picture into rows of features, which stand in for placeholder tokens.
//!
//! The tower is one more graph of the model. It takes one [`Tile`] at a time, and leaves a row for each of the tile's
//! tokens in the *feature store*, which is on the device. The main graph reads them there, whenever those tokens run:
//!
//! ```text
//!   pixels ─► tower ─► feature store ─┐
//!                                     ▼
//!   token ids ─► embeddings ─────► splice ─► layers ─► logits
//! ```
//!
//! The store may have several levels. The first replaces the embeddings, and each further one is added after one of
//! the first layers, as in [DeepStack](https://arxiv.org/abs/2406.04334).

mod cost;
mod processor;
mod registry;
mod tile;

use anyhow::{Result, ensure};

pub use self::cost::TowerCost;
pub use self::processor::{Filter, Layout, Markup, Processor, Size, Tiling};
pub use self::registry::{TowerArchitecture, VisionConfig};
pub use self::tile::{Grid, Tile};
use crate::ops::{self, Normalization, Splice, UnpackPixels};
use crate::{Batch, Feed, FeedSource, Graph, InputId, Kind, NamedGraph, Place, Rows, Span, Value};

/// How a model's tower and its text model fit together.
#[derive(Clone, Debug, PartialEq)]
pub struct Tower {
    /// The pixels on each side of a patch, which is one row of the tower.
    pub patch: usize,
    /// The patches on each side of the square that becomes one token.
    pub merge: usize,
    /// The token that holds the place of each row of features in a prompt.
    pub placeholder: u32,
    /// The token that the model's tables are asked for in such a place, if it is another.
    pub looked_up_as: Option<u32>,
    pub mask: TileMask,
    /// With M-RoPE, a tile's tokens share one position, and add their row or their column to it for some of RoPE's
    /// pairs. This has the number of pairs for the position itself, for the row and for the column.
    pub mrope_section: Option<[usize; 3]>,
}

/// Where a tile's tokens see the later tokens of that tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TileMask {
    Causal,
    BothWays,
    /// Only in the layers that have a sliding window.
    BothWaysInWindows,
}

/// What a module has if its model can see.
#[derive(Clone, Debug)]
pub struct Vision {
    pub tower: Tower,
    /// The width of each level of the feature store.
    pub levels: Vec<usize>,
    /// The most tokens in a tile.
    pub tile_tokens: usize,
    /// The rows in the feature store. They are at least a tile's.
    pub feature_rows: usize,
    /// See [`TowerArchitecture::prefixes`].
    pub prefixes: &'static [(&'static str, &'static str)],
}

impl Tower {
    /// A tower whose tokens the text model treats like any others.
    pub fn new(patch: usize, merge: usize, placeholder: u32) -> Self {
        Self { patch, merge, placeholder, looked_up_as: None, mask: TileMask::Causal, mrope_section: None }
    }

    /// The patches that become one token.
    pub fn group(&self) -> usize {
        self.merge * self.merge
    }

    /// The pixels on each side of the square that becomes one token.
    pub fn token_side(&self) -> usize {
        self.patch * self.merge
    }

    /// The red, green and blue values in a patch.
    pub fn patch_values(&self) -> usize {
        3 * self.patch * self.patch
    }

    /// The words that hold a patch, at a byte for each value.
    pub fn patch_words(&self) -> usize {
        self.patch_values().div_ceil(size_of::<u32>())
    }

    /// The step that feeds a tile to the tower's `input`, and leaves its features in the store from `first_row` on.
    pub fn batch(&self, input: InputId, tile: &Tile, first_row: usize) -> Batch {
        let places =
            tile.tokens.patches_in_groups(self.merge).enumerate().map(|(patch, (row, column))| Place {
                rope_position: 0,
                grid_row: row as u16,
                grid_column: column as u16,
                last_key: patch as u32,
                feature_row: Some((first_row + patch / self.group()) as u32),
            });
        let places = Vec::from_iter(places);
        Batch {
            graph: input.graph,
            spans: vec![Span { rows: 0..places.len(), places, ..Span::default() }],
            feeds: vec![Feed { input, source: FeedSource::Words(tile.patches.clone()) }],
            ..Batch::default()
        }
    }
}

impl TileMask {
    /// Whether a tile's tokens look ahead in a layer that has this window.
    pub fn looks_ahead(self, window: Option<usize>) -> bool {
        self == Self::BothWays || (self == Self::BothWaysInWindows && window.is_some())
    }
}

impl Vision {
    /// The name of the tower's one input that a batch feeds, with [`Tile::patches`].
    pub const PATCHES: &str = "patches";

    /// The most tokens that must run in one step because they see each other, or zero if none must.
    pub fn whole_tokens(&self) -> usize {
        if self.tower.mask == TileMask::Causal { 0 } else { self.tile_tokens }
    }
}

impl Graph {
    /// Adds a tower, which must come before the text model is described. `describe` takes the normalised patches, and
    /// gives a value for each level of the feature store. The result has the widths of those.
    pub fn add_tower(
        &mut self,
        tower: &Tower,
        normalization: Normalization,
        describe: impl FnOnce(&mut Self, Value) -> Result<Vec<Value>>,
    ) -> Result<Vec<usize>> {
        let mut levels = Vec::new();
        self.add_graph(NamedGraph::TOWER, |g| {
            let words = g.typed_input(Vision::PATCHES, Rows::Tokens, tower.patch_words(), Kind::Index)?;
            let unpack = UnpackPixels { width: tower.patch_values(), normalization };
            let patches = g.op(ops::UNPACK_PIXELS, [words], unpack)?;
            for (level, features) in describe(g, patches)?.into_iter().enumerate() {
                let shape = g.shape(features);
                ensure!(shape.rows == Rows::groups(tower.group()), "it must give one row for each token");
                let [] = g.op_n(ops::STORE_FEATURES, [features], level)?;
                levels.push(shape.width);
            }
            Ok(())
        })?;
        Ok(levels)
    }

    /// The model's tower, if it has one and this is the graph that reads its features.
    pub fn tower(&self) -> Option<&Tower> {
        self.vision().map(|vision| &vision.tower)
    }

    /// Brings a level of the feature store into the rows of `x` that are placeholders. It leaves `x` as it is unless
    /// there is a [tower](Self::tower) that has such a level.
    pub fn splice_features(&mut self, x: Value, level: usize) -> Result<Value> {
        let Some(&width) = self.vision().and_then(|vision| vision.levels.get(level)) else { return Ok(x) };
        let hidden = self.shape(x).width;
        ensure!(
            width == hidden,
            "the vision tower gives rows of {width} values, but the model takes {hidden}"
        );
        self.op(ops::SPLICE_FEATURES, [x], Splice { level, adds: level > 0 })
    }
}
