//! What a backend supplies for one vendor's GPUs: a compiler, a driver and its streams.

use std::ptr::NonNull;
use std::time::Duration;

use anyhow::Result;

use crate::{Address, Launch, SourceFile};

/// A driver's own name for a function, a graph or an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub usize);

/// What launch sizes are chosen from.
#[derive(Clone, Debug)]
pub struct Hardware {
    pub name: String,
    /// Multiprocessors, or compute units.
    pub processors: usize,
    /// Bytes of shared memory that one processor has.
    pub shared_memory: usize,
}

/// A run-time compiler for one target.
pub trait Compiler: Send + Sync {
    /// Its name and version, which the cache key covers.
    fn version(&self) -> String;

    /// The options for every kernel, the target among them.
    fn options(&self) -> Vec<String>;

    /// The options of other targets, for which each kernel is compiled ahead into the disk cache.
    fn options_ahead(&self) -> Vec<Vec<String>> {
        Vec::new()
    }

    /// The backend's own headers, which must include `vendor.cuh`.
    fn headers(&self) -> &'static [SourceFile];

    /// Gives a code object. It must depend on nothing but the arguments and the version.
    fn compile(&self, name: &str, text: &str, headers: &[SourceFile], options: &[String]) -> Result<Vec<u8>>;
}

/// One device. Any thread may call it.
pub trait Driver: Send + Sync {
    fn hardware(&self) -> &Hardware;

    /// The driver's version, and any settings that steer the backend's kernels.
    fn fingerprint(&self) -> String;

    fn free_memory(&self) -> Result<u64>;

    fn allocate(&self, bytes: usize) -> Result<Address>;

    fn release(&self, address: Address);

    /// Zeroed host memory that the device can copy to and from while the host goes on.
    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>>;

    /// # Safety
    /// `memory` came from [`Self::allocate_pinned`], and nothing uses it any more.
    unsafe fn release_pinned(&self, memory: NonNull<u8>);

    /// Loads a code object for as long as the driver lives, and finds one function in it.
    fn load(&self, code: &[u8], entry: &str) -> Result<Handle>;

    fn stream(&self) -> Result<Box<dyn Stream>>;
}

/// A queue of work that runs in order. It owns its graphs and events.
pub trait Stream: Send {
    /// Returns once `from` may be changed.
    fn upload(&mut self, to: Address, from: &[u8]) -> Result<()>;

    /// # Safety
    /// `from` is pinned, and stays as it is until the stream has passed this point.
    unsafe fn start_upload(&mut self, to: Address, from: *const [u8]) -> Result<()>;

    /// # Safety
    /// `to` is pinned, and is left alone until the stream has passed this point.
    unsafe fn start_download(&mut self, to: *mut [u8], from: Address) -> Result<()>;

    fn copy(&mut self, to: Address, from: Address, bytes: usize) -> Result<()>;

    fn zero(&mut self, at: Address, bytes: usize) -> Result<()>;

    fn launch(&mut self, function: Handle, launch: &Launch) -> Result<()>;

    /// Makes a graph of launches, without running them.
    fn record(&mut self, launches: &[(Handle, Launch)]) -> Result<Handle>;

    fn replay(&mut self, graph: Handle) -> Result<()>;

    /// Frees a graph once its replays are done.
    fn forget_graph(&mut self, graph: Handle);

    fn new_event(&mut self, timed: bool) -> Result<Handle>;

    /// Moves an event to the end of the queue.
    fn mark(&mut self, event: Handle) -> Result<()>;

    /// Blocks until the stream has passed an event.
    fn wait(&mut self, event: Handle) -> Result<()>;

    /// The time between two timed events that have passed.
    fn between(&mut self, start: Handle, end: Handle) -> Result<Duration>;

    /// Blocks until the queue is empty.
    fn finish(&mut self) -> Result<()>;
}
