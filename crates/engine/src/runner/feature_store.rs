//! Hands out the rows of the feature store.
//!
//! A tile's features stay there while any sequence holds them, and after that until their rows are needed. So a
//! picture that comes again is not encoded again, even where the prefix cache can't supply its tokens.

use std::ops::Range;

use super::prefix::BlockHash;

/// Names one tile's features.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FeatureKey {
    /// By its content and its request's salt.
    Shared(BlockHash),
    /// For a sequence that takes no part in the prefix cache. It is never used twice.
    Private(u64),
}

pub(super) struct FeatureStore {
    capacity: usize,
    /// In the order of their rows.
    entries: Vec<Entry>,
    clock: u64,
}

struct Entry {
    key: FeatureKey,
    rows: Range<usize>,
    holders: usize,
    last_used: u64,
    /// The step that fills its rows has been submitted, so every later step will find them.
    is_ready: bool,
}

/// A sequence's hold on one tile's features.
#[derive(Clone, Copy)]
pub(super) struct Hold {
    pub(super) key: FeatureKey,
    pub(super) first_row: usize,
}

impl FeatureStore {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, entries: Vec::new(), clock: 0 }
    }

    /// Holds features that are there already, or are about to be.
    pub(super) fn share(&mut self, key: FeatureKey) -> Option<Hold> {
        let entry = self.find(key)?;
        entry.holders += 1;
        Some(Hold { key, first_row: entry.rows.start })
    }

    /// Holds rows for features that are yet to be computed, unless the held ones leave no room.
    pub(super) fn allocate(&mut self, key: FeatureKey, rows: usize) -> Option<Hold> {
        let mut evicted = Vec::from_iter(self.entries.iter().filter(|entry| entry.holders == 0));
        evicted.sort_by_key(|entry| entry.last_used);
        // Only what lies in the chosen gap is lost, and nothing if there is no gap.
        let first_row = std::iter::once(None)
            .chain(evicted.iter().map(|entry| Some(entry.last_used)))
            .find_map(|up_to| self.find_gap(rows, up_to))?;

        let rows = first_row..first_row + rows;
        self.entries.retain(|entry| entry.rows.end <= rows.start || rows.end <= entry.rows.start);
        let index = self.entries.partition_point(|entry| entry.rows.start < first_row);
        self.entries.insert(index, Entry { key, rows, holders: 1, last_used: 0, is_ready: false });
        Some(Hold { key, first_row })
    }

    /// The first gap of this many rows, if the entries that nobody has held since `evicted_up_to` were gone.
    fn find_gap(&self, rows: usize, evicted_up_to: Option<u64>) -> Option<usize> {
        let stays = |entry: &&Entry| entry.holders > 0 || Some(entry.last_used) > evicted_up_to;
        let mut start = 0;
        for entry in self.entries.iter().filter(stays) {
            if entry.rows.start - start >= rows {
                break;
            }
            start = entry.rows.end;
        }
        (start + rows <= self.capacity).then_some(start)
    }

    pub(super) fn is_ready(&self, key: FeatureKey) -> bool {
        self.entries.iter().any(|entry| entry.key == key && entry.is_ready)
    }

    pub(super) fn set_ready(&mut self, key: FeatureKey) {
        if let Some(entry) = self.find(key) {
            entry.is_ready = true;
        }
    }

    /// Gives up a hold, and returns whether anyone still has one.
    pub(super) fn release(&mut self, key: FeatureKey) -> bool {
        self.clock += 1;
        let now = self.clock;
        let Some(entry) = self.find(key) else { return false };
        entry.holders -= 1;
        entry.last_used = now;
        let is_held = entry.holders > 0;
        let may_be_wanted_again = entry.is_ready && matches!(key, FeatureKey::Shared(_));
        if !is_held && !may_be_wanted_again {
            self.entries.retain(|entry| entry.key != key);
        }
        is_held
    }

    fn find(&mut self, key: FeatureKey) -> Option<&mut Entry> {
        self.entries.iter_mut().find(|entry| entry.key == key)
    }
}
