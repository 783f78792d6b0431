//! The layout of a KV cache, and the types that it can hold.
//!
//! Each head has this part of a block:
//!
//! ```text
//! | keys: [dim][token] | own values: [token][dim] | int8 only: key scales [token], value scales [token] |
//! ```

use std::marker::PhantomData;
use std::ptr::slice_from_raw_parts_mut;

use bytemuck::Pod;
use celer_core::{BLOCK_TOKENS, DType, Paged, PagedId, Span, Storage, Values};
use half::f16;

use crate::records::Records;
use crate::simd::{INT8_MAX, ROUNDER};

/// A type that the cache can hold.
pub(crate) trait Element: Pod + Send + Sync {
    const STORAGE: Storage;
    /// Whether each token has two scales.
    const SCALED: bool = matches!(Self::STORAGE, Storage::Int8);

    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;
}

impl Element for f32 {
    const STORAGE: Storage = Storage::Float(DType::F32);

    fn narrow(value: f32) -> Self {
        value
    }

    fn widen(self) -> f32 {
        self
    }
}

impl Element for f16 {
    const STORAGE: Storage = Storage::Float(DType::F16);

    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }
}

impl Element for i8 {
    const STORAGE: Storage = Storage::Int8;

    fn narrow(value: f32) -> Self {
        (value + ROUNDER).to_bits() as i8
    }

    fn widen(self) -> f32 {
        self.into()
    }
}

/// Places in [`Block::scales`].
pub(crate) const KEY_SCALE: usize = 0;
pub(crate) const VALUE_SCALE: usize = 1;

/// One head's part of a block.
#[derive(Clone, Copy)]
pub(crate) struct Block<'a, E> {
    /// `[dim][token]`, so that a vector spans tokens and scores need no sum across lanes.
    pub(crate) keys: &'a [E],
    /// `[token][dim]`.
    pub(crate) values: &'a [E],
    /// Empty unless the elements are [scaled](Element::SCALED).
    pub(crate) scales: &'a [[f32; BLOCK_TOKENS]],
}

impl<E> Block<'_, E> {
    pub(crate) const EMPTY: Self = Self { keys: &[], values: &[], scales: &[] };

    fn scale(&self, which: usize, token: usize) -> f32 {
        self.scales.get(which).map_or(1.0, |scales| scales[token])
    }
}

/// One paged state.
pub(crate) struct Cache<'a, E> {
    blocks: &'a Records,
    offset: usize,
    pool: usize,
    pub(crate) layout: Paged,
    element: PhantomData<E>,
}

impl<'a, E: Element> Cache<'a, E> {
    /// The state starts `offset` bytes into each block.
    pub(crate) fn new(blocks: &'a Records, offset: usize, id: PagedId) -> Self {
        Self { blocks, offset, pool: id.pool, layout: id.layout, element: PhantomData }
    }

    /// Where one head's elements are in the block that holds `position`, and where its scales are.
    #[inline]
    fn head(&self, span: &Span, position: usize, head: usize) -> (*mut [E], *mut [[f32; BLOCK_TOKENS]]) {
        assert!(head < self.layout.heads);
        let offset = self.offset + head * BLOCK_TOKENS * E::STORAGE.head_bytes(self.layout);
        let start = self.blocks.at(span.tables[self.pool][position / BLOCK_TOKENS], offset).cast::<E>();
        let len = BLOCK_TOKENS * self.layout.head_width();
        let scales = if E::SCALED { 2 } else { 0 };
        (
            slice_from_raw_parts_mut(start, len),
            slice_from_raw_parts_mut(start.wrapping_add(len).cast(), scales),
        )
    }

    /// One head of the block that holds `position`.
    #[inline]
    pub(crate) fn block(&self, span: &Span, position: usize, head: usize) -> Block<'_, E> {
        let (elements, scales) = self.head(span, position, head);
        // SAFETY: `head` checks the bounds, and callers of `place` keep readers away.
        let (elements, scales) = unsafe { (&*elements, &*scales) };
        let (keys, values) = elements.split_at(BLOCK_TOKENS * self.layout.key_dim);
        Block { keys, values, scales }
    }

    /// Gives the keys and own values of the block that is to hold `token`, which is a key and then its own value.
    /// Where elements are scaled, it stores the scales and divides `token` by them.
    ///
    /// # Safety
    /// Nothing else may use this head of this block meanwhile.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller keeps the heads apart")]
    pub(crate) unsafe fn place(
        &self,
        span: &Span,
        position: usize,
        head: usize,
        token: &mut [f32],
    ) -> (&mut [E], &mut [E]) {
        let (elements, scales) = self.head(span, position, head);
        // SAFETY: `head` checks the bounds, and the caller rules out aliases.
        let (elements, scales) = unsafe { (&mut *elements, &mut *scales) };
        if E::SCALED {
            let (shared, rest) = token.split_at_mut(self.layout.shared_dim());
            let (key, own) = rest.split_at_mut(self.layout.key_dim - shared.len());
            scales[KEY_SCALE][position % BLOCK_TOKENS] = fit_int8(key);
            scales[VALUE_SCALE][position % BLOCK_TOKENS] =
                fit_int8(if own.is_empty() { shared } else { own });
        }
        elements.split_at_mut(BLOCK_TOKENS * self.layout.key_dim)
    }

    pub(crate) fn key(&self, span: &Span, position: usize, head: usize) -> impl Iterator<Item = f32> {
        let (block, token) = (self.block(span, position, head), position % BLOCK_TOKENS);
        let shared = self.layout.shared_dim();
        let scale = move |i| block.scale(if i < shared { VALUE_SCALE } else { KEY_SCALE }, token);
        block.keys[token..]
            .iter()
            .step_by(BLOCK_TOKENS)
            .enumerate()
            .map(move |(i, key)| key.widen() * scale(i))
    }

    pub(crate) fn value(&self, span: &Span, position: usize, head: usize) -> impl Iterator<Item = f32> {
        let (block, token) = (self.block(span, position, head), position % BLOCK_TOKENS);
        let (elements, step) = match self.layout.values {
            Values::Own(dim) => (&block.values[token * dim..], 1),
            Values::KeyPrefix(_) => (&block.keys[token..], BLOCK_TOKENS),
        };
        let scale = block.scale(VALUE_SCALE, token);
        elements.iter().step_by(step).take(self.layout.value_dim()).map(move |value| value.widen() * scale)
    }
}

/// Divides `values` by the scale that brings the largest to ±127, and gives that scale.
#[inline(always)]
fn fit_int8(values: &mut [f32]) -> f32 {
    // Magnitudes order as their bits do. That vectorises, and a NaN wins rather than vanishes.
    let floor = 1e-30f32.to_bits();
    let peak = f32::from_bits(values.iter().fold(floor, |peak, value| peak.max(value.abs().to_bits())));
    let factor = INT8_MAX / peak;
    values.iter_mut().for_each(|value| *value *= factor);
    peak / INT8_MAX
}
