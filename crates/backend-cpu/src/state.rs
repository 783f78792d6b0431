//! The memory of paged and recurrent state.

use std::ops::Range;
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

/// Rows of one span that advance its recurrent state within one slot. A draft token is a segment by itself.
pub(crate) struct Segment {
    pub(crate) rows: Range<usize>,
    /// The slot that has the state before these rows, unless they start the sequence.
    from: Option<u32>,
    to: u32,
}

impl Segment {
    /// A span's segments, in order.
    pub(crate) fn all_of(span: &Span) -> impl Iterator<Item = Self> {
        let own_rows = span.rows.start..span.rows.end - span.draft_slots.len();
        let drafts = (own_rows.len()..span.rows.len()).map(|offset| Self {
            rows: span.rows.start + offset..span.rows.start + offset + 1,
            from: Some(span.slot_after(offset - 1)),
            to: span.slot_after(offset),
        });
        let own = Self { rows: own_rows, from: (span.position > 0).then_some(span.slot), to: span.slot };
        std::iter::once(own).chain(drafts)
    }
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

    /// The recurrent state as it is before a segment, in the slot where the segment is to leave it.
    pub(crate) fn recurrent(&mut self, id: RecurrentId, segment: &Segment) -> &mut [f32] {
        let start_in = |slot| self.slots.at(slot, self.recurrent[id.index]).cast::<f32>();
        // SAFETY: the state lies within its slot, and `self` is borrowed exclusively.
        let state = unsafe { slice::from_raw_parts_mut(start_in(segment.to), id.len) };
        match segment.from {
            None => state.fill(0.0),
            Some(from) if from == segment.to => {}
            // SAFETY: as above, and this is another slot.
            Some(from) => state.copy_from_slice(unsafe { slice::from_raw_parts(start_in(from), id.len) }),
        }
        state
    }
}
