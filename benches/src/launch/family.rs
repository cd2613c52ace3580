//! The ranks' processes, and the signals that end them.
//!
//! They are in one process group, so that what a rank starts is ended with it. Its leader is a
//! keeper, which kills the group when a pipe from this process closes: even `SIGKILL` leaves nothing
//! behind. The keeper is reaped last, so the group's id cannot pass to a stranger.

use std::io::{self, PipeWriter};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;
use std::{mem, ptr};

use libc::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP};

/// The ranks. Dropping it kills those that are left.
pub struct Family {
    /// `None` once reaped.
    ranks: Vec<Option<Child>>,
    keeper: libc::pid_t,
    _lifeline: PipeWriter,
    /// The signals that are blocked for `wait` to take, and the mask from before.
    awaited: libc::sigset_t,
    inherited: libc::sigset_t,
}

impl Family {
    /// Blocks the signals that it waits for, and starts the keeper.
    pub fn new() -> io::Result<Self> {
        // SAFETY: zeroes are an empty set and a valid action, and each pointer is to a live one.
        let (awaited, inherited) = unsafe {
            let (mut awaited, mut inherited) = mem::zeroed();
            // If it were ignored, the kernel would reap the ranks and lose their statuses.
            libc::signal(SIGCHLD, libc::SIG_DFL);
            for signal in [SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP] {
                let mut action: libc::sigaction = mem::zeroed();
                libc::sigaction(signal, ptr::null(), &raw mut action);
                // One that is ignored, as under nohup, stays so.
                if action.sa_sigaction != libc::SIG_IGN {
                    libc::sigaddset(&raw mut awaited, signal);
                }
            }
            libc::sigprocmask(libc::SIG_BLOCK, &raw const awaited, &raw mut inherited);
            (awaited, inherited)
        };
        let (keeper, _lifeline) = start_keeper()?;
        Ok(Self { ranks: Vec::new(), keeper, _lifeline, awaited, inherited })
    }

    /// Starts the next rank.
    pub fn start(&mut self, mut command: Command) -> io::Result<()> {
        let mask = self.inherited;
        // SAFETY: both calls change only the new process, and are safe between fork and exec.
        unsafe {
            command.process_group(self.keeper).pre_exec(move || {
                // For a rank that leaves the group.
                libc::prctl(libc::PR_SET_PDEATHSIG, SIGKILL as libc::c_ulong);
                libc::sigprocmask(libc::SIG_SETMASK, &raw const mask, ptr::null_mut());
                Ok(())
            });
        }
        self.ranks.push(Some(command.spawn()?));
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        self.ranks.iter().any(Option::is_some)
    }

    /// The ranks that have ended since the last call.
    pub fn reap(&mut self) -> io::Result<Vec<(usize, ExitStatus)>> {
        let mut ended = Vec::new();
        for (rank, slot) in self.ranks.iter_mut().enumerate() {
            if let Some(status) = slot.as_mut().map_or(Ok(None), Child::try_wait)? {
                ended.push((rank, status));
                *slot = None;
            }
        }
        Ok(ended)
    }

    /// Sleeps until a rank may have ended, for at most `time`. Returns a signal that asks this
    /// process to end, if one came.
    pub fn wait(&self, time: Duration) -> Option<i32> {
        let time = libc::timespec {
            tv_sec: time.as_secs().min(3600) as _,
            tv_nsec: time.subsec_nanos() as _,
        };
        // SAFETY: the set and the time are live, and no details are asked for.
        match unsafe {
            libc::sigtimedwait(&raw const self.awaited, ptr::null_mut(), &raw const time)
        } {
            -1 | SIGCHLD => None,
            SIGTSTP => {
                self.signal(SIGTSTP);
                // SAFETY: it touches no memory.
                unsafe { libc::raise(SIGSTOP) };
                self.signal(SIGCONT);
                None
            }
            signal => Some(signal),
        }
    }

    /// Sends a signal to the group, and to each rank that has left it.
    pub fn signal(&self, signal: i32) {
        // SAFETY: the calls touch no memory, and each id is a child's that has not been reaped.
        unsafe {
            libc::kill(-self.keeper, signal);
            for id in self.ranks.iter().flatten().map(|rank| rank.id() as libc::pid_t) {
                if libc::getpgid(id) != self.keeper {
                    libc::kill(id, signal);
                }
            }
        }
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        self.signal(SIGKILL);
        self.ranks.iter_mut().flatten().for_each(|rank| _ = rank.wait());
        // SAFETY: no status is asked for.
        unsafe { libc::waitpid(self.keeper, ptr::null_mut(), 0) };
    }
}

fn start_keeper() -> io::Result<(libc::pid_t, PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    // SAFETY: the child makes only calls that are safe after a fork, on its own locals, and never
    // returns. It signals only the group that bears its own id.
    unsafe {
        match libc::fork() {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                let (mut all, mut byte) = (mem::zeroed(), 0_u8);
                libc::sigfillset(&raw mut all);
                libc::sigprocmask(libc::SIG_SETMASK, &raw const all, ptr::null_mut());
                libc::close(writer.as_raw_fd());
                libc::read(reader.as_raw_fd(), (&raw mut byte).cast(), 1);
                libc::kill(-libc::getpid(), SIGKILL);
                libc::_exit(1)
            }
            keeper if libc::setpgid(keeper, keeper) == 0 => Ok((keeper, writer)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
