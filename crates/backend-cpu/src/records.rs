//! The memory behind the blocks of a pool, or behind the slots.

use anyhow::{Context, Result};

use crate::memory::Region;

/// Equal records, each of which holds a part for every state: the blocks of a pool, or the slots.
pub(crate) struct Records {
    memory: Region,
    stride: usize,
    count: usize,
}

impl Records {
    pub(crate) fn new(bytes: usize, count: usize) -> Result<Self> {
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

    pub(crate) fn copy(&mut self, from: u32, to: u32) {
        let from = from as usize * self.stride;
        let to = to as usize * self.stride;
        self.memory.bytes_mut().copy_within(from..from + self.stride, to);
    }
}
