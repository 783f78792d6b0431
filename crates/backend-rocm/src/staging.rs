//! Uploads from ordinary memory, through batches of pinned memory that the host fills while the GPU copies.

use std::collections::VecDeque;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use anyhow::Result;
use celer_gpu_kernels::{Address, Handle, Stream};

use crate::driver::Context;
use crate::memory;
use crate::stream::HipStream;

const MOST_BATCH_BYTES: usize = 8 << 20;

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

/// Oldest first. Drop it only when its stream has nothing left to copy.
#[derive(Default)]
pub(crate) struct Staging(VecDeque<Batch>);

impl Staging {
    pub(crate) fn upload(&mut self, stream: &mut HipStream, mut to: Address, mut from: &[u8]) -> Result<()> {
        let budget = match stream.context.settings.inflight_mib {
            0 => usize::MAX,
            mib => mib.saturating_mul(1 << 20),
        };
        let size = MOST_BATCH_BYTES.min(budget / 4);
        while !from.is_empty() {
            let Some(batch) = self.0.back_mut().filter(|batch| batch.used < size) else {
                self.start_batch(stream, size, budget)?;
                continue;
            };
            let part;
            (part, from) = from.split_at(from.len().min(size - batch.used));
            // SAFETY: the part fits, and its place is not written again until the batch's event has passed.
            unsafe {
                let place = batch.memory.as_ptr().add(batch.used);
                place.copy_from_nonoverlapping(part.as_ptr(), part.len());
                stream.start_upload(to, ptr::slice_from_raw_parts(place, part.len()))?;
            }
            batch.used += part.len();
            to = to.plus(part.len());
        }
        Ok(())
    }

    /// Takes the oldest batch again if it is done or the budget is spent, and otherwise a new one.
    fn start_batch(&mut self, stream: &mut HipStream, size: usize, budget: usize) -> Result<()> {
        if let (Some(oldest), Some(newest)) = (self.0.front(), self.0.back()) {
            stream.mark(newest.copied)?;
            if (self.0.len() + 1) * size > budget || stream.has_passed(oldest.copied)? {
                stream.wait(oldest.copied)?;
                self.0[0].used = 0;
                self.0.rotate_left(1);
                return Ok(());
            }
        }
        let (context, copied) = (stream.context.clone(), stream.new_event(false)?);
        let memory = memory::allocate_pinned(&context, size)?;
        self.0.push_back(Batch { context, memory, used: 0, copied });
        Ok(())
    }
}
