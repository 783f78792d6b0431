//! One sequence's recurrent state, and the backup that lets it take tokens back.
//!
//! The KV cache forgets a token by overwriting it. Recurrent state has folded the token in for good, so the
//! only way back is a copy that was made before.

use celer_core::StateCopy;

use super::block_allocator::BlockAllocator;
use super::prefix::BlockHash;

pub(super) struct RecurrentState {
    slot: u32,
    backup: Option<Backup>,
}

/// A copy of the state as it was after `position` tokens.
struct Backup {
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
        Some(Self { slot: slot?, backup: None })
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

    /// Has the next step copy the state to a new slot before it runs. Returns that slot, if one was free.
    pub(super) fn copy_to_new_slot(
        &self,
        slots: &mut BlockAllocator,
        copies: &mut Vec<StateCopy>,
    ) -> Option<u32> {
        let to = slots.allocate()?;
        copies.push(StateCopy::Slot { from: self.slot, to });
        Some(to)
    }

    /// Backs up the state, which stands at `position`. Returns false if no slot is free.
    pub(super) fn back_up(
        &mut self,
        position: usize,
        slots: &mut BlockAllocator,
        copies: &mut Vec<StateCopy>,
    ) -> bool {
        let Some(slot) = self.copy_to_new_slot(slots, copies) else { return false };
        self.backup = Some(Backup { slot, position });
        true
    }

    /// Makes the backup the current state, if there is one, and returns its position.
    pub(super) fn restore(&mut self, slots: &mut BlockAllocator) -> Option<usize> {
        let backup = self.backup.take()?;
        slots.release(self.slot);
        self.slot = backup.slot;
        Some(backup.position)
    }

    pub(super) fn drop_backup(&mut self, slots: &mut BlockAllocator) {
        if let Some(backup) = self.backup.take() {
            slots.release(backup.slot);
        }
    }

    pub(super) fn release(mut self, slots: &mut BlockAllocator) {
        slots.release(self.slot);
        self.drop_backup(slots);
    }
}
