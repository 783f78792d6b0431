//! The room under the process's own limits on its mappings.

use std::fs;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use crate::field;

/// Each limit, with the line of `/proc/self/status` that gives what counts against it, in KiB.
const LIMITS: [(Resource, &str); 2] = [(Resource::RLIMIT_DATA, "VmData:"), (Resource::RLIMIT_AS, "VmSize:")];

pub(crate) fn room() -> Option<u64> {
    // Where the system has no such file, the limit alone is the best answer.
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    room_under(soft_limit, &status)
}

fn soft_limit(resource: Resource) -> Option<u64> {
    let (soft, _hard) = getrlimit(resource).ok()?;
    (soft != RLIM_INFINITY).then_some(soft)
}

fn room_under(limit: impl Fn(Resource) -> Option<u64>, status: &str) -> Option<u64> {
    let room = |(resource, line)| {
        let used = field(status, line).unwrap_or(0) * 1024;
        Some(limit(resource)?.saturating_sub(used))
    };
    LIMITS.into_iter().filter_map(room).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_is_held_against_its_own_use() {
        let room = |data: Option<u64>, all: Option<u64>| {
            let limit = |resource| if resource == Resource::RLIMIT_DATA { data } else { all };
            room_under(limit, "Name:\tceler\nVmSize:\t    3072 kB\nVmData:\t    1024 kB\n")
        };
        assert_eq!(room(None, None), None);
        assert_eq!(room(Some(8 << 20), None), Some(7 << 20));
        assert_eq!(room(Some(8 << 20), Some(9 << 20)), Some(6 << 20));
        assert_eq!(room(None, Some(1 << 20)), Some(0));
    }
}
