//! How much memory this process may have, and how much of it it may lock.

use std::fs;
use std::mem::MaybeUninit;

use crate::cgroup;
use crate::machine::SYSFS;

const CAP_IPC_LOCK: u32 = 14;

/// How many bytes this process may lock, which bounds what it can register with a NIC or io_uring.
///
/// `None` if `RLIMIT_MEMLOCK` is unlimited, or does not bind because of `CAP_IPC_LOCK`.
pub fn locked_memory_limit() -> Option<u64> {
    let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a live `rlimit64`.
    let known = unsafe { libc::getrlimit64(libc::RLIMIT_MEMLOCK, &raw mut limit) } == 0;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let uid_map = fs::read_to_string("/proc/self/uid_map").ok();
    let binds = limit.rlim_cur != u64::MAX && !may_lock_anything(&status, uid_map.as_deref());
    (known && binds).then_some(limit.rlim_cur)
}

/// The capability counts only in the first user namespace: root in a rootless container is bound.
pub fn may_lock_anything(status: &str, uid_map: Option<&str>) -> bool {
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let effective = effective.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
    effective.is_some_and(|set| set & (1 << CAP_IPC_LOCK) != 0)
        && uid_map.is_none_or(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// The most bytes that could ever be resident. Touching more would get the process killed.
pub(crate) fn memory_ceiling() -> u64 {
    let mut info = MaybeUninit::<libc::sysinfo>::zeroed();
    // SAFETY: the pointer is to room for a `sysinfo`, which is all integers and so valid as zeros.
    let (result, info) = unsafe { (libc::sysinfo(info.as_mut_ptr()), info.assume_init()) };
    let machine = (result == 0).then(|| info.totalram.saturating_mul(info.mem_unit.into()));
    let cgroup = cgroup::memory_limit(SYSFS.as_ref(), &cgroup::own_membership());
    machine.into_iter().chain(cgroup).min().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_capability_in_the_first_namespace_lifts_the_limit() {
        let first = Some("         0          0 4294967295\n");
        assert!(may_lock_anything("CapEff:\t0000000000004000\n", first));
        assert!(may_lock_anything("CapEff:\t000001ffffffffff\n", None));
        assert!(!may_lock_anything("CapEff:\t00000000a80425fb\n", first));
        assert!(!may_lock_anything("CapEff:\t000001ffffffffff\n", Some("0 1000 1\n")));
        assert!(!may_lock_anything("", None));
    }
}
