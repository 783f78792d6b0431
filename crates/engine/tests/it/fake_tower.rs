//! A vision tower whose features are its patches, and a way to write prompts that have pictures.

use celer_core::{
    Batch, FeedSource, GraphId, Grid, InputId, Place, Tile, TileMask, Tower, TowerCost, Vision,
};
use celer_engine::{Request, VisionOptions};

use crate::fake_model::{POISON, hash, prompt};

pub(crate) const TOWER: GraphId = GraphId(4);
const PLACEHOLDER: u32 = POISON - 1;
pub(crate) const TILE_TOKENS: usize = 48;

/// How the text model treats a tile's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sight {
    LikeText,
    OnGrid,
    BothWays,
}

impl Sight {
    pub(crate) const ALL: [Self; 3] = [Self::LikeText, Self::OnGrid, Self::BothWays];

    /// Each patch of this tower is the work of ten tokens.
    pub(crate) fn options(self, feature_rows: usize) -> VisionOptions {
        let tower = Tower {
            mask: if self == Self::BothWays { TileMask::BothWays } else { TileMask::Causal },
            mrope_section: (self == Self::OnGrid).then_some([1; 3]),
            ..Tower::new(1, 1, PLACEHOLDER)
        };
        VisionOptions {
            vision: Vision { tower, levels: vec![1], tile_tokens: TILE_TOKENS, feature_rows, prefixes: &[] },
            patches: InputId { graph: TOWER, index: 0 },
            cost: TowerCost { per_patch: 10.0, per_pair: 0.0, max_parts: 100 },
        }
    }
}

/// A piece of a prompt.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Piece {
    Text {
        length: usize,
    },
    /// Pictures with the same number and size are the same picture.
    Picture {
        number: u8,
        rows: usize,
        columns: usize,
    },
}

pub(crate) fn request(pieces: &[Piece], max_tokens: usize) -> Request {
    let mut request = Request::new(Vec::new(), max_tokens);
    for &piece in pieces {
        match piece {
            Piece::Text { length } => {
                request.prompt.extend(prompt(0, length).into_iter().map(|token| token % PLACEHOLDER));
            }
            Piece::Picture { number, rows, columns } => {
                let (tokens, mut key) = (Grid { rows, columns }, [number; 32]);
                (key[0], key[1]) = (rows as u8, columns as u8);
                let patches = (0..tokens.area()).map(|patch| hash((key, patch)) as u32).collect();
                request.tiles.push(Tile { key, tokens, patches });
                request.prompt.extend(vec![PLACEHOLDER; tokens.area()]);
            }
        }
    }
    request
}

pub(crate) struct FakeTower {
    store: Vec<Option<u32>>,
    /// The patches of the tile that has begun, and the part that must come next.
    begun: Option<(Vec<u32>, usize)>,
}

impl FakeTower {
    pub(crate) fn new(options: &VisionOptions) -> Self {
        Self { store: vec![None; options.vision.feature_rows], begun: None }
    }

    /// A tile's rows of the store hold nothing from its first part until its last.
    pub(crate) fn run(&mut self, batch: &Batch) {
        if batch.part.index == 0 {
            let FeedSource::Words(patches) = &batch.feeds[0].source else { panic!("patches are words") };
            self.begun = Some((patches.to_vec(), 0));
        }
        let (patches, next_part) = self.begun.as_mut().expect("a tile has begun");
        assert_eq!(*next_part, batch.part.index);
        *next_part += 1;
        for (place, &patch) in batch.spans[0].places.iter().zip(&*patches) {
            self.store[place.feature_row.unwrap() as usize] =
                (*next_part == batch.part.count).then_some(patch);
        }
    }

    /// All that a row's place adds to its token at this position. That is zero for plain text.
    pub(crate) fn seen_at(&self, place: Place, position: usize) -> u64 {
        let feature =
            place.feature_row.map(|row| self.store[row as usize].expect("its tile has been encoded"));
        let describe = |place: Place, feature| {
            hash((feature, place.rope_position, place.grid_row, place.grid_column, place.last_key))
        };
        describe(place, feature) ^ describe(Place::of_text(position, 0), None)
    }
}
