//! The memory of paged and recurrent state.

use std::marker::PhantomData;
use std::slice;

use anyhow::{Context, Result};
use celer_core::{BLOCK_TOKENS, DType, Limits, Paged, PagedId, RecurrentId, Span, StateCopy, States, Values};
use half::f16;

use crate::memory::{CACHE_LINE, Region};

/// Equal records, each of which holds a part for every state: the blocks of a pool, or the slots.
struct Records {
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
    fn at(&self, record: u32, offset: usize) -> *mut u8 {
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
    /// Where each paged state starts within a block of its pool.
    paged: Vec<usize>,
    slots: Records,
    /// Where each recurrent state starts within a slot.
    recurrent: Vec<usize>,
    dtype: DType,
}

impl State {
    pub(crate) fn new(states: &States, limits: &Limits, dtype: DType) -> Result<Self> {
        let append = |size: &mut usize, bytes: usize| {
            std::mem::replace(size, *size + bytes.next_multiple_of(CACHE_LINE))
        };
        let (mut block_bytes, mut slot_bytes) = (vec![0; states.pools.len()], 0);
        let paged = states.paged.iter().map(|PagedId { pool, layout, .. }| {
            append(&mut block_bytes[*pool], BLOCK_TOKENS * layout.heads * layout.head_width() * dtype.bytes())
        });
        let paged = paged.collect();
        let recurrent =
            states.recurrent.iter().map(|id| append(&mut slot_bytes, id.len * size_of::<f32>())).collect();
        let pools = block_bytes.iter().zip(&limits.blocks).map(|(&bytes, &count)| Records::new(bytes, count));
        let slots = Records::new(slot_bytes, limits.slots)?;
        Ok(Self { pools: pools.collect::<Result<_>>()?, paged, slots, recurrent, dtype })
    }

    pub(crate) fn copy(&mut self, copy: StateCopy) {
        match copy {
            StateCopy::Block { pool, from, to } => self.pools[pool].copy(from, to),
            StateCopy::Slot { from, to } => self.slots.copy(from, to),
        }
    }

    pub(crate) fn cache<E: Element>(&mut self, id: PagedId) -> Cache<'_, E> {
        assert_eq!(E::DTYPE, self.dtype);
        let (blocks, offset) = (&self.pools[id.pool], self.paged[id.index]);
        Cache { blocks, offset, pool: id.pool, layout: id.layout, element: PhantomData }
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

/// A type that the cache can hold.
pub(crate) trait Element: Copy + Send + Sync + 'static {
    const DTYPE: DType;
    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;
}

impl Element for f32 {
    const DTYPE: DType = DType::F32;

    fn narrow(value: f32) -> Self {
        value
    }

    fn widen(self) -> f32 {
        self
    }
}

impl Element for f16 {
    const DTYPE: DType = DType::F16;

    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }
}

/// Picks the instance of a generic [`Build`](crate::Build) function that suits the type of the cache.
macro_rules! for_cache {
    ($build:ident) => {
        |loader, call| match loader.abilities.cache {
            celer_core::DType::F16 => $build::<half::f16>(loader, call),
            _ => $build::<f32>(loader, call),
        }
    };
}
pub(crate) use for_cache;

/// One paged state.
///
/// For each head, a block holds its keys as `[dim][token]`, so that a vector spans tokens and scores need
/// no sum across lanes, and then its values as `[token][dim]`.
pub(crate) struct Cache<'a, E> {
    blocks: &'a Records,
    offset: usize,
    pool: usize,
    pub(crate) layout: Paged,
    element: PhantomData<E>,
}

impl<E: Element> Cache<'_, E> {
    #[inline]
    fn head(&self, span: &Span, position: usize, head: usize) -> *mut [E] {
        assert!(head < self.layout.heads);
        let len = BLOCK_TOKENS * self.layout.head_width();
        let start = self.blocks.at(span.tables[self.pool][position / BLOCK_TOKENS], self.offset);
        std::ptr::slice_from_raw_parts_mut(start.cast::<E>().wrapping_add(head * len), len)
    }

    /// One head's keys and own values, in the block that holds `position`.
    #[inline]
    pub(crate) fn block(&self, span: &Span, position: usize, head: usize) -> (&[E], &[E]) {
        // SAFETY: `head` checks the bounds, and callers of `block_mut` keep readers away.
        unsafe { &*self.head(span, position, head) }.split_at(BLOCK_TOKENS * self.layout.key_dim)
    }

    /// # Safety
    /// Nothing else may use this head of this block meanwhile.
    #[inline]
    #[expect(clippy::mut_from_ref, reason = "the caller keeps the heads apart")]
    pub(crate) unsafe fn block_mut(&self, span: &Span, position: usize, head: usize) -> (&mut [E], &mut [E]) {
        // SAFETY: `head` checks the bounds, and the caller rules out aliases.
        unsafe { &mut *self.head(span, position, head) }.split_at_mut(BLOCK_TOKENS * self.layout.key_dim)
    }

    pub(crate) fn key(&self, span: &Span, position: usize, head: usize) -> impl Iterator<Item = f32> {
        let (keys, _) = self.block(span, position, head);
        keys[position % BLOCK_TOKENS..].iter().step_by(BLOCK_TOKENS).map(|key| key.widen())
    }

    pub(crate) fn value(&self, span: &Span, position: usize, head: usize) -> impl Iterator<Item = f32> {
        let ((keys, values), token) = (self.block(span, position, head), position % BLOCK_TOKENS);
        let (elements, step) = match self.layout.values {
            Values::Own(dim) => (&values[token * dim..], 1),
            Values::KeyPrefix(_) => (&keys[token..], BLOCK_TOKENS),
        };
        elements.iter().step_by(step).take(self.layout.value_dim()).map(|value| value.widen())
    }
}
