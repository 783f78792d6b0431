//! The threads that do a request's slow work, away from the one that serves the connections.
//!
//! They are in lanes by the size of the work, so a short request never queues behind a long one. Each thread has a
//! fixed allowance of memory, which bounds what all of them take together.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use axum::http::StatusCode;
use celer::Bytes;
use celer_allowance::Stopped;
use rayon_core::{ThreadPool, ThreadPoolBuilder};
use tokio::sync::{Semaphore, oneshot};

use crate::error::{Error, Result};

/// Templates recurse as deep as a body nests.
const STACK_BYTES: usize = 16 << 20;
/// The most bytes of input that start in the small lane, and in the medium one.
const SMALL_INPUT_BYTES: usize = 16 << 10;
const MEDIUM_INPUT_BYTES: usize = 1 << 20;

pub(crate) struct Workers {
    pub(super) small: Lane,
    pub(super) medium: Lane,
    pub(super) large: Lane,
    /// For compiling schemas and checking replies against them, whose cost their size does not show.
    pub(crate) schemas: Lane,
}

impl Workers {
    /// Runs work on this many bytes of input, in the first lane that has the memory that it is `expected` to need. If
    /// it proves to need more, it starts again in a larger one.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        input_bytes: usize,
        expected: usize,
        work: impl Fn() -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        let work = Arc::new(work);
        for lane in self.smaller_lanes(input_bytes).filter(|lane| expected <= lane.allowance) {
            let work = work.clone();
            if let Ok(result) = lane.attempt(move || work()).await {
                return result;
            }
        }
        self.large.run(move || work()).await
    }

    pub(crate) fn lane_for(&self, input_bytes: usize) -> &Lane {
        self.smaller_lanes(input_bytes).next().unwrap_or(&self.large)
    }

    /// The lanes below the large one that take an input of this size, smallest first.
    fn smaller_lanes(&self, input_bytes: usize) -> impl Iterator<Item = &Lane> {
        let small = (input_bytes <= SMALL_INPUT_BYTES).then_some(&self.small);
        let medium = (input_bytes <= MEDIUM_INPUT_BYTES).then_some(&self.medium);
        small.into_iter().chain(medium)
    }
}

pub(crate) struct Lane {
    threads: ThreadPool,
    /// Work waits for one of these and not in the pool's queue, so that it can be dropped while it waits.
    idle: Arc<Semaphore>,
    allowance: usize,
}

impl Lane {
    pub(super) fn new(name: &'static str, count: usize, allowance: usize) -> anyhow::Result<Self> {
        let builder = ThreadPoolBuilder::new().num_threads(count).stack_size(STACK_BYTES);
        // A panic closes its request's channel, which is reported there. With no handler it would end the process.
        let threads = builder.thread_name(move |_| format!("celer-{name}")).panic_handler(drop).build();
        let threads = threads.context("the server's threads can't start")?;
        Ok(Self { threads, idle: Semaphore::new(count).into(), allowance })
    }

    /// Lets the model and the connections have the cores first. Only Linux gives each thread a priority of its own.
    #[must_use]
    pub(super) fn in_background(self) -> Self {
        #[cfg(target_os = "linux")]
        self.threads.broadcast(|_| _ = rustix::process::nice(5));
        self
    }

    /// Dropping the future stops the work, as when a client hangs up.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.attempt(work).await.map_err(|_| self.too_large())?
    }

    async fn attempt<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Result<T>, Stopped> {
        let thread = self.idle.clone().acquire_owned().await;
        let cancel = CancelOnDrop::default();
        let (sender, receiver) = oneshot::channel();
        let (bytes, cancelled) = (self.allowance, cancel.0.clone());
        self.threads.spawn(move || {
            _ = sender.send(celer_allowance::within(bytes, &cancelled, work));
            drop(thread);
        });
        receiver.await.unwrap_or_else(|_| Ok(Err(Error::internal("the server failed on this request"))))
    }

    fn too_large(&self) -> Error {
        let limit = Bytes(self.allowance as u64);
        let message =
            format!("preparing the request would take over the limit of {limit} of memory; send less");
        Error::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }
}

#[derive(Default)]
struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::future::select;

    use super::*;

    fn block_on<T>(future: impl Future<Output = T>) -> T {
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
    }

    fn workers() -> Workers {
        let lane = |name, allowance| Lane::new(name, 1, allowance).unwrap();
        Workers {
            small: lane("small", 10),
            medium: lane("medium", 20),
            large: lane("large", 30),
            schemas: lane("schemas", 0),
        }
    }

    #[test]
    fn work_moves_up_to_the_lane_that_has_its_memory() {
        let lane_of = |input, bytes| {
            let work = move || {
                celer_allowance::spend(bytes)?;
                Ok(std::thread::current().name().unwrap().to_owned())
            };
            block_on(workers().run(input, 0, work)).unwrap_or_else(|error| error.status.as_str().into())
        };
        assert_eq!(
            [lane_of(1, 10), lane_of(SMALL_INPUT_BYTES + 1, 0), lane_of(1, 21)],
            ["celer-small", "celer-medium", "celer-large"]
        );
        assert_eq!(lane_of(1, 31), "413");
    }

    #[test]
    fn abandoned_or_panicking_work_frees_its_thread() {
        let workers = workers();
        let (started, has_started) = oneshot::channel();
        let lane = workers.lane_for(1);
        let endless = move || {
            started.send(()).unwrap();
            while celer_allowance::check().is_ok() {}
            Ok(())
        };
        block_on(async {
            select(pin!(lane.run(endless)), has_started).await;
        });
        assert_eq!(block_on(lane.run::<()>(|| panic!("a bug"))).unwrap_err().status, 500);
        assert_eq!(block_on(lane.run(|| Ok(7))).unwrap(), 7);
    }
}
