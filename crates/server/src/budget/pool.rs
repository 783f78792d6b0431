//! Bytes that requests reserve before they take them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A reservation up to this size may use the whole pool, so that large requests can't shut small ones out.
const SMALL_BYTES: usize = 256 << 10;

pub(crate) struct MemoryPool {
    capacity: usize,
    used: AtomicUsize,
}

/// Dropping it gives its bytes back.
pub(crate) struct Reservation {
    pool: Arc<MemoryPool>,
    bytes: usize,
}

impl MemoryPool {
    pub(super) fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, used: AtomicUsize::new(0) })
    }

    /// The most that one request can be admitted with. The rest is for those that are under way, and for small ones.
    pub(crate) fn largest(&self) -> usize {
        self.capacity / 4 * 3
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    pub(crate) fn empty_reservation(self: &Arc<Self>) -> Reservation {
        Reservation { pool: self.clone(), bytes: 0 }
    }
}

impl Reservation {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn pool(&self) -> &MemoryPool {
        &self.pool
    }

    /// Makes it at least `bytes` for work that has not begun, and says whether there was room.
    pub(crate) fn admit(&mut self, bytes: usize) -> bool {
        self.raise_to(bytes, self.pool.largest())
    }

    /// The same for work that is under way, which would be wasted by a refusal.
    pub(crate) fn grow(&mut self, bytes: usize) -> bool {
        self.raise_to(bytes, self.pool.capacity / 8 * 7)
    }

    pub(crate) fn shrink(&mut self, bytes: usize) {
        let freed = self.bytes.saturating_sub(bytes);
        self.bytes -= freed;
        self.pool.used.fetch_sub(freed, Ordering::Relaxed);
    }

    fn raise_to(&mut self, bytes: usize, ceiling: usize) -> bool {
        let Some(more @ 1..) = bytes.checked_sub(self.bytes) else { return true };
        let ceiling = if bytes <= SMALL_BYTES { self.pool.capacity } else { ceiling };
        let raised = |used: usize| used.checked_add(more).filter(|&used| used <= ceiling);
        let fits = self.pool.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, raised).is_ok();
        if fits {
            self.bytes = bytes;
        }
        fits
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_requests_leave_room_for_running_ones_and_those_for_small_ones() {
        let pool = MemoryPool::new(8 << 20);
        let mut first = pool.empty_reservation();
        let mut second = pool.empty_reservation();
        let mut small = pool.empty_reservation();
        assert!(first.admit(6 << 20) && !second.admit(1 << 20));
        assert!(first.grow(7 << 20) && !first.grow(8 << 20));
        assert!(small.admit(SMALL_BYTES));
        drop(first);
        assert!(second.admit(1 << 20));
        assert_eq!(pool.used(), SMALL_BYTES + (1 << 20));
    }
}
