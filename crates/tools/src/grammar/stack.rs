//! Gives the libraries that recurse over a stranger's schema a stack that is deep enough for it.

use anyhow::{Result, anyhow, ensure};

/// Enough for JSON that is nested as deeply as it may be.
const BASE_BYTES: usize = 4 << 20;
/// In a debug build, llguidance takes about 2 KiB.
const BYTES_PER_LEVEL: usize = 2560;
/// Schemas of the largest size stay below this. Only the pages that are touched take memory.
const MAX_BYTES: usize = 160 << 20;

/// How far work that checks its own depth may go into a stack for this many levels.
pub(super) fn usable_bytes(levels: usize) -> usize {
    (BASE_BYTES + levels * BYTES_PER_LEVEL) / 2
}

/// About where the top of the stack is.
pub(super) fn top() -> usize {
    let local = 0u8;
    std::hint::black_box(&raw const local).addr()
}

/// Runs `work`, which goes at most `levels` deep.
pub(super) fn on_deep_stack<T: Send>(levels: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let bytes = BASE_BYTES + levels * BYTES_PER_LEVEL;
    ensure!(bytes <= MAX_BYTES, "it has too many parts; split it up");
    std::thread::scope(|scope| {
        let worker = std::thread::Builder::new().stack_size(bytes).spawn_scoped(scope, work)?;
        worker.join().unwrap_or_else(|_| Err(anyhow!("the schema's compiler failed on it")))
    })
}
