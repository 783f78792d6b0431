//! One sequence's recurrent state, and the earlier states that let it take tokens back.
//!
//! The KV cache forgets a token by overwriting it. Recurrent state has folded the token in for good, so the state
//! after each draft token goes to a slot of its own. Going back is then only a choice among slots.

use celer_core::StateCopy;

use super::block_allocator::BlockAllocator;
use super::prefix::BlockHash;

pub(super) struct RecurrentState {
    slot: u32,
    /// One from before each draft token, in order.
    earlier: Vec<Earlier>,
}

/// The state as it was after `position` tokens.
struct Earlier {
    slot: u32,
    position: usize,
}

impl RecurrentState {
    /// Takes a slot, if one is free. It starts from the snapshot with this hash, or else from nothing.
    pub(super) fn start(
        snapshot: Option<BlockHash>,
        slots: &mut BlockAllocator,
        copies: &mut Vec<StateCopy>,
    ) -> Option<Self> {
        // The snapshot is held during the allocation, which could otherwise evict it.
        let source = snapshot.and_then(|hash| slots.share(hash));
        let slot = slots.allocate();
        if let Some(from) = source {
            if let Some(to) = slot {
                copies.push(StateCopy::Slot { from, to });
            }
            slots.release(from);
        }
        Some(Self { slot: slot?, earlier: Vec::new() })
    }

    pub(super) fn slot(&self) -> u32 {
        self.slot
    }

    /// Has the next step replace the state with the snapshot that has this hash, if there is one.
    pub(super) fn load_snapshot(
        &self,
        hash: BlockHash,
        slots: &mut BlockAllocator,
        copies: &mut Vec<StateCopy>,
    ) {
        if let Some(from) = slots.share(hash) {
            copies.push(StateCopy::Slot { from, to: self.slot });
            slots.release(from);
        }
    }

    /// The slot with the state after `position` tokens, if that is still held. `computed` is where the state stands.
    pub(super) fn slot_at(&self, position: usize, computed: usize) -> Option<u32> {
        let earlier = self.earlier.iter().find(|earlier| earlier.position == position);
        if position == computed { Some(self.slot) } else { earlier.map(|earlier| earlier.slot) }
    }

    /// Keeps the state at `position` in its slot, and goes on in a new one. Returns that, if one was free.
    pub(super) fn move_on(&mut self, position: usize, slots: &mut BlockAllocator) -> Option<u32> {
        let slot = std::mem::replace(&mut self.slot, slots.allocate()?);
        self.earlier.push(Earlier { position, slot });
        Some(self.slot)
    }

    /// Goes back to the state at `position`, if that was kept.
    pub(super) fn rewind(&mut self, position: usize, slots: &mut BlockAllocator) {
        while let Some(earlier) = self.earlier.pop_if(|earlier| earlier.position >= position) {
            slots.release(std::mem::replace(&mut self.slot, earlier.slot));
        }
    }

    pub(super) fn drop_earlier(&mut self, slots: &mut BlockAllocator) {
        for earlier in self.earlier.drain(..) {
            slots.release(earlier.slot);
        }
    }

    pub(super) fn release(mut self, slots: &mut BlockAllocator) {
        slots.release(self.slot);
        self.drop_earlier(slots);
    }
}
