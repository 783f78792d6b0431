//! Keeps a library's panic on a stranger's file from ending the program.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};

/// Runs `work`, which must leave nothing shared half changed, and blames a panic on `what`.
pub(crate) fn contain<T>(what: &str, work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| anyhow!("{what} is damaged; fetch it again"))
}
