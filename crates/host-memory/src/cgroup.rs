//! The room under the memory limits of the process's cgroup and of those above it.
//!
//! `sysinfo` reads only the top of the hierarchy, so it misses a limit such as systemd's `MemoryMax`.

use std::fs;
use std::path::{Component, Path, PathBuf};

use crate::field;

/// The least room under any limit that binds this process. `root` is `/`, except in tests.
pub(crate) fn room(root: &Path) -> Option<u64> {
    let memberships = read(root, "proc/self/cgroup");
    let mountinfo = read(root, "proc/self/mountinfo");
    let mut rooms = Vec::new();
    // A machine can have both versions at once. Only the one with the memory controller has the files.
    for version in [Version::V1, Version::V2] {
        let group = version.own_group(&memberships).unwrap_or(Path::new("/"));
        for mount in version.mounts(&mountinfo) {
            let top = root.join(mount.point.strip_prefix("/").unwrap_or(&mount.point));
            let own_and_above = mount.path_to(group).ancestors();
            rooms.extend(own_and_above.filter_map(|folder| version.room_in(&top.join(folder))));
        }
    }
    rooms.into_iter().min()
}

#[derive(Clone, Copy)]
enum Version {
    V1,
    V2,
}

/// The names of the lines of `memory.stat` that count page cache.
struct StatNames {
    active_files: &'static str,
    inactive_files: &'static str,
    cache: &'static str,
    tmpfs: &'static str,
}

const V1_STATS: StatNames = StatNames {
    active_files: "total_active_file",
    inactive_files: "total_inactive_file",
    cache: "total_cache",
    tmpfs: "total_shmem",
};
const V2_STATS: StatNames =
    StatNames { active_files: "active_file", inactive_files: "inactive_file", cache: "file", tmpfs: "shmem" };

/// Where a part of a cgroup hierarchy can be seen.
struct Mount {
    /// The group at the top of the mount. A container sees only its own group and those below it.
    top_group: PathBuf,
    point: PathBuf,
}

impl Version {
    /// The process's group, from lines such as `4:memory:/a/b` for version 1 and `0::/a/b` for version 2.
    fn own_group(self, memberships: &str) -> Option<&Path> {
        memberships.lines().find_map(|line| {
            let (_id, rest) = line.split_once(':')?;
            let (controllers, group) = rest.split_once(':')?;
            let is_ours = match self {
                Self::V1 => lists_memory(controllers),
                Self::V2 => controllers.is_empty(),
            };
            is_ours.then_some(Path::new(group))
        })
    }

    /// The mounts that `mountinfo` lists, and the usual place, since a sandbox may serve the files there by other means.
    fn mounts(self, mountinfo: &str) -> Vec<Mount> {
        let mut mounts: Vec<Mount> = mountinfo.lines().filter_map(|line| self.mount(line)).collect();
        let usual = Path::new(match self {
            Self::V1 => "/sys/fs/cgroup/memory",
            Self::V2 => "/sys/fs/cgroup",
        });
        if mounts.iter().all(|mount| mount.point != usual) {
            mounts.push(Mount { top_group: "/".into(), point: usual.into() });
        }
        mounts
    }

    /// Reads a line of the form `ID PARENT DEVICE ROOT POINT ... - TYPE SOURCE OPTIONS`.
    fn mount(self, line: &str) -> Option<Mount> {
        let (place, filesystem) = line.split_once(" - ")?;
        let is_ours = match self {
            Self::V1 => filesystem.starts_with("cgroup ") && lists_memory(filesystem.rsplit(' ').next()?),
            Self::V2 => filesystem.starts_with("cgroup2 "),
        };
        let mut paths = place.split(' ').skip(3).map(unescape);
        is_ours.then_some(Mount { top_group: paths.next()?, point: paths.next()? })
    }

    /// The room under one group's own limit, if it has one.
    fn room_in(self, folder: &Path) -> Option<u64> {
        // The word `max`, which means no limit, is not a number.
        let number = |name| read(folder, name).trim().parse::<u64>().ok();
        let stat = read(folder, "memory.stat");
        let limits = match self {
            // The second covers the groups above, even those that a container can't see.
            Self::V1 => [number("memory.limit_in_bytes"), field(&stat, "hierarchical_memory_limit")],
            // Past `memory.high` a process is not killed, but it is throttled until it hardly runs.
            Self::V2 => [number("memory.max"), number("memory.high")],
        };
        let limit = limits.into_iter().flatten().min()?;
        let usage = match self {
            Self::V1 => number("memory.usage_in_bytes"),
            Self::V2 => number("memory.current"),
        };
        let held = usage.unwrap_or(0).saturating_sub(self.reclaimable(&stat));
        Some(limit.saturating_sub(held))
    }

    /// The part of a group's usage that the kernel gives up under pressure, without swap.
    fn reclaimable(self, stat: &str) -> u64 {
        let bytes = |name| field(stat, name).unwrap_or(0);
        // The kernel's lists of file pages leave out tmpfs and locked pages, which its total for the cache includes.
        let names = match self {
            Self::V1 => V1_STATS,
            Self::V2 => V2_STATS,
        };
        let page_cache = match field(stat, names.inactive_files) {
            Some(inactive) => inactive.saturating_add(bytes(names.active_files)),
            None => bytes(names.cache).saturating_sub(bytes(names.tmpfs)),
        };
        page_cache.saturating_add(bytes("slab_reclaimable"))
    }
}

impl Mount {
    /// The way from the top of the mount down to a group. For a group that lies outside it, the top stands in.
    fn path_to<'a>(&self, group: &'a Path) -> &'a Path {
        let stays_inside = |path: &&Path| path.components().all(|part| part != Component::ParentDir);
        group.strip_prefix(&self.top_group).ok().filter(stays_inside).unwrap_or(Path::new(""))
    }
}

fn lists_memory(list: &str) -> bool {
    list.split(',').any(|name| name == "memory")
}

/// Undoes `mountinfo`'s octal escapes. Backslashes are common, since systemd spells a dash in a name as `\x2d`.
fn unescape(path: &str) -> PathBuf {
    path.replace(r"\040", " ").replace(r"\011", "\t").replace(r"\134", r"\").into()
}

/// A file's text, which is empty if the file is not there.
fn read(folder: &Path, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(folder.join(name)).unwrap_or_default()).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        room(root.path())
    }

    #[test]
    fn the_tightest_of_the_own_group_and_its_ancestors_counts() {
        let room = |own_max, own_high, parent_max| {
            room_with(&[
                ("proc/self/cgroup", "0::/system.slice/celer.service\n"),
                ("sys/fs/cgroup/system.slice/celer.service/memory.max", own_max),
                ("sys/fs/cgroup/system.slice/celer.service/memory.high", own_high),
                ("sys/fs/cgroup/system.slice/celer.service/memory.current", "100\n"),
                ("sys/fs/cgroup/system.slice/memory.max", parent_max),
                ("sys/fs/cgroup/system.slice/memory.current", "700\n"),
                ("sys/fs/cgroup/system.slice/other.service/memory.max", "1\n"),
            ])
        };
        assert_eq!(room("max\n", "max\n", "max\n"), None);
        assert_eq!(room("500\n", "max\n", "2000\n"), Some(400));
        assert_eq!(room("500\n", "300\n", "2000\n"), Some(200));
        assert_eq!(room("500\n", "max\n", "750\n"), Some(50));
        assert_eq!(room("max\n", "90\n", "max\n"), Some(0));
    }

    #[test]
    fn page_cache_is_free_but_tmpfs_is_not() {
        let room = |stat| {
            room_with(&[
                ("proc/self/cgroup", "0::/\n"),
                ("sys/fs/cgroup/memory.max", "1000\n"),
                ("sys/fs/cgroup/memory.current", "990\n"),
                ("sys/fs/cgroup/memory.stat", stat),
            ])
        };
        assert_eq!(
            room("file 800\nshmem 300\ninactive_file 350\nactive_file 100\nslab_reclaimable 20\n"),
            Some(480)
        );
        assert_eq!(room("anon 190\nfile 800\nshmem 300\n"), Some(510));
        assert_eq!(room(""), Some(10));
    }

    #[test]
    fn version_1_is_read_beside_an_empty_version_2() {
        let room = |stat| {
            room_with(&[
                ("proc/self/cgroup", "5:cpu:/elsewhere\n4:blkio,memory:/job:1\n0::/\n"),
                (
                    "proc/self/mountinfo",
                    "40 36 0:36 / /cgroups/m rw shared:9 - cgroup cgroup rw,blkio,memory\n",
                ),
                ("cgroups/m/memory.limit_in_bytes", "9223372036854771712\n"),
                ("cgroups/m/job:1/memory.limit_in_bytes", "1000\n"),
                ("cgroups/m/job:1/memory.usage_in_bytes", "600\n"),
                ("cgroups/m/job:1/memory.stat", stat),
            ])
        };
        assert_eq!(room("inactive_file 1\ntotal_inactive_file 150\ntotal_active_file 50\n"), Some(600));
        assert_eq!(room("hierarchical_memory_limit 700\n"), Some(100));
    }

    #[test]
    fn a_container_sees_its_group_at_the_top_of_the_mount() {
        let room = |membership, mountinfo| {
            room_with(&[
                ("proc/self/cgroup", membership),
                ("proc/self/mountinfo", mountinfo),
                ("sys/fs/cgroup/memory.max", "900\n"),
                ("sys/fs/cgroup/worker/memory.max", "300\n"),
                ("sys/fs/outside/memory.max", "1\n"),
            ])
        };
        let mount = r"30 25 0:26 /pods/a\134x2db /sys/fs/cgroup ro - cgroup2 cgroup rw";
        assert_eq!(room(r"0::/pods/a\x2db", mount), Some(900));
        assert_eq!(room(r"0::/pods/a\x2db/worker", mount), Some(300));
        assert_eq!(room("0::/docker/unseen", ""), Some(900));
        assert_eq!(room("0::/../outside", ""), Some(900));
    }
}
