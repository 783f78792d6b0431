//! Snapshots of recurrent state, which are the prefix cache of a recurrent model.
//!
//! A later request can resume only at a position that has a snapshot, and each snapshot takes a whole slot.
//! So a sequence leaves at most three: one at each of two landmarks where a later request is likely to want
//! it, and a rolling one that follows its end.

use celer_core::{BLOCK_TOKENS, StateCopy};

use super::block_allocator::BlockAllocator;
use super::prefix::BlockHash;

/// A chat template may word a prompt's last tokens differently once they are history, so the landmark at the
/// end of a prompt stays this many tokens short of it.
const PROMPT_END_MARGIN: usize = 8;

/// Where one sequence leaves snapshots. The default has no landmark ahead of any position.
#[derive(Default)]
pub(super) struct Snapshots {
    /// The landmark where the prompt parts from an earlier one, such as the end of a system prompt.
    branch_point: usize,
    /// The landmark near the end of the prompt, from which the conversation's next turn will go on.
    prompt_end: usize,
    /// The latest snapshot that is at no landmark. The next snapshot replaces it.
    rolling: Option<BlockHash>,
}

impl Snapshots {
    /// Plans the snapshots of a prompt whose first `shared_blocks` are in the KV cache already.
    pub(super) fn new(prompt_length: usize, shared_blocks: usize) -> Self {
        let blocks_before_end = prompt_length.saturating_sub(PROMPT_END_MARGIN) / BLOCK_TOKENS;
        Self {
            branch_point: shared_blocks * BLOCK_TOKENS,
            prompt_end: blocks_before_end * BLOCK_TOKENS,
            rolling: None,
        }
    }

    /// The first landmark after `position`. A chunk must end there, because state is copied only between
    /// steps.
    pub(super) fn next_landmark(&self, position: usize) -> Option<usize> {
        [self.branch_point, self.prompt_end].into_iter().filter(|&landmark| landmark > position).min()
    }

    /// Caches a copy of the state in the slot `from`, which stands at `position`, under the hash of the block that ends there.
    pub(super) fn take(
        &mut self,
        from: u32,
        position: usize,
        hash: BlockHash,
        slots: &mut BlockAllocator,
        copies: &mut Vec<StateCopy>,
    ) {
        if slots.contains(hash) {
            return;
        }
        if let Some(older) = self.rolling.take() {
            slots.evict(older);
        }
        let Some(slot) = slots.allocate() else { return };
        copies.push(StateCopy::Slot { from, to: slot });
        slots.publish(slot, hash);
        slots.release(slot);
        if position != self.branch_point && position != self.prompt_end {
            self.rolling = Some(hash);
        }
    }
}
