//! Uploads from ordinary memory, through batches of pinned memory that the host fills while the GPU copies.

use std::collections::VecDeque;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use anyhow::Result;
use celer_env_config::rocm::RocmSettings;
use celer_gpu_kernels::{Address, Handle};

use crate::context::Context;
use crate::memory;
use crate::queue::Queue;

const MAX_BATCH_BYTES: usize = 8 << 20;
/// The budget always holds this many batches, so that filling one overlaps with copying the others.
const MIN_BATCHES: usize = 4;

struct Batch {
    context: Arc<Context>,
    memory: NonNull<u8>,
    used: usize,
    /// Marked once the batch is full.
    copied: Handle,
}

// SAFETY: it owns its memory, as a `Vec` does.
unsafe impl Send for Batch {}

impl Drop for Batch {
    fn drop(&mut self) {
        // SAFETY: the memory is the batch's own, and its stream has finished or failed.
        unsafe { memory::release_pinned(&self.context, self.memory) }
    }
}

/// Drop it only when its queue has nothing left to copy.
pub(crate) struct Staging {
    /// Oldest first. The last is the one that is being filled.
    batches: VecDeque<Batch>,
    batch_bytes: usize,
    /// The most pinned memory that the batches may hold.
    budget_bytes: usize,
}

impl Staging {
    pub(crate) fn new(settings: &RocmSettings) -> Self {
        let budget_bytes = match settings.inflight_mib {
            0 => usize::MAX,
            mib => mib.saturating_mul(1 << 20),
        };
        let batch_bytes = MAX_BATCH_BYTES.min(budget_bytes / MIN_BATCHES);
        Self { batches: VecDeque::new(), batch_bytes, budget_bytes }
    }

    pub(crate) fn upload(&mut self, queue: &mut Queue, mut to: Address, mut from: &[u8]) -> Result<()> {
        while !from.is_empty() {
            let batch = match self.batches.back_mut() {
                Some(batch) if batch.used < self.batch_bytes => batch,
                _ => {
                    self.start_batch(queue)?;
                    continue;
                }
            };
            let room = self.batch_bytes - batch.used;
            let (part, rest) = from.split_at(from.len().min(room));
            // SAFETY: the part fits, and its place is not written again until the batch's event has passed.
            unsafe {
                let place = batch.memory.as_ptr().add(batch.used);
                place.copy_from_nonoverlapping(part.as_ptr(), part.len());
                queue.start_upload(to, ptr::slice_from_raw_parts(place, part.len()))?;
            }
            batch.used += part.len();
            to = to.plus(part.len());
            from = rest;
        }
        Ok(())
    }

    /// Frees the pinned memory. The queue must have nothing left to copy.
    pub(crate) fn release(&mut self) {
        self.batches.clear();
    }

    /// Takes the oldest batch again if it is done or the budget is spent, and otherwise a new one.
    fn start_batch(&mut self, queue: &mut Queue) -> Result<()> {
        if let Some(full) = self.batches.back() {
            queue.mark(full.copied)?;
        }
        let is_budget_spent = (self.batches.len() + 1) * self.batch_bytes > self.budget_bytes;
        if let Some(oldest) = self.batches.front_mut()
            && (is_budget_spent || queue.has_passed(oldest.copied)?)
        {
            queue.wait(oldest.copied)?;
            oldest.used = 0;
            self.batches.rotate_left(1);
            return Ok(());
        }
        let copied = queue.new_event(false)?;
        let context = queue.context.clone();
        let memory = memory::allocate_pinned(&context, self.batch_bytes)?;
        self.batches.push_back(Batch { context, memory, used: 0, copied });
        Ok(())
    }
}
