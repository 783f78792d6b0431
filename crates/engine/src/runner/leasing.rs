//! How a runner leases its blocks and slots to sequences, and finds those that an earlier sequence has
//! filled.
//!
//! Steps run in the order of submission. A block or a slot may therefore be leased again while a step that
//! uses it is still running.

use std::ops::Range;

use celer_core::{BLOCK_TOKENS, StateCopy};

use super::Runner;
use super::lease::Lease;
use super::prefix::{BlockHash, PrefixIndex};
use super::recurrent::RecurrentState;
use super::snapshots::Snapshots;
use super::tiles::PromptTiles;
use crate::options::Repeatability;

/// How many of a sequence's first blocks the prefix cache can supply.
#[derive(Default)]
struct PrefixHit {
    /// The blocks after which the KV cache could resume.
    paged_blocks: usize,
    /// The blocks after which all state could resume. For a recurrent model, that takes a snapshot too.
    blocks: usize,
}

impl Runner {
    /// The blocks that sequences hold, over all pools.
    pub(crate) fn blocks_used(&self) -> usize {
        self.paged.iter().map(|cache| cache.allocator().held()).sum()
    }

    pub(crate) fn blocks_total(&self) -> usize {
        self.paged.iter().map(|cache| cache.allocator().capacity()).sum()
    }

    pub(crate) fn slots_used(&self) -> usize {
        self.slots.as_ref().map_or(0, |slots| slots.held())
    }

    /// A lease that holds nothing yet. It shares prefixes of up to `shareable_tokens` with the leases that
    /// have the same adapter and salt. Without a salt, it neither reads nor writes the prefix cache.
    pub(crate) fn new_lease(
        &self,
        adapter: Option<usize>,
        salt: Option<&str>,
        shareable_tokens: usize,
    ) -> Lease {
        let index = |(hasher, salt)| PrefixIndex::new(hasher, adapter, salt, shareable_tokens / BLOCK_TOKENS);
        Lease::new(adapter, self.hasher.as_ref().zip(salt).map(index))
    }

    /// Whether a lease's state is still of use when its sequence has `length` tokens. State from the short
    /// side of the model's limit is of no use on the long side.
    pub(crate) fn is_valid_at(&self, lease: &Lease, length: usize) -> bool {
        lease.long == self.is_long(length)
    }

    fn is_long(&self, length: usize) -> bool {
        self.short_limit.is_some_and(|limit| length > limit)
    }

    /// How many of `tokens` the prefix cache would supply if this empty lease were admitted now.
    pub(crate) fn cached_tokens(&self, lease: &mut Lease, tokens: &[u32]) -> usize {
        self.look_up(lease, tokens).blocks * BLOCK_TOKENS
    }

    /// Starts an empty lease from the longest cached prefix of `tokens`. If there is no room for the rest of
    /// them, the lease stays empty and this returns false.
    pub(crate) fn admit(&mut self, lease: &mut Lease, tokens: &[u32]) -> bool {
        let hit = self.look_up(lease, tokens);
        lease.computed = hit.blocks * BLOCK_TOKENS;
        let mut shared: &[BlockHash] = &[];
        if let Some(prefix) = &mut lease.prefix {
            prefix.start_after(hit.blocks);
            lease.resume_point = prefix.up_to(self.reusable(&lease.tiles, tokens.len())).len() * BLOCK_TOKENS;
            shared = &prefix.hashes()[..hit.blocks];
            if self.slots.is_some() {
                lease.snapshots = Snapshots::new(tokens.len(), hit.paged_blocks);
            }
        }

        let mut fits = true;
        for cache in &mut self.paged {
            let table = cache.share_prefix(shared);
            fits &= cache.has_room(&table, tokens.len());
            lease.tables.push(table);
        }
        if fits && let Some(slots) = &mut self.slots {
            lease.recurrent = RecurrentState::start(shared.last().copied(), slots, &mut self.batch.copies);
            fits = lease.recurrent.is_some();
        }
        if !fits {
            self.release(lease, tokens);
        }
        fits
    }

    /// Brings an empty lease's hashes up to date with `tokens`, and looks them up in the prefix cache.
    fn look_up(&self, lease: &mut Lease, tokens: &[u32]) -> PrefixHit {
        let has_changed_sides = !self.is_valid_at(lease, tokens.len());
        lease.long = self.is_long(tokens.len());
        let Some(prefix) = &mut lease.prefix else { return PrefixHit::default() };
        if has_changed_sides {
            prefix.clear();
        }
        prefix.extend(tokens, &lease.tiles, lease.long);
        self.longest_hit(prefix.up_to(self.reusable(&lease.tiles, tokens.len())))
    }

    /// The most tokens that the cache may supply to a sequence of this length. The last token is always left out,
    /// because it must be computed to give its logits.
    fn reusable(&self, tiles: &PromptTiles, length: usize) -> usize {
        let mut end = (length - 1) / BLOCK_TOKENS * BLOCK_TOKENS;
        // A first run must be able to end a step where its repeat resumes.
        while self.repeatability == Repeatability::WhenAlone
            && let Some(whole) = tiles.whole_around(end)
        {
            end = whole.start / BLOCK_TOKENS * BLOCK_TOKENS;
        }
        end
    }

    /// A pool with a window needs only the last few blocks of a prefix, so a miss does not end the search.
    fn longest_hit(&self, hashes: &[BlockHash]) -> PrefixHit {
        let mut hit = PrefixHit::default();
        // For each pool, the number of cached blocks in a row that end at the current one.
        let mut runs = vec![0; self.paged.len()];
        for (index, &hash) in hashes.iter().enumerate() {
            let blocks = index + 1;
            let mut can_resume = true;
            for (cache, run) in self.paged.iter().zip(&mut runs) {
                *run = if cache.allocator().contains(hash) { *run + 1 } else { 0 };
                let visible_blocks = blocks - cache.first_visible_block(blocks * BLOCK_TOKENS);
                can_resume &= *run >= visible_blocks;
            }
            if can_resume {
                hit.paged_blocks = blocks;
                if self.slots.as_ref().is_none_or(|slots| slots.contains(hash)) {
                    hit.blocks = blocks;
                }
            }
        }
        hit
    }

    /// Finds room for up to `wanted` more tokens, and returns for how many.
    pub(crate) fn reserve(&mut self, lease: &mut Lease, wanted: usize) -> usize {
        let mut length = lease.computed + wanted;
        if let Some(landmark) = lease.snapshots.next_landmark(lease.computed) {
            length = length.min(landmark);
        }
        for (cache, table) in self.paged.iter().zip(&lease.tables) {
            length = length.min(cache.reachable_length(table));
        }
        if let Some(whole) = lease.tiles.whole_around(length) {
            length = whole.start.max(lease.computed);
        }
        for (cache, table) in self.paged.iter_mut().zip(&mut lease.tables) {
            cache.grow(table, length);
        }
        length - lease.computed
    }

    /// Declares that the computed tokens will not be [rewound](Self::rewind). What is new goes to the prefix
    /// cache, and blocks that have left their window are given back. Call it between a sequence's steps.
    pub(crate) fn commit(&mut self, lease: &mut Lease, tokens: &[u32]) {
        let filled = self.publish(lease, tokens);
        if !filled.is_empty() {
            if lease.computed <= lease.resume_point {
                self.adopt_cached(lease, filled);
            }
            self.snapshot(lease);
        }
        if let (Some(slots), Some(state)) = (&mut self.slots, &mut lease.recurrent) {
            state.drop_earlier(slots);
        }
        for (cache, table) in self.paged.iter_mut().zip(&mut lease.tables) {
            cache.slide_window(table, lease.computed);
        }
        self.release_features(lease, lease.tiles.next_tile(lease.computed));
    }

    /// Offers the newly filled blocks to the prefix cache, and returns their indexes.
    fn publish(&mut self, lease: &mut Lease, tokens: &[u32]) -> Range<usize> {
        let Some(prefix) = &mut lease.prefix else { return 0..0 };
        // The last computed token may be one that the device has chosen and the host has not seen yet.
        let computed_tokens = &tokens[..lease.computed.min(tokens.len())];
        let filled = prefix.take_filled(computed_tokens, &lease.tiles, lease.long);
        for (cache, table) in self.paged.iter_mut().zip(&lease.tables) {
            cache.publish(table, filled.clone(), prefix.hashes());
        }
        filled
    }

    /// Swaps newly filled state for the prefix cache's own, where that had some already. A prefix is computed
    /// again if any part of its state is missing, and the copies may differ in their last bits. A repeat of this
    /// sequence will go on from the cache's copy, so this sequence must too.
    fn adopt_cached(&mut self, lease: &mut Lease, filled: Range<usize>) {
        let Some(prefix) = &lease.prefix else { return };
        for (cache, table) in self.paged.iter_mut().zip(&mut lease.tables) {
            cache.adopt(table, filled.clone(), prefix.hashes());
        }
        if let Some(slots) = &mut self.slots
            && let Some(state) = &lease.recurrent
            && let Some(hash) = prefix.published_up_to(lease.computed)
        {
            state.load_snapshot(hash, slots, &mut self.batch.copies);
        }
    }

    /// Caches the recurrent state at the end of the published blocks, if it stands there or a draft has just passed there.
    fn snapshot(&mut self, lease: &mut Lease) {
        let position = lease.computed / BLOCK_TOKENS * BLOCK_TOKENS;
        if let Some(slots) = &mut self.slots
            && let Some(slot) =
                lease.recurrent.as_ref().and_then(|state| state.slot_at(position, lease.computed))
            && let Some(prefix) = &lease.prefix
            && let Some(hash) = prefix.published_up_to(position)
        {
            lease.snapshots.take(slot, position, hash, slots, &mut self.batch.copies);
        }
    }

    /// Finds room for a sequence's next token and up to `wanted` draft tokens after it, and returns for how many of those.
    pub(crate) fn reserve_draft(&mut self, lease: &mut Lease, wanted: usize) -> usize {
        let free_slots = self.slots.as_ref().map_or(usize::MAX, |slots| slots.available());
        self.reserve(lease, 1 + wanted.min(free_slots)).saturating_sub(1)
    }

    /// Makes it possible to [rewind](Self::rewind) to where the lease stands, by going on from a copy of its recurrent
    /// state. Returns false if no slot is free for that.
    pub(crate) fn prepare_rewind(&mut self, lease: &mut Lease) -> bool {
        let (Some(slots), Some(state)) = (&mut self.slots, &mut lease.recurrent) else { return true };
        let from = state.slot();
        let Some(to) = state.move_on(lease.computed, slots) else { return false };
        self.batch.copies.push(StateCopy::Slot { from, to });
        true
    }

    /// Forgets the tokens from `position` on. Since the last commit, each must have been [fed as a draft
    /// token](Self::feed_draft) or after a rewind was [prepared](Self::prepare_rewind).
    pub(crate) fn rewind(&mut self, lease: &mut Lease, position: usize) {
        if let (Some(slots), Some(state)) = (&mut self.slots, &mut lease.recurrent) {
            state.rewind(position, slots);
        }
        lease.computed = lease.computed.min(position);
    }

    /// Gives back all that a lease holds. Its filled blocks stay in the prefix cache until they are evicted.
    pub(crate) fn release(&mut self, lease: &mut Lease, tokens: &[u32]) {
        self.publish(lease, tokens);
        for (cache, table) in self.paged.iter_mut().zip(lease.tables.drain(..)) {
            cache.release(table);
        }
        if let (Some(slots), Some(state)) = (&mut self.slots, lease.recurrent.take()) {
            state.release(slots);
        }
        self.release_features(lease, usize::MAX);
        lease.computed = 0;
    }
}
