//! Processes, signals and descriptors.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use super::check;
use super::libc::{self, PollFd, Siginfo, Sigset};

pub const SIGHUP: i32 = 1;
pub const SIGKILL: i32 = 9;

pub const SIGTERM: i32 = 15;
pub const SIGCHLD: i32 = 17;
pub const SIGCONT: i32 = 18;
pub const SIGSTOP: i32 = 19;
pub const SIGXFSZ: i32 = 25;

/// Signals a process, a group (`-pgid`) or everything (`-1`). One that has gone is no error.
pub fn signal(target: i32, signal: i32) -> io::Result<()> {
    match check(libc::kill(target, signal)) {
        Err(error) if error.raw_os_error() != Some(libc::ESRCH) => Err(error),
        _ => Ok(()),
    }
}

pub fn block_all_signals() -> io::Result<()> {
    set_signal_mask(&[u64::MAX; 16])
}

fn set_signal_mask(mask: &Sigset) -> io::Result<()> {
    // SAFETY: `mask` is a whole signal set, and the old one is not asked for.
    check(unsafe { libc::sigprocmask(libc::SIG_SETMASK, mask, std::ptr::null_mut()) }).map(drop)
}

pub enum Received {
    ChildEnded,
    /// The sender is 0 if it is outside the container's namespace.
    Sent {
        signal: i32,
        sender: i32,
    },
    Other,
}

pub fn next_signal() -> io::Result<Received> {
    let mut wanted: Sigset = [0; 16];
    // All but 32 to 34, which the C library keeps for itself.
    wanted[0] = !(0b111 << 31);
    let mut info = Siginfo::default();
    // SAFETY: both have the layouts that the call expects.
    match check(unsafe { libc::sigwaitinfo(&raw const wanted, &raw mut info) }) {
        Ok(SIGCHLD) => Ok(Received::ChildEnded),
        // Only the kernel writes SI_USER, so the sender is not forged.
        Ok(signal) if info.code == libc::SI_USER => Ok(Received::Sent { signal, sender: info.pid }),
        Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
        _ => Ok(Received::Other),
    }
}

/// Reaps the process if it has ended and is ours to reap, and gives its wait status.
pub fn try_reap(pid: i32) -> Option<i32> {
    let mut status = 0;
    // SAFETY: `status` is an int.
    (unsafe { libc::waitpid(pid, &raw mut status, libc::WNOHANG) } > 0).then_some(status)
}

/// Becomes the process's tracer, so that its parent hears of its end only once we have reaped it.
pub fn trace(pid: i32) -> io::Result<()> {
    // SAFETY: PTRACE_SEIZE takes no pointers.
    check(unsafe {
        libc::syscall(libc::SYS_PTRACE, libc::PTRACE_SEIZE, i64::from(pid), 0i64, 0i64)
    })
    .map(drop)
}

pub fn reap(pid: i32) -> io::Result<()> {
    // SAFETY: the status is not asked for.
    check(unsafe { libc::waitpid(pid, std::ptr::null_mut(), 0) }).map(drop)
}

/// Waits for a child to end, and gives its id and wait status without reaping it. `None` means
/// that there are no children.
pub fn peek_ended_child() -> io::Result<Option<(i32, i32)>> {
    peek(0)
}

/// The id of a child or a traced process that is waiting to be reaped.
pub fn any_ended_child() -> io::Result<Option<i32>> {
    Ok(peek(libc::WNOHANG)?.map(|(pid, _)| pid).filter(|pid| *pid > 0))
}

fn peek(options: i32) -> io::Result<Option<(i32, i32)>> {
    let mut info = Siginfo::default();
    // SAFETY: `info` is a whole siginfo.
    match check(unsafe {
        libc::waitid(libc::P_ALL, 0, &raw mut info, libc::WEXITED | libc::WNOWAIT | options)
    }) {
        Ok(_) if info.code == libc::CLD_TRAPPED => {
            // A traced process has stopped. Once that is taken, it is not reported again.
            let taking = libc::WSTOPPED | libc::WNOHANG;
            // SAFETY: as above. It fails if the process has ended meanwhile, which the next look shows.
            unsafe { libc::waitid(libc::P_PID, info.pid as u32, &raw mut info, taking) };
            peek(options)
        }
        Ok(_) if info.code == libc::CLD_EXITED => Ok(Some((info.pid, info.status << 8))),
        Ok(_) => Ok(Some((info.pid, info.status))),
        Err(error) if error.raw_os_error() == Some(libc::ECHILD) => Ok(None),
        Err(error) => Err(error),
    }
}

fn prctl(option: i32, value: u64) -> io::Result<()> {
    // SAFETY: every option used here takes a number, not a pointer.
    check(unsafe { libc::prctl(option, value, 0u64, 0u64, 0u64) }).map(drop)
}

pub fn forbid_inspection() -> io::Result<()> {
    prctl(libc::PR_SET_DUMPABLE, 0)
}

/// Sets the name that `/proc` shows for this thread. The kernel keeps 15 bytes of it.
pub fn set_name(name: &str) -> io::Result<()> {
    let name = std::ffi::CString::new(name)?;
    // SAFETY: the kernel reads the string up to its NUL, and keeps a copy.
    check(unsafe { libc::prctl(libc::PR_SET_NAME, name.as_ptr(), 0u64, 0u64, 0u64) }).map(drop)
}

pub fn become_subreaper() -> io::Result<()> {
    prctl(libc::PR_SET_CHILD_SUBREAPER, 1)
}

pub(super) fn set_thread_groups(groups: &[u32]) -> io::Result<()> {
    // The C library's wrapper would change every thread.
    // SAFETY: the kernel reads `groups.len()` ids from `groups`.
    check(unsafe { libc::syscall(libc::SYS_SETGROUPS, groups.len(), groups.as_ptr()) }).map(drop)
}

/// Sets only the effective id, and only of this thread.
pub(super) fn set_thread_id(call: i64, id: u32) -> io::Result<()> {
    // SAFETY: `setresuid` and `setresgid` take three numbers.
    check(unsafe { libc::syscall(call, -1i64, i64::from(id), -1i64) }).map(drop)
}

pub fn own_uid() -> u32 {
    libc::geteuid()
}

pub fn lead_own_group() -> io::Result<()> {
    if libc::getpgrp() as u32 == std::process::id() {
        Ok(())
    } else {
        check(libc::setsid()).map(drop)
    }
}

/// In a forked child: leaves the guest's session and signal mask.
pub fn leave_session() -> io::Result<()> {
    check(libc::setsid())?;
    set_signal_mask(&[0; 16])
}

fn bits(set: u64) -> impl Iterator<Item = u64> {
    (0..64).filter(move |bit| set & 1 << bit != 0)
}

fn permitted_capabilities() -> io::Result<u64> {
    let (mut header, mut sets) = ([libc::CAPABILITY_VERSION_3, 0], [[0u32; 3]; 2]);
    // SAFETY: version 3 takes this header and two triples of effective, permitted, inheritable.
    check(unsafe { libc::syscall(libc::SYS_CAPGET, &raw mut header, &raw mut sets) })?;
    Ok(u64::from(sets[1][1]) << 32 | u64::from(sets[0][1]))
}

/// In a forked child: puts every capability but `kept` out of reach for good. The others stay
/// through a change of user, until [`hold_capabilities`].
pub fn bound_capabilities(kept: u64) -> io::Result<()> {
    bits(permitted_capabilities()? & !kept)
        .try_for_each(|bit| prctl(libc::PR_CAPBSET_DROP, bit))?;
    prctl(libc::PR_SET_KEEPCAPS, 1)
}

/// In a forked child: gives up all capabilities but `held`. A user other than root keeps `ambient`
/// through exec.
pub fn hold_capabilities(held: u64, ambient: u64) -> io::Result<()> {
    let held = held & permitted_capabilities()?;
    let mut header = [libc::CAPABILITY_VERSION_3, 0];
    // Older engines fill the inheritable set, which would bring the others back at exec.
    let sets = [0, 32].map(|shift| [held, held, held & ambient].map(|set| (set >> shift) as u32));
    // SAFETY: version 3 takes this header and two triples of effective, permitted, inheritable.
    check(unsafe { libc::syscall(libc::SYS_CAPSET, &raw mut header, &raw const sets) })?;
    bits(held & ambient).try_for_each(|bit| {
        // SAFETY: this option takes numbers.
        check(unsafe {
            libc::prctl(libc::PR_CAP_AMBIENT, libc::PR_CAP_AMBIENT_RAISE, bit, 0u64, 0u64)
        })
        .map(drop)
    })
}

pub fn forbid_new_privileges() -> io::Result<()> {
    prctl(libc::PR_SET_NO_NEW_PRIVS, 1)
}

/// Uses up one process id.
pub fn skip_process_id() -> io::Result<()> {
    extern "C" fn end(_: *mut c_void) -> i32 {
        0
    }
    let mut stack = [0u128; 256];
    let (top, null) = (stack.as_mut_ptr_range().end.cast(), std::ptr::null_mut::<c_void>());
    let shared = libc::CLONE_VM | libc::CLONE_FS | libc::CLONE_FILES | libc::CLONE_VFORK | SIGCHLD;
    // SAFETY: a child has a stack of its own, which outlives it since this thread waits for it. It
    // touches nothing else, and signals are blocked. The kernel checks the null pointers.
    let clone = |flags| check(unsafe { libc::clone(end, top, flags, null, null, null, null) });
    // Linux takes the id before it finds that it has nowhere to put the pidfd. That is much faster
    // than running a child, and does not wait for the scheduler.
    match clone(shared | libc::CLONE_PIDFD) {
        Err(error) if error.raw_os_error() != Some(libc::EFAULT) => clone(shared).map(drop),
        _ => Ok(()),
    }
}

pub fn become_user(uid: u32, gid: u32, groups: &[u32]) -> io::Result<()> {
    set_thread_groups(groups)?;
    check(libc::setgid(gid))?;
    check(libc::setuid(uid)).map(drop)
}

/// Runs `prepare` between fork and exec. Only for a process with a single thread, where a forked
/// child may do all that its parent may.
pub fn before_exec(
    command: &mut Command,
    prepare: impl FnMut() -> io::Result<()> + Send + Sync + 'static,
) {
    // SAFETY: the one caller is the supervisor, which starts no threads.
    unsafe { command.pre_exec(prepare) };
}

/// Takes over the descriptor that the parent passed on the command line.
pub fn inherited(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: F_SETFD takes a number, and fails if `fd` is not open.
    check(unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) })?;
    // SAFETY: it is open, and this is called once, before the process opens anything.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

pub fn keep_across_exec(fd: impl AsFd) -> io::Result<()> {
    // SAFETY: F_SETFD takes a number.
    check(unsafe { libc::fcntl(fd.as_fd().as_raw_fd(), libc::F_SETFD, 0) }).map(drop)
}

/// Points standard input, output and error at `file`.
pub fn replace_standard_streams(file: &File) -> io::Result<()> {
    // SAFETY: `std` allows the three standard descriptors to be redirected.
    (0..3).try_for_each(|fd| check(unsafe { libc::dup2(file.as_raw_fd(), fd) }).map(drop))
}

pub fn set_nonblocking(fd: impl AsFd) -> io::Result<()> {
    let fd = fd.as_fd().as_raw_fd();
    // SAFETY: these two commands take and give numbers.
    let flags = check(unsafe { libc::fcntl(fd, libc::F_GETFL) })?;
    // SAFETY: as above.
    check(unsafe { libc::fcntl(fd, libc::F_SETFL, flags | libc::O_NONBLOCK) }).map(drop)
}

pub fn reset_on_close(socket: impl AsFd) -> io::Result<()> {
    let (fd, on_for_no_time) = (socket.as_fd().as_raw_fd(), [1i32, 0]);
    // SAFETY: SO_LINGER reads two ints.
    check(unsafe {
        libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_LINGER, on_for_no_time.as_ptr().cast(), 8)
    })
    .map(drop)
}

pub fn bytes_waiting(fd: impl AsFd) -> io::Result<usize> {
    let mut count = 0i32;
    // SAFETY: FIONREAD writes one int.
    check(unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), libc::FIONREAD, &raw mut count) })?;
    Ok(count as usize)
}

pub fn event_counter() -> io::Result<File> {
    let fd = check(libc::eventfd(0, libc::O_CLOEXEC | libc::O_NONBLOCK))?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(fd) })
}

#[derive(Clone, Copy)]
pub enum Interest<'a> {
    Read(BorrowedFd<'a>),
    Write(BorrowedFd<'a>),
}

/// Waits until one of `interests` is ready or closed, and says which are.
pub fn poll<const N: usize>(
    interests: [Option<Interest>; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    let mut fds = interests.map(|interest| match interest {
        Some(Interest::Read(fd)) => PollFd { fd: fd.as_raw_fd(), events: libc::POLLIN, ready: 0 },
        Some(Interest::Write(fd)) => PollFd { fd: fd.as_raw_fd(), events: libc::POLLOUT, ready: 0 },
        None => PollFd { fd: -1, events: 0, ready: 0 },
    });
    let millis = timeout.map_or(-1, |time| time.as_micros().div_ceil(1000).min(60_000) as i32);
    // SAFETY: `fds` has `N` entries.
    match check(unsafe { libc::poll(fds.as_mut_ptr(), N as u64, millis) }) {
        Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
        _ => Ok(fds.map(|fd| fd.ready != 0)),
    }
}

/// Returns freed memory to the kernel, which musl does unasked.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    libc::malloc_trim(0);
}

/// Lets each thread use the memory that another has freed, as musl does unasked.
pub fn use_one_heap() {
    #[cfg(target_env = "gnu")]
    {
        const M_ARENA_MAX: i32 = -8;
        libc::mallopt(M_ARENA_MAX, 1);
    }
}
