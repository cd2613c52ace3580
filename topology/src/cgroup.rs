//! The CPU quota and the memory limit of a cgroup, version 1 or 2.
//!
//! A limit on any ancestor binds too, so the tightest one on the way up wins. That walk also suits
//! a container that sees the host's path for its cgroup but has the cgroup itself as the mount.

use std::fs;
use std::path::{Path, PathBuf};

use crate::sysfs::read_value;

/// The membership of a process at the top of every hierarchy.
pub(crate) const TOP: &str = "0::/\n1:cpu:/";

/// The cgroups that this process is in, one a line.
pub(crate) fn own_membership() -> String {
    fs::read_to_string("/proc/self/cgroup").unwrap_or_else(|_| TOP.to_owned())
}

/// How many CPUs' worth of time the cgroups in `membership` may use.
pub fn cpu_quota(sysfs: &Path, membership: &str) -> Option<f64> {
    let quotas = directories(sysfs, membership, "cpu").into_iter().filter_map(|directory| {
        // No quota is written as "max" in version 2 and as -1 in version 1: neither parses.
        let (quota, period): (u64, u64) = match read_value::<String>(&directory.join("cpu.max")) {
            Some(line) => {
                let (quota, period) = line.split_once(' ')?;
                (quota.parse().ok()?, period.parse().ok()?)
            }
            None => (
                read_value(&directory.join("cpu.cfs_quota_us"))?,
                read_value(&directory.join("cpu.cfs_period_us"))?,
            ),
        };
        (period > 0).then(|| quota as f64 / period as f64)
    });
    quotas.min_by(f64::total_cmp)
}

/// How many bytes the cgroups in `membership` may use.
pub fn memory_limit(sysfs: &Path, membership: &str) -> Option<u64> {
    let limits = directories(sysfs, membership, "memory").into_iter().filter_map(|directory| {
        read_value(&directory.join("memory.max"))
            .or_else(|| read_value(&directory.join("memory.limit_in_bytes")))
    });
    limits.min()
}

/// The directories that may hold `controller`'s settings for these cgroups and their ancestors.
fn directories(sysfs: &Path, membership: &str, controller: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for line in membership.lines() {
        let mut fields = line.splitn(3, ':').skip(1);
        let (Some(controllers), Some(path)) = (fields.next(), fields.next()) else { continue };
        let mount = if controllers.is_empty() {
            sysfs.join("fs/cgroup")
        } else if controllers.split(',').any(|name| name == controller) {
            sysfs.join("fs/cgroup").join(controller)
        } else {
            continue;
        };
        found.extend(Path::new(path.trim_start_matches('/')).ancestors().map(|up| mount.join(up)));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join("fs/cgroup").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        root
    }

    #[test]
    fn tightest_ancestor_sets_the_limits() {
        let root = tree(&[
            ("pod/cpu.max", "150000 100000"),
            ("pod/job/cpu.max", "400000 100000"),
            ("pod/job/task/cpu.max", "max 100000"),
            ("pod/memory.max", "max"),
            ("pod/job/memory.max", "4096"),
        ]);
        assert_eq!(cpu_quota(root.path(), "0::/pod/job/task\n"), Some(1.5));
        assert_eq!(memory_limit(root.path(), "0::/pod/job/task\n"), Some(4096));
        assert_eq!(cpu_quota(root.path(), "0::/other\n"), None);
    }

    #[test]
    fn version_one_quota_is_found_when_the_mount_is_the_cgroup_itself() {
        let membership = "5:cpuset:/x\n4:cpu,cpuacct:/docker/abc\n";
        for (quota, expected) in [("50000", Some(0.5)), ("-1", None)] {
            let root =
                tree(&[("cpu/cpu.cfs_quota_us", quota), ("cpu/cpu.cfs_period_us", "100000")]);
            assert_eq!(cpu_quota(root.path(), membership), expected);
        }
    }
}
