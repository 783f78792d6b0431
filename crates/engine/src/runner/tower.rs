//! Runs the vision tower, between the model's steps, for the tiles that sequences are about to read.
//!
//! A tile may be the work of thousands of tokens. So it is cut into [parts](Part), and no more runs between two of
//! the model's steps than a short chunk of a prompt would take.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use celer_core::{Batch, KernelChoice, Part, Tile, Token};

use super::Runner;
use super::feature_store::{FeatureKey, FeatureStore, Hold};
use super::lease::Lease;
use super::steps::Steps;
use super::tiles::PromptTiles;
use crate::options::VisionOptions;

/// Between two of the model's steps, the tower may do the work of a full step's rows divided by this.
const WORK_DIVISOR: usize = 2;

pub(super) struct TowerRunner {
    pub(super) options: VisionOptions,
    kernel_choice: KernelChoice,
    store: FeatureStore,
    /// The tiles that are held and not ready. Only the first may have begun.
    queue: VecDeque<Encoding>,
    /// A sequence has found no room in the store since the tower last ran. Younger ones then leave it what comes free.
    is_crowded: bool,
    last_private_key: u64,
    submitted_steps: u64,
    encoded_tiles: u64,
}

struct Encoding {
    hold: Hold,
    tile: Tile,
    adapter: Option<usize>,
    /// Its next part, once it has begun.
    batch: Option<Batch>,
}

impl TowerRunner {
    pub(super) fn new(options: VisionOptions, kernel_choice: KernelChoice) -> Self {
        Self {
            store: FeatureStore::new(options.vision.feature_rows),
            options,
            kernel_choice,
            queue: VecDeque::new(),
            is_crowded: false,
            last_private_key: 0,
            submitted_steps: 0,
            encoded_tiles: 0,
        }
    }

    /// Holds a tile's features, and queues its encoding unless they are in the store.
    fn hold(&mut self, tile: &Tile, adapter: Option<usize>, shared_as: Option<FeatureKey>) -> Option<Hold> {
        let key = shared_as.unwrap_or_else(|| {
            self.last_private_key += 1;
            FeatureKey::Private(self.last_private_key)
        });
        if self.is_crowded {
            return None;
        }
        if let Some(hold) = self.store.share(key) {
            return Some(hold);
        }
        let hold = self.store.allocate(key, tile.tokens.area());
        self.is_crowded = hold.is_none();
        self.queue.extend(hold.map(|hold| Encoding { hold, tile: tile.clone(), adapter, batch: None }));
        hold
    }

    fn release(&mut self, key: FeatureKey) {
        if !self.store.release(key) {
            self.queue.retain(|encoding| encoding.hold.key != key);
        }
    }

    /// Submits the next parts, up to the work of `budget` tokens, and at least one.
    fn advance(&mut self, steps: &mut Steps, budget: f64) -> Result<bool> {
        self.is_crowded = false;
        let mut spent = 0.0;
        while let Some(encoding) = self.queue.front_mut() {
            let VisionOptions { vision, patches, cost } = &self.options;
            let work = cost.in_tokens(encoding.tile.tokens.area() * vision.tower.group());
            let parts = ((work / budget).ceil() as usize).clamp(1, cost.max_parts);
            let part_work = work / parts as f64;
            if spent > 0.0 && spent + part_work > budget {
                break;
            }
            spent += part_work;

            let mut batch = encoding.batch.take().unwrap_or_else(|| Batch {
                kernel_choice: self.kernel_choice,
                part: Part { index: 0, count: parts },
                ..vision.tower.batch(*patches, &encoding.tile, encoding.hold.first_row)
            });
            batch.spans[0].adapter = encoding.adapter;
            steps.submit(&batch)?;
            self.submitted_steps += 1;
            batch.part.index += 1;
            if batch.part.index < parts {
                encoding.batch = Some(batch);
                continue;
            }
            self.store.set_ready(encoding.hold.key);
            self.queue.pop_front();
            self.encoded_tiles += 1;
        }
        Ok(spent > 0.0)
    }
}

impl VisionOptions {
    /// Finds the places of these tiles in a prompt, or says why the model can't take them.
    pub(crate) fn place_tiles(&self, prompt: &[u32], tiles: Vec<Tile>) -> Result<PromptTiles> {
        let (tower, most) = (&self.vision.tower, self.vision.tile_tokens);
        for Tile { tokens, patches, .. } in &tiles {
            let area = tokens.area();
            ensure!((1..=most).contains(&area), "a picture has {area} tokens, but may have 1 to {most}");
            let fits = patches.len() == area * tower.group() * tower.patch_words();
            ensure!(fits, "a picture was prepared for another model");
        }
        PromptTiles::new(tower, prompt, tiles)
    }
}

impl Runner {
    pub(crate) fn vision(&self) -> Option<&VisionOptions> {
        self.tower.as_ref().map(|tower| &tower.options)
    }

    pub(crate) fn tower_steps(&self) -> u64 {
        self.tower.as_ref().map_or(0, |tower| tower.submitted_steps)
    }

    pub(crate) fn encoded_tiles(&self) -> u64 {
        self.tower.as_ref().map_or(0, |tower| tower.encoded_tiles)
    }

    /// Gives the tower its turn, which comes once for each of the model's steps. Returns whether it had work.
    pub(crate) fn run_tower(&mut self) -> Result<bool> {
        let budget = self.step_rows().div_ceil(WORK_DIVISOR) as f64;
        self.tower.as_mut().map_or(Ok(false), |tower| tower.advance(&mut self.steps, budget))
    }

    /// Asks for the features of a sequence's next `wanted` tokens, and returns how many of those can run now.
    ///
    /// That is none while a tile is still being encoded, so how a prompt is cut does not depend on the tower's pace. It
    /// is fewer only if the store is full.
    pub(crate) fn hold_features(&mut self, lease: &mut Lease, mut wanted: usize) -> usize {
        let Some(tower) = &mut self.tower else { return wanted };
        for run in lease.tiles.runs_in(lease.computed..lease.computed + wanted) {
            let tile = lease.tiles.tile(run.tile);
            let held = lease.features.get(&run.tile).copied();
            let shared_as = || lease.prefix.as_ref().map(|prefix| FeatureKey::Shared(prefix.tile_hash(tile)));
            let Some(hold) = held.or_else(|| tower.hold(tile, lease.adapter, shared_as())) else {
                return wanted.min(run.positions.start.saturating_sub(lease.computed));
            };
            lease.features.insert(run.tile, hold);
            if !tower.store.is_ready(hold.key) {
                wanted = 0;
            }
        }
        wanted
    }

    /// Gives up the features of the tiles before this one.
    pub(super) fn release_features(&mut self, lease: &mut Lease, next_tile: usize) {
        let Some(tower) = &mut self.tower else { return };
        for (_, hold) in lease.features.extract_if(..next_tile, |_, _| true) {
            tower.release(hold.key);
        }
    }

    /// Gives the span that was just added the places of its rows.
    pub(super) fn place_rows(&mut self, lease: &Lease) {
        let (Some(tower), Some(span)) = (&self.tower, self.batch.spans.last_mut()) else { return };
        let positions = span.position..span.position + span.rows.len();
        span.rope_lag = lease.tiles.rope_lag(positions.end);
        let first_row = |tile| lease.features.get(&tile).map(|hold| hold.first_row);
        lease.tiles.list_places(positions, first_row, &mut span.places);

        let Some(id) = tower.options.vision.tower.looked_up_as else { return };
        for (place, token) in span.places.iter().zip(&mut self.batch.tokens[span.rows.clone()]) {
            if place.feature_row.is_some() {
                *token = Token::Id(id);
            }
        }
    }
}
