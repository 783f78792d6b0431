//! Leases blocks and slots to sequences, and finds those that an earlier sequence has already filled.
//!
//! Steps run in the order of submission, so state counts as written as soon as its step is submitted, and a
//! place may be leased again while a step that uses it is still running.

use std::hash::{BuildHasher, Hash, RandomState};
use std::ops::Range;

use anyhow::{Result, ensure};
use celer_core::{BLOCK_TOKENS, Limits, Span, StateCopy, States};

use crate::pool::{Key, Pool};

/// A template may word a prompt's last tokens differently once they are history, so a snapshot stays this
/// far from the end.
const SNAPSHOT_MARGIN: usize = 8;

struct Blocks {
    pool: Pool,
    window: Option<usize>,
}

impl Blocks {
    /// The first block that a token at `position` reads.
    fn first_read(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / BLOCK_TOKENS)
    }

    /// The most blocks that one token reads.
    fn most_read(&self) -> usize {
        self.window.map_or(usize::MAX, |window| (window - 1).div_ceil(BLOCK_TOKENS) + 1)
    }
}

/// The state of one sequence. The default holds nothing.
#[derive(Default)]
pub(crate) struct Lease {
    /// Tokens whose state is written.
    pub(crate) fed: usize,
    pub(crate) long: bool,
    tables: Vec<Table>,
    slot: Option<u32>,
    /// A position to go back to, and a slot with the recurrent state there.
    saved: Option<(usize, u32)>,
    /// What its keys are chained from. Without one, it has no part in the prefix cache.
    root: Option<Key>,
    /// One for each whole block of tokens that has been looked at.
    keys: Vec<Key>,
    published: usize,
    /// Positions where a later request is likely to want the recurrent state.
    landmarks: [usize; 2],
    /// The latest snapshot that is at no landmark, which the next one replaces.
    rolling: Option<Key>,
}

struct Table {
    blocks: Vec<u32>,
    /// The entries before this one have left the window and are no longer held.
    first: usize,
}

pub(crate) struct Memory {
    paged: Vec<Blocks>,
    /// Only for a model with recurrent state.
    slots: Option<Pool>,
    short_limit: usize,
    /// Only with the prefix cache. They are keyed at random, so no prompt can be made to collide.
    hashers: Option<[RandomState; 2]>,
    /// What the next step must copy first.
    pub(crate) copies: Vec<StateCopy>,
}

impl Memory {
    pub(crate) fn new(states: &States, limits: &Limits, prefix_cache: bool) -> Result<Self> {
        ensure!(limits.blocks.len() == states.pools.len(), "the limits need a block count for each pool");
        ensure!(states.recurrent.is_empty() || limits.slots > 0, "a recurrent model needs at least one slot");
        let pools = states.pools.iter().zip(&limits.blocks);
        Ok(Self {
            paged: pools
                .map(|(pool, &count)| Blocks { pool: Pool::new(count), window: pool.window })
                .collect(),
            slots: (!states.recurrent.is_empty()).then(|| Pool::new(limits.slots)),
            short_limit: states.short_limit.unwrap_or(usize::MAX),
            hashers: prefix_cache.then(Default::default),
            copies: Vec::new(),
        })
    }

    /// The longest sequence that fits when it runs alone.
    pub(crate) fn longest(&self) -> usize {
        let tight = self.paged.iter().filter(|blocks| blocks.pool.capacity() < blocks.most_read());
        tight.map(|blocks| blocks.pool.capacity() * BLOCK_TOKENS).min().unwrap_or(usize::MAX)
    }

    pub(crate) fn is_long(&self, length: usize) -> bool {
        length > self.short_limit
    }

    /// Blocks held, blocks in all and slots held.
    pub(crate) fn usage(&self) -> (usize, usize, usize) {
        let sum = |count: fn(&Pool) -> usize| self.paged.iter().map(|blocks| count(&blocks.pool)).sum();
        (sum(Pool::held), sum(Pool::capacity), self.slots.as_ref().map_or(0, Pool::held))
    }

    /// A lease that holds nothing yet. It shares prefixes with those that have the same salt, if it has one.
    pub(crate) fn empty_lease(&self, salt: Option<&str>) -> Lease {
        Lease {
            root: self.hashers.as_ref().zip(salt).map(|(hashers, salt)| key(hashers, salt)),
            ..Lease::default()
        }
    }

    /// How many of `tokens` an empty lease could start from now.
    pub(crate) fn cached_tokens(&self, lease: &mut Lease, tokens: &[u32]) -> usize {
        self.prepare(lease, tokens);
        self.longest_hits(reusable(&lease.keys, tokens)).1 * BLOCK_TOKENS
    }

    /// Starts an empty lease from the longest cached prefix, if there is room for the rest of `tokens`.
    pub(crate) fn admit(&mut self, lease: &mut Lease, tokens: &[u32]) -> bool {
        self.prepare(lease, tokens);
        let keys = reusable(&lease.keys, tokens);
        let (paged_hit, hit) = self.longest_hits(keys);
        lease.fed = hit * BLOCK_TOKENS;
        lease.published = hit;
        let near_end = tokens.len().saturating_sub(SNAPSHOT_MARGIN) / BLOCK_TOKENS;
        lease.landmarks = [paged_hit, near_end].map(|block| block * BLOCK_TOKENS);

        let mut fits = true;
        for blocks in &mut self.paged {
            let first = blocks.first_read(lease.fed);
            let mut table = Table { blocks: vec![0; first], first };
            table.blocks.extend(keys[first..hit].iter().filter_map(|&key| blocks.pool.share(key)));
            let wanted = (tokens.len().div_ceil(BLOCK_TOKENS) - first).min(blocks.most_read());
            fits &= blocks.pool.available() + (hit - first) >= wanted;
            lease.tables.push(table);
        }
        if let (Some(slots), true) = (&mut self.slots, fits) {
            let snapshot = keys[..hit].last().and_then(|&key| slots.share(key));
            lease.slot = slots.allocate();
            fits = lease.slot.is_some();
            self.copies.extend(snapshot.zip(lease.slot).map(|(from, to)| StateCopy::Slot { from, to }));
            snapshot.into_iter().for_each(|slot| slots.release(slot));
        }
        if !fits {
            self.release(lease, tokens);
        }
        fits
    }

    /// A lease that starts from nothing, for a sequence that will have `length` tokens.
    pub(crate) fn lease(&mut self, length: usize) -> Option<Lease> {
        let slot = match &mut self.slots {
            Some(slots) => Some(slots.allocate()?),
            None => None,
        };
        let tables = self.paged.iter().map(|_| Table { blocks: Vec::new(), first: 0 }).collect();
        Some(Lease { long: self.is_long(length), tables, slot, ..Lease::default() })
    }

    /// Readies an empty lease for comparing with others and with the cache.
    fn prepare(&self, lease: &mut Lease, tokens: &[u32]) {
        if lease.long != self.is_long(tokens.len()) {
            lease.long = !lease.long;
            lease.keys.clear();
        }
        self.extend_keys(lease, tokens);
    }

    fn extend_keys(&self, lease: &mut Lease, tokens: &[u32]) {
        let (Some(hashers), Some(root)) = (&self.hashers, lease.root) else { return };
        for block in tokens.as_chunks::<BLOCK_TOKENS>().0.iter().skip(lease.keys.len()) {
            let before = lease.keys.last().copied().unwrap_or(root);
            lease.keys.push(key(hashers, (before, lease.long, block)));
        }
    }

    /// The most blocks of `keys` that the paged state could resume after, and that all the state could.
    fn longest_hits(&self, keys: &[Key]) -> (usize, usize) {
        let mut runs = vec![0; self.paged.len()];
        let (mut paged_hit, mut hit) = (0, 0);
        for (count, &key) in (1..).zip(keys) {
            let mut usable = true;
            for (blocks, run) in self.paged.iter().zip(&mut runs) {
                *run = if blocks.pool.contains(key) { *run + 1 } else { 0 };
                usable &= *run >= count - blocks.first_read(count * BLOCK_TOKENS);
            }
            if usable {
                paged_hit = count;
                if self.slots.as_ref().is_none_or(|slots| slots.contains(key)) {
                    hit = count;
                }
            }
        }
        (paged_hit, hit)
    }

    /// Between steps: offers what is new to the cache, and gives back blocks that have left their window.
    pub(crate) fn settle(&mut self, lease: &mut Lease, tokens: &[u32]) {
        if self.publish(lease, tokens) && lease.fed == lease.published * BLOCK_TOKENS {
            self.snapshot(lease);
        }
        for (blocks, table) in self.paged.iter_mut().zip(&mut lease.tables) {
            let first = blocks.first_read(lease.fed);
            table.blocks[table.first..first].iter().for_each(|&block| blocks.pool.release(block));
            table.first = first;
        }
    }

    /// Makes the newly filled blocks findable, and says whether there were any.
    fn publish(&mut self, lease: &mut Lease, tokens: &[u32]) -> bool {
        let new = lease.published..lease.fed.min(tokens.len()) / BLOCK_TOKENS;
        if new.is_empty() || lease.root.is_none() {
            return false;
        }
        self.extend_keys(lease, tokens);
        for (blocks, table) in self.paged.iter_mut().zip(&lease.tables) {
            new.clone().for_each(|index| blocks.pool.publish(table.blocks[index], lease.keys[index]));
        }
        lease.published = new.end;
        true
    }

    /// Caches the recurrent state, which stands at the end of the last published block.
    fn snapshot(&mut self, lease: &mut Lease) {
        let (Some(slots), Some(from)) = (&mut self.slots, lease.slot) else { return };
        let key = lease.keys[lease.published - 1];
        if slots.contains(key) {
            return;
        }
        lease.rolling.take().into_iter().for_each(|older| slots.forget(older));
        let Some(to) = slots.allocate() else { return };
        self.copies.push(StateCopy::Slot { from, to });
        slots.publish(to, key);
        slots.release(to);
        lease.rolling = (!lease.landmarks.contains(&lease.fed)).then_some(key);
    }

    /// Finds room for up to `wanted` more tokens, and says for how many.
    pub(crate) fn reserve(&mut self, lease: &mut Lease, wanted: usize) -> usize {
        let mut end = lease.fed + wanted;
        if self.slots.is_some() && lease.root.is_some() {
            // Recurrent state can be copied only between steps.
            end = lease.landmarks.into_iter().filter(|&at| at > lease.fed).fold(end, usize::min);
        }
        for (blocks, table) in self.paged.iter().zip(&lease.tables) {
            end = end.min((table.blocks.len() + blocks.pool.available()) * BLOCK_TOKENS);
        }
        for (blocks, table) in self.paged.iter_mut().zip(&mut lease.tables) {
            let missing = end.div_ceil(BLOCK_TOKENS).saturating_sub(table.blocks.len());
            table.blocks.extend((0..missing).filter_map(|_| blocks.pool.allocate()));
        }
        end - lease.fed
    }

    /// Prepares for a [rewind](Self::rewind) to here or later. False means that there is no room to.
    pub(crate) fn save(&mut self, lease: &mut Lease) -> bool {
        let (Some(slots), Some(from)) = (&mut self.slots, lease.slot) else { return true };
        let Some(to) = slots.allocate() else { return false };
        self.copies.push(StateCopy::Slot { from, to });
        lease.saved = Some((lease.fed, to));
        true
    }

    /// Forgets the tokens from `position` on. Recurrent state goes all the way back to where it was saved.
    pub(crate) fn rewind(&mut self, lease: &mut Lease, mut position: usize) {
        if let (Some(slots), Some((saved_at, mut spare))) = (&mut self.slots, lease.saved.take()) {
            if let Some(slot) = lease.slot.as_mut().filter(|_| position < lease.fed) {
                std::mem::swap(slot, &mut spare);
                position = saved_at;
            }
            slots.release(spare);
        }
        lease.fed = lease.fed.min(position);
    }

    /// Gives everything back, leaving the filled blocks in the cache.
    pub(crate) fn release(&mut self, lease: &mut Lease, tokens: &[u32]) {
        self.publish(lease, tokens);
        for (blocks, table) in self.paged.iter_mut().zip(lease.tables.drain(..)) {
            // Last first, so that eviction shortens a prefix from its end.
            table.blocks[table.first..].iter().rev().for_each(|&block| blocks.pool.release(block));
        }
        if let Some(slots) = &mut self.slots {
            let saved = lease.saved.map(|(_, slot)| slot);
            lease.slot.into_iter().chain(saved).for_each(|slot| slots.release(slot));
        }
        *lease = Lease {
            long: lease.long,
            root: lease.root,
            keys: std::mem::take(&mut lease.keys),
            ..Lease::default()
        };
    }
}

fn key(hashers: &[RandomState; 2], content: impl Hash) -> Key {
    let [high, low] = hashers.each_ref().map(|hasher| Key::from(hasher.hash_one(&content)));
    high << 64 | low
}

/// The keys of the blocks that the cache may supply. The last token is never among them, since its logits are needed.
fn reusable<'a>(keys: &'a [Key], tokens: &[u32]) -> &'a [Key] {
    &keys[..keys.len().min((tokens.len() - 1) / BLOCK_TOKENS)]
}

impl Lease {
    /// Describes the next tokens, which have room reserved, as `rows` of a step, and counts them as fed.
    pub(crate) fn feed(&mut self, rows: Range<usize>, span: &mut Span) {
        span.position = self.fed;
        span.slot = self.slot.unwrap_or(0);
        span.long = self.long;
        span.tables.resize_with(self.tables.len(), Vec::new);
        span.tables.iter_mut().zip(&self.tables).for_each(|(out, table)| out.clone_from(&table.blocks));
        self.fed += rows.len();
        span.rows = rows;
    }

    /// Whether this running lease has whole blocks of known tokens still to compute.
    pub(crate) fn will_publish(&self) -> bool {
        self.published < self.keys.len()
    }

    /// Whether this running lease is about to publish a block that `other` would otherwise compute again.
    pub(crate) fn will_supply(&self, other: &Self) -> bool {
        self.keys.get(self.published).is_some_and(|key| other.keys.get(self.published) == Some(key))
    }
}
