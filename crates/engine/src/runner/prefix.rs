//! The names under which the prefix cache knows a sequence's blocks.
//!
//! A block's state depends on every token up to its end, so its hash covers its own tokens and the hash of
//! the block before it:
//!
//! ```text
//!   adapter, salt ──► root ──► hash 0 ──► hash 1 ──► hash 2
//!                                ▲          ▲          ▲
//!                              tokens     tokens     tokens
//!                              0..32      32..64     64..96
//! ```
//!
//! A picture's placeholder tokens say nothing of what it shows, so a block's hash also covers the key of each tile
//! that reaches into it.
//!
//! Two sequences can therefore share a block exactly when they have the same hash for it. This is vLLM's
//! [automatic prefix caching](https://docs.vllm.ai/en/latest/design/prefix_caching/).

use std::hash::{BuildHasher, Hash, RandomState};
use std::ops::Range;

use celer_core::{BLOCK_TOKENS, Tile};

use super::tiles::PromptTiles;

/// Stands for every token up to the end of one block.
pub(super) type BlockHash = u128;

/// Makes 128-bit hashes. Its keys are random, so nobody can craft a prompt that collides with another's.
#[derive(Clone, Default)]
pub(super) struct BlockHasher {
    high: RandomState,
    low: RandomState,
}

impl BlockHasher {
    fn hash(&self, content: impl Hash) -> BlockHash {
        let high = BlockHash::from(self.high.hash_one(&content));
        let low = BlockHash::from(self.low.hash_one(&content));
        high << 64 | low
    }
}

/// The hashes of one sequence's blocks, and how many of those blocks the prefix cache has been offered.
pub(super) struct PrefixIndex {
    hasher: BlockHasher,
    /// The hash of the adapter and the salt, which starts the chain.
    root: BlockHash,
    hashes: Vec<BlockHash>,
    published: usize,
    /// The blocks after this many are neither looked up nor published.
    max_blocks: usize,
}

impl PrefixIndex {
    pub(super) fn new(hasher: &BlockHasher, adapter: Option<usize>, salt: &str, max_blocks: usize) -> Self {
        let root = hasher.hash((adapter, salt));
        Self { hasher: hasher.clone(), root, hashes: Vec::new(), published: 0, max_blocks }
    }

    /// Hashes the whole blocks of `tokens` that have no hash yet. The same tokens give other state once a
    /// sequence is `long`, so that is part of each hash.
    pub(super) fn extend(&mut self, tokens: &[u32], tiles: &PromptTiles, long: bool) {
        let (blocks, _) = tokens.as_chunks::<BLOCK_TOKENS>();
        for block in blocks.iter().take(self.max_blocks).skip(self.hashes.len()) {
            let parent = self.hashes.last().copied().unwrap_or(self.root);
            let start = self.hashes.len() * BLOCK_TOKENS;
            let runs = tiles.runs_in(start..start + BLOCK_TOKENS).iter();
            let keys = Vec::from_iter(runs.map(|run| (run.positions.start, &tiles.tile(run.tile).key)));
            self.hashes.push(self.hasher.hash((parent, long, block, keys)));
        }
    }

    /// The name under which the sequences that have this adapter and salt share a tile's features.
    pub(super) fn tile_hash(&self, tile: &Tile) -> BlockHash {
        self.hasher.hash((self.root, tile.key))
    }

    pub(super) fn clear(&mut self) {
        self.hashes.clear();
    }

    pub(super) fn hashes(&self) -> &[BlockHash] {
        &self.hashes
    }

    /// The hashes of the blocks that end no later than this position.
    pub(super) fn up_to(&self, position: usize) -> &[BlockHash] {
        &self.hashes[..(position / BLOCK_TOKENS).min(self.hashes.len())]
    }

    /// Records that the sequence starts with this many blocks from the cache.
    pub(super) fn start_after(&mut self, blocks: usize) {
        self.published = blocks;
    }

    /// The blocks that have been filled since the last call. They have their hashes, and now count as
    /// published.
    pub(super) fn take_filled(
        &mut self,
        computed_tokens: &[u32],
        tiles: &PromptTiles,
        long: bool,
    ) -> Range<usize> {
        let filled = self.published..(computed_tokens.len() / BLOCK_TOKENS).min(self.max_blocks);
        if !filled.is_empty() {
            self.extend(computed_tokens, tiles, long);
            self.published = filled.end;
        }
        filled
    }

    /// The hash of the published blocks, if they end exactly at `position`.
    pub(super) fn published_up_to(&self, position: usize) -> Option<BlockHash> {
        if position != self.published * BLOCK_TOKENS {
            return None;
        }
        self.hashes[..self.published].last().copied()
    }

    pub(super) fn has_unpublished(&self) -> bool {
        self.published < self.hashes.len()
    }

    /// Whether the next block that this sequence will publish is one of `other`'s too.
    pub(super) fn next_block_is_in(&self, other: &Self) -> bool {
        let next = self.hashes.get(self.published);
        next.is_some() && next == other.hashes.get(self.published)
    }
}
