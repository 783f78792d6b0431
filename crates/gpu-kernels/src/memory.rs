//! Owners of device memory and of pinned host memory.

use std::ptr::NonNull;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::{Address, Driver};

/// Device allocations that are freed together.
pub(crate) struct Allocations {
    driver: Arc<dyn Driver>,
    held: Vec<Address>,
    pub(crate) bytes: u64,
}

impl Allocations {
    pub(crate) fn new(driver: Arc<dyn Driver>) -> Self {
        Self { driver, held: Vec::new(), bytes: 0 }
    }

    pub(crate) fn add(&mut self, bytes: usize) -> Result<Address> {
        let address = self.driver.allocate(bytes.max(1)).with_context(|| {
            format!(
                "the GPU has no room for {} MiB more, after {} MiB; use a smaller --kv-memory or --ctx-size, or \
                 --quantize",
                bytes.div_ceil(1 << 20),
                self.bytes >> 20
            )
        })?;
        self.held.push(address);
        self.bytes += bytes as u64;
        Ok(address)
    }
}

impl Drop for Allocations {
    fn drop(&mut self) {
        for &address in &self.held {
            self.driver.release(address);
        }
    }
}

/// Words of pinned memory. Its owner must see that no copy is under way when it is used or dropped.
pub(crate) struct Pinned {
    driver: Arc<dyn Driver>,
    start: NonNull<u32>,
    words: usize,
}

// SAFETY: it owns its memory, as a `Vec` does.
unsafe impl Send for Pinned {}

impl Pinned {
    pub(crate) fn new(driver: Arc<dyn Driver>, words: usize) -> Result<Self> {
        let start = driver.allocate_pinned(words.max(1) * size_of::<u32>())?.cast();
        Ok(Self { driver, start, words })
    }

    /// Makes room for `words`, forgetting the contents if it has to grow.
    pub(crate) fn reserve(&mut self, words: usize) -> Result<()> {
        if words > self.words {
            *self = Self::new(self.driver.clone(), words.max(self.words + self.words / 2))?;
        }
        Ok(())
    }

    pub(crate) fn words(&mut self) -> &mut [u32] {
        // SAFETY: the memory is this long, page-aligned and initialised, and `&mut self` makes it ours alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.words) }
    }

    /// Some of the words, for a copy that goes on after the call.
    pub(crate) fn raw(&mut self, first: usize, words: usize) -> *mut [u8] {
        assert!(first + words <= self.words, "a copy must stay inside its pinned buffer");
        std::ptr::slice_from_raw_parts_mut(
            self.start.as_ptr().wrapping_add(first).cast(),
            words * size_of::<u32>(),
        )
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it came from this driver, and its owner has waited for every copy.
        unsafe { self.driver.release_pinned(self.start.cast()) }
    }
}
