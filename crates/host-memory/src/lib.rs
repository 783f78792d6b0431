//! How much host memory this process can still take.

mod cgroup;
#[cfg(unix)]
mod rlimit;

use std::path::Path;

use sysinfo::{MemoryRefreshKind, System};

/// The bytes that this process can still fill before it is swapped, throttled or killed.
///
/// This is the least of what the machine has available and the room under the limits of the process's own cgroup
/// and each one above it. Page cache that the kernel can reclaim counts as free.
pub fn available() -> u64 {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let machine = system.available_memory();
    cgroup::room(Path::new("/")).map_or(machine, |room| room.min(machine))
}

/// The bytes that this process can still map under `ulimit -d` and `ulimit -v`, or `None` if neither is set.
///
/// Unlike [`available`], these limits count memory that is reserved and never touched, and an allocation past them
/// fails at once.
pub fn address_space_left() -> Option<u64> {
    #[cfg(unix)]
    return rlimit::room();
    #[cfg(not(unix))]
    None
}

/// The number that follows `name` in a kernel file that has one name and one number to a line.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next()? == name { words.next()?.parse().ok() } else { None }
    })
}
