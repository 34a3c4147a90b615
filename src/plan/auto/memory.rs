//! How much memory the ranks of a job have.

use std::fs;
use std::path::Path;

use crate::{Result, World};

/// The share of a rank's memory that tensors may fill. The rest is for the process, fragmentation and workspaces.
const FOR_TENSORS: f64 = 0.8;

/// The bytes of tensors that every rank can hold. All ranks must call it.
pub(super) fn limit_of(world: &World) -> Result<usize> {
    let own = world.gpu_memory().unwrap_or_else(|| host_memory(Path::new("/")) / world.local_size());
    let least = world.group().exchange(own)?.into_iter().fold(own, usize::min);
    Ok((least as f64 * FOR_TENSORS) as usize)
}

/// All of the host's memory, or the least limit of this process's cgroup and those above it. What is free would change from run to
/// run, and the plan with it.
fn host_memory(root: &Path) -> usize {
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let mut limits = Vec::new();
    for line in read("proc/meminfo".as_ref()).lines().filter_map(|line| line.strip_prefix("MemTotal:")) {
        limits.extend(line.trim_end_matches("kB").trim().parse::<usize>().map(|kib| kib << 10));
    }
    for line in read("proc/self/cgroup".as_ref()).lines() {
        let (mount, file, group) = match Vec::from_iter(line.splitn(3, ':'))[..] {
            [_, "", group] => ("sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        for folder in Path::new(group.trim_start_matches('/')).ancestors() {
            limits.extend(read(&Path::new(mount).join(folder).join(file)).trim().parse::<usize>());
        }
    }
    limits.into_iter().min().unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use std::fs;

    #[test]
    fn the_least_limit_of_the_host_and_of_any_enclosing_cgroup_counts() {
        let root = tempfile::tempdir().unwrap();
        let after_writing = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
            super::host_memory(root.path())
        };
        assert_eq!(after_writing("proc/meminfo", "MemTotal:       16 kB\nMemFree:         1 kB\n"), 16384);
        assert_eq!(after_writing("proc/self/cgroup", "4:memory:/old\n3:cpu:/\n0::/job/step\n"), 16384);
        assert_eq!(after_writing("sys/fs/cgroup/job/step/memory.max", "max\n"), 16384);
        assert_eq!(after_writing("sys/fs/cgroup/job/memory.max", "9000\n"), 9000);
        assert_eq!(after_writing("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n"), 8000);
    }
}
