//! Hands out numbered blocks, counts who shares them, and keeps the filled ones as the prefix cache.
//!
//! The slots of recurrent state are handed out in the same way, by an allocator of their own.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use super::prefix::BlockHash;

#[derive(Default)]
struct BlockInfo {
    ref_count: u32,
    /// The hash under which the prefix cache finds it.
    hash: Option<BlockHash>,
    /// When its last holder released it.
    released_at: u64,
}

/// Each block that has ever been used is held, empty or cached.
pub(super) struct BlockAllocator {
    capacity: usize,
    /// The blocks that have ever been used. The others may have no memory behind them yet.
    blocks: Vec<BlockInfo>,
    /// The blocks that nobody holds and that have nothing worth keeping, lowest first.
    empty: BinaryHeap<Reverse<u32>>,
    /// The blocks that nobody holds but that can still be found, by the time of their release.
    cached: BTreeMap<u64, u32>,
    by_hash: HashMap<BlockHash, u32>,
    clock: u64,
}

impl BlockAllocator {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            capacity,
            blocks: Vec::new(),
            empty: BinaryHeap::new(),
            cached: BTreeMap::new(),
            by_hash: HashMap::new(),
            clock: 0,
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(super) fn held(&self) -> usize {
        self.blocks.len() - self.empty.len() - self.cached.len()
    }

    /// How many blocks can be allocated, counting those that would have to be evicted.
    pub(super) fn available(&self) -> usize {
        self.capacity - self.held()
    }

    /// Takes the lowest empty block, or else one that was never used, or else the least recently used cached
    /// one.
    pub(super) fn allocate(&mut self) -> Option<u32> {
        let block = if let Some(Reverse(block)) = self.empty.pop() {
            block
        } else if self.blocks.len() < self.capacity {
            self.blocks.push(BlockInfo::default());
            self.blocks.len() as u32 - 1
        } else {
            let (_, oldest) = self.cached.pop_first()?;
            oldest
        };
        let info = &mut self.blocks[block as usize];
        info.ref_count = 1;
        if let Some(hash) = info.hash.take() {
            self.by_hash.remove(&hash);
        }
        Some(block)
    }

    pub(super) fn release(&mut self, block: u32) {
        let info = &mut self.blocks[block as usize];
        info.ref_count -= 1;
        if info.ref_count > 0 {
            return;
        }
        if info.hash.is_some() {
            self.clock += 1;
            info.released_at = self.clock;
            self.cached.insert(self.clock, block);
        } else {
            self.empty.push(Reverse(block));
        }
    }

    /// Lets a held block be found by its hash, unless another already has that hash. Nobody may write it
    /// again.
    pub(super) fn publish(&mut self, block: u32, hash: BlockHash) {
        let found = *self.by_hash.entry(hash).or_insert(block);
        if found == block {
            self.blocks[block as usize].hash = Some(hash);
        }
    }

    pub(super) fn contains(&self, hash: BlockHash) -> bool {
        self.by_hash.contains_key(&hash)
    }

    /// Makes the caller one more holder of the block with this hash.
    pub(super) fn share(&mut self, hash: BlockHash) -> Option<u32> {
        let block = *self.by_hash.get(&hash)?;
        let info = &mut self.blocks[block as usize];
        if info.ref_count == 0 {
            self.cached.remove(&info.released_at);
        }
        info.ref_count += 1;
        Some(block)
    }

    /// Takes this hash out of the cache, so that its block is reused before any cached one.
    pub(super) fn evict(&mut self, hash: BlockHash) {
        if let Some(block) = self.share(hash) {
            self.by_hash.remove(&hash);
            self.blocks[block as usize].hash = None;
            self.release(block);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const CAPACITY: u32 = 6;

    fn allocate_four(allocator: &mut BlockAllocator) -> Vec<u32> {
        (0..4).map(|_| allocator.allocate().unwrap()).collect()
    }

    #[test]
    fn empty_blocks_go_first_and_the_oldest_cached_one_last() {
        let mut allocator = BlockAllocator::new(5);
        assert_eq!(allocate_four(&mut allocator), [0, 1, 2, 3]);
        allocator.publish(0, 100);
        allocator.publish(2, 102);
        for block in [2, 3, 0, 1] {
            allocator.release(block);
        }
        assert_eq!(allocate_four(&mut allocator), [1, 3, 4, 2]);
        assert_eq!(allocator.share(102), None);
        assert_eq!(allocator.share(100), Some(0));
        assert_eq!(allocator.allocate(), None);
    }

    #[derive(Clone, Debug)]
    enum Action {
        Allocate { publish_as: Option<BlockHash> },
        Release { choice: usize },
        Share(BlockHash),
        Evict(BlockHash),
    }

    fn action() -> impl Strategy<Value = Action> {
        let hash = || 0..8 as BlockHash;
        prop_oneof![
            2 => prop::option::of(hash()).prop_map(|publish_as| Action::Allocate { publish_as }),
            1 => (0..8usize).prop_map(|choice| Action::Release { choice }),
            1 => hash().prop_map(Action::Share),
            1 => hash().prop_map(Action::Evict),
        ]
    }

    proptest! {
        #[test]
        fn a_held_block_is_never_handed_out_and_a_hash_finds_its_content(
            actions in prop::collection::vec(action(), 0..200),
        ) {
            let mut allocator = BlockAllocator::new(CAPACITY as usize);
            let mut held = Vec::new();
            let mut content = [None; CAPACITY as usize];
            for action in actions {
                match action {
                    Action::Allocate { publish_as } => match allocator.allocate() {
                        Some(block) => {
                            prop_assert!(!held.contains(&block));
                            held.push(block);
                            content[block as usize] = publish_as;
                            if let Some(hash) = publish_as {
                                allocator.publish(block, hash);
                            }
                        }
                        None => prop_assert!((0..CAPACITY).all(|block| held.contains(&block))),
                    },
                    Action::Release { choice } => {
                        if !held.is_empty() {
                            allocator.release(held.swap_remove(choice % held.len()));
                        }
                    }
                    Action::Share(hash) => {
                        if let Some(block) = allocator.share(hash) {
                            prop_assert_eq!(content[block as usize], Some(hash));
                            held.push(block);
                        }
                    }
                    Action::Evict(hash) => allocator.evict(hash),
                }
                let distinct = (0..CAPACITY).filter(|block| held.contains(block)).count();
                prop_assert_eq!(allocator.held(), distinct);
            }
        }
    }
}
