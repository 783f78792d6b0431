//! Where a prompt's pictures stand among its tokens, and what that means for each token's place.

use std::ops::Range;

use anyhow::{Result, ensure};
use celer_core::{Place, Tile, TileMask, Tower};

/// The tiles of one prompt. Its placeholder tokens, in order, stand for their tokens, in order.
#[derive(Default)]
pub(crate) struct PromptTiles {
    tiles: Vec<Tile>,
    runs: Vec<Run>,
    /// A tile's tokens see each other, so no step may end among them.
    are_whole: bool,
    /// RoPE goes by a token's row and column in its tile.
    has_grid_positions: bool,
}

/// Neighbouring placeholders of one tile. Some families put other tokens between a tile's rows.
pub(super) struct Run {
    pub(super) positions: Range<usize>,
    pub(super) tile: usize,
    /// How many of the tile's tokens come before it.
    first_token: usize,
    /// How far RoPE's positions trail those of the cache, before the run and after it.
    rope_lags: [usize; 2],
}

impl PromptTiles {
    pub(crate) fn new(tower: &Tower, prompt: &[u32], tiles: Vec<Tile>) -> Result<Self> {
        let expected: usize = tiles.iter().map(|tile| tile.tokens.area()).sum();
        let found = prompt.iter().filter(|&&token| token == tower.placeholder).count();
        ensure!(found == expected, "the prompt has {found} image tokens, but its pictures need {expected}");

        let (are_whole, has_grid_positions) = (tower.mask != TileMask::Causal, tower.mrope_section.is_some());
        let mut placeholders = (0..prompt.len()).filter(|&position| prompt[position] == tower.placeholder);
        let (mut runs, mut rope_lag) = (Vec::new(), 0);
        for (index, Tile { tokens: grid, .. }) in tiles.iter().enumerate() {
            let positions = Vec::from_iter(placeholders.by_ref().take(grid.area()));
            let mut first_token = 0;
            for run in positions.chunk_by(|before, after| before + 1 == *after) {
                let may_be_cut = !are_whole && !has_grid_positions;
                ensure!(may_be_cut || run.len() == grid.area(), "a picture's tokens must be neighbours");
                // On a grid, the text goes on after the longer side.
                let skipped = if has_grid_positions { grid.area() - grid.rows.max(grid.columns) } else { 0 };
                let rope_lags = [rope_lag, rope_lag + skipped];
                runs.push(Run { positions: run[0]..run[0] + run.len(), tile: index, first_token, rope_lags });
                first_token += run.len();
                rope_lag += skipped;
            }
        }
        Ok(Self { tiles, runs, are_whole, has_grid_positions })
    }

    pub(super) fn tile(&self, index: usize) -> &Tile {
        &self.tiles[index]
    }

    /// The runs that have a token at any of these positions.
    pub(super) fn runs_in(&self, positions: Range<usize>) -> &[Run] {
        let first = self.runs.partition_point(|run| run.positions.end <= positions.start);
        let end = self.runs.partition_point(|run| run.positions.start < positions.end);
        &self.runs[first..end.max(first)]
    }

    /// The first tile that has a token at or after `position`.
    pub(super) fn next_tile(&self, position: usize) -> usize {
        self.runs_in(position..usize::MAX).first().map_or(self.tiles.len(), |run| run.tile)
    }

    /// The tokens that must share a step, if a step that ended just before `position` would part them.
    pub(crate) fn whole_around(&self, position: usize) -> Option<Range<usize>> {
        let run = self.runs_in(position..position + 1).first()?;
        (self.are_whole && run.positions.start < position).then(|| run.positions.clone())
    }

    /// How far RoPE's positions trail those of the cache, for text that follows the tokens before `position`.
    pub(super) fn rope_lag(&self, position: usize) -> usize {
        self.runs_in(0..position).last().map_or(0, |run| run.rope_lags[1])
    }

    /// Appends the places of these positions, up to the last that is a placeholder. `first_row` says where a tile's
    /// features are.
    pub(super) fn list_places(
        &self,
        positions: Range<usize>,
        first_row: impl Fn(usize) -> Option<usize>,
        places: &mut Vec<Place>,
    ) {
        let mut next = positions.start;
        for run in self.runs_in(positions.clone()) {
            places.extend(
                (next..run.positions.start).map(|position| Place::of_text(position, run.rope_lags[0])),
            );
            let own = next.max(run.positions.start)..positions.end.min(run.positions.end);
            next = own.end;
            let first_row = first_row(run.tile);
            places.extend(own.map(|position| self.place(run, position, first_row)));
        }
    }

    fn place(&self, run: &Run, position: usize, first_row: Option<usize>) -> Place {
        let token = run.first_token + position - run.positions.start;
        let mut place = Place::of_text(position, run.rope_lags[0]);
        place.feature_row = first_row.map(|first| (first + token) as u32);
        if self.has_grid_positions {
            let columns = self.tiles[run.tile].tokens.columns;
            place.rope_position -= token as u32;
            (place.grid_row, place.grid_column) = ((token / columns) as u16, (token % columns) as u16);
        }
        if self.are_whole {
            place.last_key = run.positions.end as u32 - 1;
        }
        place
    }
}
