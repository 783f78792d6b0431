//! Names and dates for replies.

use std::hash::{BuildHasher, RandomState};
use std::time::{SystemTime, UNIX_EPOCH};

/// The prefix and 128 bits that no one can foresee.
pub(crate) fn fresh(prefix: &str) -> String {
    let keyed = RandomState::new();
    format!("{prefix}{:016x}{:016x}", keyed.hash_one(0), keyed.hash_one(1))
}

/// Seconds since 1970.
pub(crate) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}
