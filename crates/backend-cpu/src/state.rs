//! The memory of paged and recurrent state.

use std::slice;

use anyhow::{Context, Result};
use celer_core::{BLOCK_TOKENS, DType, Limits, PagedId, RecurrentId, Span, StateCopy, States, Storage};

use crate::cache::{Cache, Element};
use crate::memory::{CACHE_LINE, Region};

/// Equal records, each of which holds a part for every state: the blocks of a pool, or the slots.
pub(crate) struct Records {
    memory: Region,
    stride: usize,
    count: usize,
}

impl Records {
    fn new(bytes: usize, count: usize) -> Result<Self> {
        const PAGE: usize = 4096;
        // With a stride of an odd number of pages, one head's blocks don't compete for the same cache sets.
        let stride = if bytes < 16 * PAGE { bytes } else { (bytes.div_ceil(PAGE) | 1) * PAGE };
        let total = stride.checked_mul(count).context("the cache is too large to address")?;
        Ok(Self { memory: Region::new(total)?, stride, count })
    }

    #[inline]
    pub(crate) fn at(&self, record: u32, offset: usize) -> *mut u8 {
        assert!((record as usize) < self.count);
        self.memory.as_ptr().wrapping_add(record as usize * self.stride + offset)
    }

    fn copy(&mut self, from: u32, to: u32) {
        let [from, to] = [from, to].map(|record| record as usize * self.stride);
        self.memory.bytes_mut().copy_within(from..from + self.stride, to);
    }
}

pub(crate) struct State {
    pools: Vec<Records>,
    /// Where each paged state starts within a block of its pool, and how it is held.
    paged: Vec<(usize, Storage)>,
    slots: Records,
    /// Where each recurrent state starts within a slot.
    recurrent: Vec<usize>,
}

impl State {
    pub(crate) fn new(states: &States, limits: &Limits, dtype: DType) -> Result<Self> {
        let append = |size: &mut usize, bytes: usize| {
            std::mem::replace(size, *size + bytes.next_multiple_of(CACHE_LINE))
        };
        let (mut block_bytes, mut slot_bytes) = (vec![0; states.pools.len()], 0);
        let paged = states.paged.iter().map(|&id| {
            let start = append(&mut block_bytes[id.pool], BLOCK_TOKENS * states.token_bytes(id, dtype));
            (start, states.storage(id, dtype))
        });
        let paged = paged.collect();
        let recurrent =
            states.recurrent.iter().map(|id| append(&mut slot_bytes, id.len * size_of::<f32>())).collect();
        let pools = block_bytes.iter().zip(&limits.blocks).map(|(&bytes, &count)| Records::new(bytes, count));
        let slots = Records::new(slot_bytes, limits.slots)?;
        Ok(Self { pools: pools.collect::<Result<_>>()?, paged, slots, recurrent })
    }

    pub(crate) fn copy(&mut self, copy: StateCopy) {
        match copy {
            StateCopy::Block { pool, from, to } => self.pools[pool].copy(from, to),
            StateCopy::Slot { from, to } => self.slots.copy(from, to),
        }
    }

    pub(crate) fn cache<E: Element>(&mut self, id: PagedId) -> Cache<'_, E> {
        let (offset, storage) = self.paged[id.index];
        assert_eq!(E::STORAGE, storage);
        Cache::new(&self.pools[id.pool], offset, id)
    }

    /// A sequence's recurrent state, which is cleared if the span starts the sequence.
    pub(crate) fn recurrent(&mut self, id: RecurrentId, span: &Span) -> &mut [f32] {
        let start = self.slots.at(span.slot, self.recurrent[id.index]);
        // SAFETY: the state lies within its slot, and `self` is borrowed exclusively.
        let state = unsafe { slice::from_raw_parts_mut(start.cast(), id.len) };
        if span.position == 0 {
            state.fill(0.0);
        }
        state
    }
}
