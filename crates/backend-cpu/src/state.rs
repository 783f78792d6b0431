//! The memory of paged and recurrent state.

use std::slice;

use anyhow::Result;
use celer_core::{BLOCK_TOKENS, DType, Limits, PagedId, RecurrentId, Span, StateCopy, States, Storage};

use crate::cache::{Cache, Element};
use crate::memory::CACHE_LINE;
use crate::records::Records;

pub(crate) struct State {
    pools: Vec<Records>,
    paged: Vec<PagedPlace>,
    slots: Records,
    /// Where each recurrent state starts within a slot.
    recurrent: Vec<usize>,
}

struct PagedPlace {
    /// Where the state starts within a block of its pool.
    offset: usize,
    storage: Storage,
}

impl State {
    pub(crate) fn new(states: &States, limits: &Limits, dtype: DType) -> Result<Self> {
        let mut block_bytes = vec![0; states.pools.len()];
        let mut paged = Vec::new();
        for &id in &states.paged {
            paged.push(PagedPlace { offset: block_bytes[id.pool], storage: states.storage(id, dtype) });
            block_bytes[id.pool] +=
                (BLOCK_TOKENS * states.token_bytes(id, dtype)).next_multiple_of(CACHE_LINE);
        }
        let mut slot_bytes = 0;
        let mut recurrent = Vec::new();
        for id in &states.recurrent {
            recurrent.push(slot_bytes);
            slot_bytes += (id.len * size_of::<f32>()).next_multiple_of(CACHE_LINE);
        }
        let mut pools = Vec::new();
        for (&bytes, &blocks) in block_bytes.iter().zip(&limits.blocks) {
            pools.push(Records::new(bytes, blocks)?);
        }
        Ok(Self { pools, paged, slots: Records::new(slot_bytes, limits.slots)?, recurrent })
    }

    pub(crate) fn copy(&mut self, copy: StateCopy) {
        match copy {
            StateCopy::Block { pool, from, to } => self.pools[pool].copy(from, to),
            StateCopy::Slot { from, to } => self.slots.copy(from, to),
        }
    }

    pub(crate) fn cache<E: Element>(&mut self, id: PagedId) -> Cache<'_, E> {
        let PagedPlace { offset, storage } = self.paged[id.index];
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
