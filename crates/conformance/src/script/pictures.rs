//! Steps whose prompts have pictures, after the steps of the tower that encode those.

use celer_core::{Batch, Grid, Module, NamedGraph, Part, Place, Tile, Vision};

use super::Script;
use crate::random::Random;

/// A tile, and where the feature store has it.
#[derive(Clone, Copy)]
struct Picture {
    tokens: Grid,
    first_row: usize,
}

/// Few enough tokens for a step that would otherwise take the kernels for decoding.
const TINY: Picture = Picture { tokens: Grid { rows: 2, columns: 2 }, first_row: 1 };
const SMALL: Picture = Picture { tokens: Grid { rows: 3, columns: 5 }, first_row: 7 };
/// It spans several tiles of any attention kernel.
const LARGE: Picture = Picture { tokens: Grid { rows: 12, columns: 13 }, first_row: 25 };

impl Script {
    /// The most tokens in a tile, and the rows of the feature store, that these steps need.
    pub(crate) const TILE_TOKENS: usize = LARGE.tokens.rows * LARGE.tokens.columns;
    pub(crate) const FEATURE_ROWS: usize = LARGE.first_row + Self::TILE_TOKENS;

    pub(super) fn pictures(&mut self, module: &Module) {
        let [first, second, third] = [0, 1, 2].map(|text| self.start(text));
        let mut large_parts = tower_steps(module, LARGE, 3).into_iter();
        self.run_tower([TINY, SMALL].into_iter().flat_map(|picture| tower_steps(module, picture, 1)));

        // The model's own steps run between the parts of a tile.
        self.run_tower(large_parts.next());
        self.step(&[(first, 29)]);
        self.step(&[(first, 20)]);
        self.show(module, SMALL, 3);
        self.run_tower(large_parts.next());
        self.step(&[(second, 6), (first, 1)]);
        self.show(module, TINY, 1);
        self.run_tower(large_parts);
        self.step(&[(third, 180), (first, 1), (second, 2)]);
        self.show(module, LARGE, 21);
        self.step(&[(third, 1)]);
        self.last_spans()[0].rope_lag = 143;
    }

    fn run_tower(&mut self, steps: impl IntoIterator<Item = Batch>) {
        for batch in steps {
            self.batches.push(batch);
            self.identities.push(Vec::new());
        }
    }

    fn last_spans(&mut self) -> &mut [celer_core::Span] {
        self.batches.last_mut().map_or(&mut [], |batch| &mut batch.spans)
    }

    /// Makes a picture of the rows from `offset` on, in the last step's first span. They see each other, and have
    /// M-RoPE's places.
    fn show(&mut self, module: &Module, Picture { tokens, first_row }: Picture, offset: usize) {
        let span = &mut self.last_spans()[0];
        let start = span.position + offset;
        span.places.extend((span.position..start).map(|position| Place::of_text(position, 0)));
        span.places.extend((0..tokens.area()).map(|token| Place {
            rope_position: start as u32,
            grid_row: (token / tokens.columns) as u16,
            grid_column: (token % tokens.columns) as u16,
            last_key: (start + tokens.area() - 1) as u32,
            feature_row: module.vision.as_ref().map(|_| (first_row + token) as u32),
        }));
        span.rope_lag = tokens.area() - tokens.rows.max(tokens.columns);
    }
}

/// The steps that encode a picture of random bytes, if the module has a tower.
fn tower_steps(module: &Module, Picture { tokens, first_row }: Picture, parts: usize) -> Vec<Batch> {
    let input =
        module.find_graph(NamedGraph::TOWER).and_then(|graph| module.find_input(graph, Vision::PATCHES));
    let (Some(Vision { tower, .. }), Ok(input)) = (&module.vision, input) else { return Vec::new() };
    let mut random = Random(first_row as u64);
    let patches =
        (0..tokens.area() * tower.group() * tower.patch_words()).map(|_| random.next() as u32).collect();
    let batch = tower.batch(input, &Tile { key: [0; 32], tokens, patches }, first_row);
    Vec::from_iter((0..parts).map(|index| Batch { part: Part { index, count: parts }, ..batch.clone() }))
}
