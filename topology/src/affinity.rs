//! Where threads may run, and moving the calling one.
//!
//! The kernel keeps a mask for each thread and none for the process. So the process's allowed set
//! is read once, from all of its threads, and always before this crate narrows any of them.

use std::ffi::{c_uint, c_ulong};
use std::sync::OnceLock;
use std::{fs, io, ptr, thread};

use crate::Error;
use crate::cpu_list::MAX_CPUS;

const WORD_BITS: usize = c_ulong::BITS as usize;
const MASK_WORDS: usize = MAX_CPUS / WORD_BITS;

/// A CPU mask wide enough for any kernel; `cpu_set_t` ends at 1024.
type Mask = [c_ulong; MASK_WORDS];

/// Pins the calling thread to one CPU, which may be any that the cgroup permits.
///
/// Threads that it starts afterwards inherit the pin; [`confine_current_thread`] undoes that.
pub fn pin_current_thread(cpu: usize) -> Result<(), Error> {
    if cpu >= libc::CPU_SETSIZE as usize {
        // `core_affinity` would index past the end of its mask.
        return confine_current_thread(&[cpu]);
    }
    allowed_cpus()?;
    if core_affinity::set_for_current(core_affinity::CoreId { id: cpu }) {
        return Ok(());
    }
    let cause = io::Error::last_os_error();
    Err(Error::Pin { cpus: vec![cpu], cause })
}

/// Lets the calling thread run on those of `cpus` that the cgroup permits, and on no others.
pub fn confine_current_thread(cpus: &[usize]) -> Result<(), Error> {
    if cpus.is_empty() {
        return Err(Error::NoCpus);
    }
    allowed_cpus()?;
    let mut mask: Mask = [0; MASK_WORDS];
    for &cpu in cpus.iter().filter(|&&cpu| cpu < MAX_CPUS) {
        mask[cpu / WORD_BITS] |= 1 << (cpu % WORD_BITS);
    }
    set_mask(&mask).map_err(|cause| Error::Pin { cpus: cpus.to_vec(), cause })
}

/// The CPU that the calling thread is on at this moment.
pub fn current_cpu() -> Option<usize> {
    current_cpu_and_node().map(|(cpu, _)| cpu)
}

/// The NUMA node that the calling thread is on at this moment.
pub fn current_node() -> Option<usize> {
    current_cpu_and_node().map(|(_, node)| node)
}

fn current_cpu_and_node() -> Option<(usize, usize)> {
    let (mut cpu, mut node): (c_uint, c_uint) = (0, 0);
    // SAFETY: both pointers are to live integers, and the third argument is unused.
    let result =
        unsafe { libc::syscall(libc::SYS_getcpu, &raw mut cpu, &raw mut node, ptr::null::<u8>()) };
    (result == 0).then_some((cpu as usize, node as usize))
}

/// The CPUs that any thread of this process could use when this was first called, in order.
pub(crate) fn allowed_cpus() -> Result<&'static [usize], Error> {
    static ALLOWED: OnceLock<Vec<usize>> = OnceLock::new();
    if let Some(allowed) = ALLOWED.get() {
        return Ok(allowed);
    }
    let mut union = mask_of(0).map_err(Error::Affinity)?;
    // The main thread is named apart for hosts without /proc. A thread may exit meanwhile.
    let threads = user_threads().chain([std::process::id() as libc::pid_t]);
    for mask in threads.filter_map(|thread| mask_of(thread).ok()) {
        union.iter_mut().zip(mask).for_each(|(word, more)| *word |= more);
    }
    Ok(ALLOWED.get_or_init(|| members(&union)))
}

/// The CPUs that the cgroup permits, isolated ones included.
///
/// A scratch thread asks for every CPU, and the kernel trims the request to the cpuset.
pub(crate) fn permitted_cpus() -> Result<Vec<usize>, Error> {
    // The scratch thread's wide mask must not count towards the allowed set.
    allowed_cpus()?;
    let probe = || set_mask(&[c_ulong::MAX; MASK_WORDS]).and_then(|()| mask_of(0));
    let scratch = thread::Builder::new().spawn(probe).map_err(Error::Affinity)?;
    let mask = scratch.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    Ok(members(&mask.map_err(Error::Affinity)?))
}

/// This process's threads, less io_uring's workers, whose masks do not follow `taskset`.
fn user_threads() -> impl Iterator<Item = libc::pid_t> {
    let tasks = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    tasks
        .filter(|task| fs::read(task.path().join("comm")).is_ok_and(|c| !c.starts_with(b"iou-")))
        .filter_map(|task| task.file_name().to_str()?.parse().ok())
}

fn members(mask: &Mask) -> Vec<usize> {
    (0..MAX_CPUS).filter(|cpu| (mask[cpu / WORD_BITS] >> (cpu % WORD_BITS)) & 1 == 1).collect()
}

fn mask_of(thread: libc::pid_t) -> io::Result<Mask> {
    let mut mask: Mask = [0; MASK_WORDS];
    // SAFETY: the pointer is to a writable mask of the size given.
    let result =
        unsafe { libc::sched_getaffinity(thread, size_of::<Mask>(), mask.as_mut_ptr().cast()) };
    if result == 0 { Ok(mask) } else { Err(io::Error::last_os_error()) }
}

fn set_mask(mask: &Mask) -> io::Result<()> {
    // SAFETY: the pointer is to a readable mask of the size given.
    let result = unsafe { libc::sched_setaffinity(0, size_of::<Mask>(), mask.as_ptr().cast()) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
