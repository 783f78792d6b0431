//! Bounds the memory that one request's work may take, and stops that work when nobody waits for it any more.
//!
//! The work is spread over templates' filters and libraries' callbacks, which have no argument to carry a limit in.
//! So an allowance belongs to the thread. Without one, everything is allowed.

mod json_size;

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub use json_size::JsonSize;

/// Why work was stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stopped {
    OutOfMemory,
    Cancelled,
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OutOfMemory => "the request needs more memory than it is allowed",
            Self::Cancelled => "the request was cancelled",
        })
    }
}

impl std::error::Error for Stopped {}

struct Allowance {
    bytes_left: usize,
    cancelled: Arc<AtomicBool>,
    /// It stays set, so it does not matter what becomes of the error on its way out.
    stopped: Option<Stopped>,
}

thread_local! {
    static CURRENT: RefCell<Option<Allowance>> = const { RefCell::new(None) };
}

/// Runs `work`, which may spend `bytes` and gives up soon after `cancelled` is set.
pub fn within<T>(bytes: usize, cancelled: &Arc<AtomicBool>, work: impl FnOnce() -> T) -> Result<T, Stopped> {
    CURRENT.set(Some(Allowance { bytes_left: bytes, cancelled: cancelled.clone(), stopped: None }));
    let result = check().map(|()| work());
    CURRENT.take().and_then(|allowance| allowance.stopped).map_or(result, Err)
}

/// Takes `bytes` for something that is about to be made, and kept until the work ends.
pub fn spend(bytes: usize) -> Result<(), Stopped> {
    take(bytes, bytes)
}

/// Checks that there is room for something that will soon be freed again.
pub fn afford(bytes: usize) -> Result<(), Stopped> {
    take(bytes, 0)
}

/// Checks that the work should go on.
pub fn check() -> Result<(), Stopped> {
    take(0, 0)
}

/// The flag that cancels this thread's work, for the threads that help with it to run [`within`].
pub fn cancellation() -> Arc<AtomicBool> {
    CURRENT
        .with_borrow(|current| current.as_ref().map(|allowance| allowance.cancelled.clone()))
        .unwrap_or_default()
}

fn take(needed: usize, kept: usize) -> Result<(), Stopped> {
    CURRENT.with_borrow_mut(|current| {
        let Some(allowance) = current else { return Ok(()) };
        if allowance.cancelled.load(Ordering::Relaxed) {
            allowance.stopped = Some(Stopped::Cancelled);
        } else if needed > allowance.bytes_left {
            allowance.stopped = Some(Stopped::OutOfMemory);
        } else {
            allowance.bytes_left -= kept;
        }
        allowance.stopped.map_or(Ok(()), Err)
    })
}
