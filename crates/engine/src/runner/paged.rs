//! The paged KV cache of [PagedAttention](https://arxiv.org/abs/2309.06180).
//!
//! A sequence's keys and values lie in blocks of [`BLOCK_TOKENS`] tokens, which may be anywhere in a pool.
//! Its block table lists them in order. With a sliding window, blocks that no later token can see are given
//! back.

use std::ops::Range;

use celer_core::BLOCK_TOKENS;

use super::block_allocator::BlockAllocator;
use super::prefix::BlockHash;

/// One sequence's blocks in one pool.
pub(super) struct BlockTable {
    blocks: Vec<u32>,
    /// The entries before this one have left the window. They are no longer held, and may name any block.
    first_held: usize,
}

impl BlockTable {
    pub(super) fn blocks(&self) -> &[u32] {
        &self.blocks
    }
}

/// The blocks of one pool, which all the layers with one window share.
pub(super) struct PagedCache {
    allocator: BlockAllocator,
    window: Option<usize>,
    /// The most tokens that a sequence can't cut into chunks, which is at least one.
    whole_tokens: usize,
}

impl PagedCache {
    pub(super) fn new(blocks: usize, window: Option<usize>, whole_tokens: usize) -> Self {
        Self { allocator: BlockAllocator::new(blocks), window, whole_tokens: whole_tokens.max(1) }
    }

    pub(super) fn allocator(&self) -> &BlockAllocator {
        &self.allocator
    }

    /// The first block that a token at `position` attends to.
    pub(super) fn first_visible_block(&self, position: usize) -> usize {
        match self.window {
            Some(window) => (position + 1).saturating_sub(window) / BLOCK_TOKENS,
            None => 0,
        }
    }

    /// The most blocks that one token attends to, or the tokens that must share a step.
    fn max_visible_blocks(&self) -> usize {
        match self.window {
            Some(window) => (window - 1 + self.whole_tokens - 1).div_ceil(BLOCK_TOKENS) + 1,
            None => usize::MAX,
        }
    }

    /// The longest sequence that fits when it runs alone.
    pub(super) fn longest_sequence(&self) -> usize {
        let blocks = self.allocator.capacity();
        if blocks < self.max_visible_blocks() { blocks * BLOCK_TOKENS } else { usize::MAX }
    }

    /// Starts a table with a cached prefix, of which every block that is still visible must be in the cache.
    pub(super) fn share_prefix(&mut self, prefix: &[BlockHash]) -> BlockTable {
        let first_held = self.first_visible_block(prefix.len() * BLOCK_TOKENS);
        let mut blocks = vec![0; first_held];
        for &hash in &prefix[first_held..] {
            blocks.extend(self.allocator.share(hash));
        }
        BlockTable { blocks, first_held }
    }

    /// Whether the free blocks would let this table's sequence reach `length` tokens.
    pub(super) fn has_room(&self, table: &BlockTable, length: usize) -> bool {
        let held = table.blocks.len() - table.first_held;
        let needed = (length.div_ceil(BLOCK_TOKENS) - table.first_held).min(self.max_visible_blocks());
        held + self.allocator.available() >= needed
    }

    /// The length to which this table could grow if it took every free block.
    pub(super) fn reachable_length(&self, table: &BlockTable) -> usize {
        (table.blocks.len() + self.allocator.available()) * BLOCK_TOKENS
    }

    /// Adds blocks until the table covers `length` tokens, which must be [reachable](Self::reachable_length).
    pub(super) fn grow(&mut self, table: &mut BlockTable, length: usize) {
        for _ in table.blocks.len()..length.div_ceil(BLOCK_TOKENS) {
            table.blocks.extend(self.allocator.allocate());
        }
    }

    /// Offers some filled entries of a table to the prefix cache.
    pub(super) fn publish(&mut self, table: &BlockTable, entries: Range<usize>, hashes: &[BlockHash]) {
        for entry in entries {
            self.allocator.publish(table.blocks[entry], hashes[entry]);
        }
    }

    /// Makes some published entries of a table name the blocks that the prefix cache has for their hashes.
    pub(super) fn adopt(&mut self, table: &mut BlockTable, entries: Range<usize>, hashes: &[BlockHash]) {
        for entry in entries {
            if let Some(cached) = self.allocator.share(hashes[entry]) {
                self.allocator.release(std::mem::replace(&mut table.blocks[entry], cached));
            }
        }
    }

    /// Gives back the blocks that no token from `position` on will attend to.
    pub(super) fn slide_window(&mut self, table: &mut BlockTable, position: usize) {
        let first_visible = self.first_visible_block(position);
        for &block in &table.blocks[table.first_held..first_visible] {
            self.allocator.release(block);
        }
        table.first_held = first_visible;
    }

    /// Gives back all of a table's blocks. The last goes first, so that eviction shortens a prefix from its
    /// end.
    pub(super) fn release(&mut self, table: BlockTable) {
        for &block in table.blocks[table.first_held..].iter().rev() {
            self.allocator.release(block);
        }
    }
}
