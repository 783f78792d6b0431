//! A persistent pool of threads that share out numbered tasks.
//!
//! Each thread starts on a run of tasks of its own, so that it reads memory as one stream, and then helps
//! with the others' runs. The caller works too, and never waits for a thread that has not started, so a
//! slow or busy core costs little.

use std::cell::Cell;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// How long a thread spins before it sleeps: enough to bridge the host's work between two steps.
const SPIN_TIME: Duration = Duration::from_micros(300);
/// Work on fewer elements than this is done sooner than another thread can be told of it.
const MIN_TASK_ELEMENTS: usize = 1 << 14;

// A slot goes from IDLE to OFFERED, to WORKING and back. The caller may withdraw an offer that is not yet taken.
const IDLE: u8 = 0;
const OFFERED: u8 = 1;
const WORKING: u8 = 2;
const CLOSED: u8 = 3;

/// Where one thread is offered a job and keeps its share of the tasks. It has cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct ThreadSlot {
    status: AtomicU8,
    job: AtomicPtr<Job<'static>>,
    /// The tasks that are left of this thread's run.
    next: AtomicUsize,
    end: AtomicUsize,
}

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    threads: usize,
    panicked: AtomicBool,
}

pub(crate) struct ThreadPool {
    /// The caller has the first.
    slots: Arc<[ThreadSlot]>,
    workers: Vec<JoinHandle<()>>,
    /// It runs one job at a time, so it must not be shared with its own tasks.
    not_sync: PhantomData<Cell<()>>,
}

impl ThreadPool {
    pub(crate) fn new(threads: usize) -> Result<Self> {
        let slots = (0..threads).map(|_| ThreadSlot::default()).collect();
        let mut pool = Self { slots, workers: Vec::new(), not_sync: PhantomData };
        for own_index in 1..threads {
            let slots = pool.slots.clone();
            let worker = thread::Builder::new()
                .name(format!("celer-cpu-{own_index}"))
                .spawn(move || serve(&slots, own_index));
            pool.workers.push(worker.context("can't start a thread; try fewer with --threads")?);
        }
        Ok(pool)
    }

    pub(crate) fn threads(&self) -> usize {
        self.slots.len()
    }

    /// Calls `task(index)` for each index below `count`, and returns when all are done.
    pub(crate) fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        let threads = self.threads().min(count);
        if threads <= 1 {
            return (0..count).for_each(task);
        }
        let job = Job { task, threads, panicked: AtomicBool::new(false) };
        for (index, slot) in self.slots[..threads].iter().enumerate() {
            slot.next.store(index * count / threads, Relaxed);
            slot.end.store((index + 1) * count / threads, Relaxed);
        }
        let helpers = &self.slots[1..threads];
        for slot in helpers {
            slot.job.store((&raw const job).cast_mut().cast(), Relaxed);
            slot.status.store(OFFERED, Release);
        }
        self.workers[..threads - 1].iter().for_each(|worker| worker.thread().unpark());
        job.work(&self.slots, 0);
        for slot in helpers {
            if slot.status.compare_exchange(OFFERED, IDLE, Acquire, Acquire).is_err() {
                wait_until(|| slot.status.load(Acquire) == IDLE, || thread::sleep(SPIN_TIME / 8));
            }
        }
        assert!(!job.panicked.load(Relaxed), "a kernel panicked");
    }

    /// Calls `task(index)` for `count` small tasks that each touch about `elements` values.
    pub(crate) fn run_small(&self, count: usize, elements: usize, task: &(dyn Fn(usize) + Sync)) {
        let batch = MIN_TASK_ELEMENTS.div_ceil(elements.max(1));
        self.run(count.div_ceil(batch), &|index| (index * batch..count).take(batch).for_each(task));
    }

    /// Calls `task(index, chunk)` for each chunk of `size` bytes, and gives the first error.
    pub(crate) fn try_chunks(
        &self,
        bytes: &mut [u8],
        size: usize,
        task: impl Fn(usize, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let chunks: Vec<_> = bytes.chunks_mut(size).map(Mutex::new).collect();
        let error = std::sync::OnceLock::new();
        self.run(chunks.len(), &|index| {
            let mut chunk = chunks[index].lock().unwrap_or_else(PoisonError::into_inner);
            if error.get().is_none()
                && let Err(found) = task(index, &mut chunk)
            {
                error.get_or_init(|| found);
            }
        });
        error.into_inner().map_or(Ok(()), Err)
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.slots.iter().for_each(|slot| slot.status.store(CLOSED, Release));
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A task's panic was caught and reported by `run`.
            let _ = worker.join();
        }
    }
}

impl Job<'_> {
    fn work(&self, slots: &[ThreadSlot], own_index: usize) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for slot in slots[own_index..self.threads].iter().chain(&slots[..own_index]) {
                let end = slot.end.load(Relaxed);
                // Looking first spares a finished run's cache line a write from every thread.
                while slot.next.load(Relaxed) < end {
                    let index = slot.next.fetch_add(1, Relaxed);
                    if index < end {
                        (self.task)(index);
                    }
                }
            }
        }));
        if outcome.is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

/// The loop of a worker thread.
fn serve(slots: &[ThreadSlot], own_index: usize) {
    let slot = &slots[own_index];
    loop {
        wait_until(|| slot.status.load(Relaxed) != IDLE, thread::park);
        match slot.status.compare_exchange(OFFERED, WORKING, Acquire, Relaxed) {
            Ok(_) => {
                // SAFETY: `run` keeps the job alive until this slot is idle again.
                unsafe { &*slot.job.load(Relaxed) }.work(slots, own_index);
                slot.status.store(IDLE, Release);
            }
            Err(CLOSED) => return,
            Err(_withdrawn) => {}
        }
    }
}

/// Spins for a short while, and after that calls `rest` between looks.
fn wait_until(done: impl Fn() -> bool, rest: impl Fn()) {
    let mut since = None;
    loop {
        for _ in 0..64 {
            if done() {
                return;
            }
            std::hint::spin_loop();
        }
        if since.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME {
            rest();
            since = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_even_with_more_threads_than_cores() {
        let pool = ThreadPool::new(9).unwrap();
        for count in (0..200).chain([5000]) {
            let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            pool.run(count, &|index| _ = runs[index].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1), "{count} tasks");
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let pool = ThreadPool::new(3).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(64, &|index| assert_ne!(index, 40)))).is_err());
        let sum = AtomicUsize::new(0);
        pool.run(10, &|index| _ = sum.fetch_add(index, Relaxed));
        assert_eq!(sum.into_inner(), 45);
    }
}
