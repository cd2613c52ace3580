//! Forbids system calls to the calling thread and those that it starts. Use it in a child process.

use std::sync::Mutex;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter, sock_fprog,
};

/// From now on any other system call kills the process with `SIGSYS`, and dumps no core.
pub fn die_at_any_call_but_exit() {
    // SAFETY: it only sets an attribute of the process.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) }, 0);
    install(&[libc::SYS_exit_group], libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_KILL_PROCESS);
}

/// From now on these calls fail with `EPERM`, as in a container.
pub fn forbid(calls: &[c_long]) {
    install(calls, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, libc::SECCOMP_RET_ALLOW);
}

fn install(calls: &[c_long], for_those: u32, for_others: u32) {
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    // The call's number is the first word of `seccomp_data`.
    let mut steps = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for &call in calls {
        steps.extend([
            step(BPF_JMP | BPF_JEQ | BPF_K, call as u32, 1),
            step(BPF_RET | BPF_K, for_those, 0),
        ]);
    }
    steps.push(step(BPF_RET | BPF_K, for_others, 0));
    // Freeing it could be a system call, and a leak would be reported.
    static KEPT: Mutex<Vec<Vec<sock_filter>>> = Mutex::new(Vec::new());
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    KEPT.lock().unwrap().push(steps);
    // SAFETY: the kernel only reads the program, which outlives the call.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64), 0);
        assert_eq!(
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as u64, &raw const program),
            0
        );
    }
}
