//! Large zeroed allocations, which take up memory only where they are written.

use std::sync::Arc;

use anyhow::{Context, Result};
use memmap2::{MmapOptions, MmapRaw};

pub(crate) const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

/// Bytes that nothing else points to. A vector load that starts inside them may run past their end.
pub(crate) struct Region {
    map: Arc<MmapRaw>,
    offset: usize,
    len: usize,
}

impl Region {
    pub(crate) fn new(len: usize) -> Result<Self> {
        let map = MmapOptions::new().len(len.saturating_add(2 * HUGE_PAGE)).no_reserve_swap().map_anon();
        let map = map.with_context(|| format!("can't reserve {} MB of memory", len >> 20))?;
        // Streaming is much faster from huge pages. A system that has none refuses, which does no harm.
        #[cfg(target_os = "linux")]
        if len >= HUGE_PAGE {
            let _ = map.advise(memmap2::Advice::HugePage);
        }
        let offset = map.as_ptr().align_offset(HUGE_PAGE);
        Ok(Self { map: Arc::new(map.into()), offset, len })
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.offset)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the range is mapped, and belongs to this region alone.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len) }
    }
}

/// Cuts regions from a few large ones, so that small matrices lie on huge pages too.
#[derive(Default)]
pub(crate) struct Arena {
    rest: Option<Region>,
}

impl Arena {
    const RESERVE: usize = 256 << 20;

    pub(crate) fn take(&mut self, len: usize) -> Result<Region> {
        let step = len.next_multiple_of(CACHE_LINE);
        let rest = match self.rest.take().filter(|rest| rest.len >= step) {
            Some(rest) => rest,
            None => Region::new(step.max(Self::RESERVE))?,
        };
        self.rest = Some(Region { map: rest.map.clone(), offset: rest.offset + step, len: rest.len - step });
        Ok(Region { len, ..rest })
    }
}
