//! Mapped files whose pages are given back soon after they are read, so that loading holds a model once.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use memmap2::Mmap;

/// Pages are given back a chunk at a time, since a system call for every few rows would cost more than the
/// copying does.
const CHUNK: usize = 1 << 20;
/// This many let each of many threads keep the chunks that it is working through.
const RESIDENT_CHUNKS: usize = 32;
/// This many hold the codes, scales and zero points of three merged projections.
const RESIDENT_SPANS: usize = 9;

/// The parts of one checkpoint's files that were read last.
#[derive(Default)]
pub(super) struct Resident {
    chunks: Mutex<VecDeque<Region>>,
    spans: Mutex<VecDeque<Region>>,
}

struct Region {
    map: Arc<Mmap>,
    range: Range<usize>,
}

#[derive(Clone)]
pub(super) struct Mapped {
    map: Arc<Mmap>,
    resident: Arc<Resident>,
}

impl Mapped {
    pub(super) fn new(file: &File, resident: &Arc<Resident>) -> io::Result<Self> {
        // SAFETY: the mapping is read-only and is only read as plain bytes. As with any mapping, another
        // process must not cut the file short while a model loads.
        let map = unsafe { Mmap::map(file) }?;
        Ok(Self { map: Arc::new(map), resident: resident.clone() })
    }

    /// Appends the bytes at `range` to `out`.
    pub(super) fn append(&self, range: Range<usize>, out: &mut Vec<u8>) {
        out.reserve(range.len());
        for start in (range.start / CHUNK * CHUNK..range.end).step_by(CHUNK) {
            let chunk = start..self.map.len().min(start + CHUNK);
            out.extend_from_slice(&self.map[range.start.max(start)..range.end.min(chunk.end)]);
            self.touch(&self.resident.chunks, RESIDENT_CHUNKS, chunk);
        }
    }

    /// The bytes at `range`, for a reader that strides across them. They stay resident as a whole, until
    /// several other spans have been asked for.
    pub(super) fn span(&self, range: Range<usize>) -> &[u8] {
        self.touch(&self.resident.spans, RESIDENT_SPANS, range.clone());
        &self.map[range]
    }

    /// Moves a region to the back of its queue, and releases the one that has waited longest.
    fn touch(&self, queue: &Mutex<VecDeque<Region>>, limit: usize, range: Range<usize>) {
        let mut queue = queue.lock().unwrap_or_else(PoisonError::into_inner);
        queue.retain(|region| !(Arc::ptr_eq(&region.map, &self.map) && region.range == range));
        queue.push_back(Region { map: self.map.clone(), range });
        let oldest = if queue.len() > limit { queue.pop_front() } else { None };
        // Other threads need not wait for the system call.
        drop(queue);
        if let Some(oldest) = oldest {
            release(oldest);
        }
    }
}

#[cfg(unix)]
fn release(Region { map, range }: Region) {
    // SAFETY: the mapping is shared and read-only, so a dropped page comes back from the file with the same
    // bytes, even for a thread that is reading it now.
    let advised =
        unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
    if let Err(error) = advised {
        tracing::debug!("mapped pages stay resident: {error}");
    }
}

#[cfg(not(unix))]
fn release(_: Region) {}
