//! Keeps the tiles of recent pictures, since a client sends a conversation's pictures again with every turn.

use celer_core::Tile;
use lru::LruCache;

/// Stands for a picture's file and its request's salt.
pub(crate) type Key = [u8; 32];

pub(crate) struct TileCache {
    pictures: LruCache<Key, Vec<Tile>>,
    bytes: usize,
    capacity: usize,
}

impl TileCache {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { pictures: LruCache::unbounded(), bytes: 0, capacity }
    }

    pub(crate) fn get(&mut self, key: &Key) -> Option<Vec<Tile>> {
        self.pictures.get(key).cloned()
    }

    pub(crate) fn put(&mut self, key: Key, tiles: Vec<Tile>) {
        self.bytes += bytes_of(&tiles);
        self.bytes -= self.pictures.put(key, tiles).map_or(0, |twin| bytes_of(&twin));
        self.resize(self.capacity);
    }

    /// Forgets the pictures that were used longest ago, until the rest fit.
    pub(crate) fn resize(&mut self, capacity: usize) {
        self.capacity = capacity;
        while self.bytes > capacity
            && let Some((_, tiles)) = self.pictures.pop_lru()
        {
            self.bytes -= bytes_of(&tiles);
        }
    }
}

fn bytes_of(tiles: &[Tile]) -> usize {
    tiles.iter().map(Tile::bytes).sum()
}
