//! Working memory that kernels take turns with. It grows to the largest step seen, and is then reused.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// Aligned memory with stale contents.
#[derive(Default)]
pub(crate) struct Buffer(Vec<CacheLine>);

impl Buffer {
    pub(crate) fn get<T: Pod>(&mut self, len: usize) -> &mut [T] {
        let lines = (len * size_of::<T>()).div_ceil(size_of::<CacheLine>());
        if self.0.len() < lines {
            // The old lines go first, so that both are never held at once.
            self.0 = Vec::new();
            self.0.resize(lines, CacheLine::zeroed());
        }
        &mut bytemuck::cast_slice_mut(&mut self.0)[..len]
    }

    /// Lends `len` elements that belong to the calling thread.
    pub(crate) fn local<T: Pod>(len: usize, work: impl FnOnce(&mut [T])) {
        thread_local!(static LOCAL: RefCell<Buffer> = RefCell::default());
        LOCAL.with_borrow_mut(|buffer| work(buffer.get(len)));
    }
}

/// A slice that several tasks fill together.
pub(crate) struct Parts<'a, T>(*mut [T], PhantomData<&'a mut [T]>);

// SAFETY: threads reach the elements only through `part`, whose callers keep them apart.
unsafe impl<T: Send> Sync for Parts<'_, T> {}

impl<'a, T> Parts<'a, T> {
    pub(crate) fn new(slice: &'a mut [T]) -> Self {
        Self(slice, PhantomData)
    }

    /// # Safety
    /// No two parts that are alive at once may overlap.
    #[inline]
    #[expect(clippy::mut_from_ref, reason = "the caller keeps the parts apart")]
    pub(crate) unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.0.len());
        // SAFETY: the range is within the slice, and the caller rules out aliases.
        unsafe { std::slice::from_raw_parts_mut(self.0.cast::<T>().add(range.start), range.len()) }
    }
}
