//! Declarations that hold for glibc and musl on 64-bit x86 and Arm.

use std::ffi::{c_char, c_int, c_long, c_uint, c_ulong, c_void};

#[cfg(target_arch = "x86_64")]
mod arch {
    pub const O_DIRECTORY: i32 = 0o200_000;
    pub const O_NOFOLLOW: i32 = 0o400_000;
    pub const SYS_PTRACE: i64 = 101;
    pub const SYS_SETGROUPS: i64 = 116;
    pub const SYS_SETRESUID: i64 = 117;
    pub const SYS_SETRESGID: i64 = 119;
    pub const SYS_CAPGET: i64 = 125;
    pub const SYS_CAPSET: i64 = 126;
    pub const SYS_GETDENTS64: i64 = 217;
    pub const SYS_STATX: i64 = 332;
}

#[cfg(target_arch = "aarch64")]
mod arch {
    pub const O_DIRECTORY: i32 = 0o40_000;
    pub const O_NOFOLLOW: i32 = 0o100_000;
    pub const SYS_PTRACE: i64 = 117;
    pub const SYS_SETRESUID: i64 = 147;
    pub const SYS_SETRESGID: i64 = 149;
    pub const SYS_SETGROUPS: i64 = 159;
    pub const SYS_CAPGET: i64 = 90;
    pub const SYS_CAPSET: i64 = 91;
    pub const SYS_GETDENTS64: i64 = 61;
    pub const SYS_STATX: i64 = 291;
}

pub use arch::*;

pub const O_WRONLY: c_int = 1;
pub const O_CREAT: c_int = 0o100;
pub const O_EXCL: c_int = 0o200;
pub const O_NOCTTY: c_int = 0o400;
pub const O_NONBLOCK: c_int = 0o4000;
pub const O_CLOEXEC: c_int = 0o2_000_000;
pub const AT_FDCWD: c_int = -100;
pub const AT_SYMLINK_NOFOLLOW: c_int = 0x100;
pub const AT_REMOVEDIR: c_int = 0x200;
pub const AT_STATX_FORCE_SYNC: c_int = 0x2000;
pub const STATX_BASIC_STATS: c_uint = 0x7ff;
pub const UTIME_OMIT: i64 = (1 << 30) - 2;
pub const SYNC_FILE_RANGE_WRITE: c_uint = 2;
pub const SEEK_DATA: c_int = 3;
pub const SEEK_HOLE: c_int = 4;
pub const F_SETFD: c_int = 2;
pub const F_GETFL: c_int = 3;
pub const F_SETFL: c_int = 4;
pub const FD_CLOEXEC: c_int = 1;
pub const FIONREAD: c_ulong = 0x541B;
pub const TCGETS: c_ulong = 0x5401;
pub const TCSETS: c_ulong = 0x5402;
pub const TIOCSCTTY: c_ulong = 0x540E;
pub const TIOCSWINSZ: c_ulong = 0x5414;
pub const TIOCGPTN: c_ulong = 0x8004_5430;
pub const TIOCSPTLCK: c_ulong = 0x4004_5431;
pub const IUTF8: u32 = 0o40_000;
pub const SOL_SOCKET: c_int = 1;
pub const SO_LINGER: c_int = 13;
pub const POLLIN: i16 = 1;
pub const POLLOUT: i16 = 4;
pub const SIG_SETMASK: c_int = 2;
pub const SI_USER: c_int = 0;
pub const P_ALL: c_int = 0;
pub const P_PID: c_int = 1;
pub const WSTOPPED: c_int = 2;
pub const CLD_TRAPPED: c_int = 4;
pub const WNOHANG: c_int = 1;
pub const WEXITED: c_int = 4;
pub const WNOWAIT: c_int = 0x0100_0000;
pub const PTRACE_SEIZE: i64 = 0x4206;
pub const CLD_EXITED: c_int = 1;
pub const PR_SET_DUMPABLE: c_int = 4;
pub const PR_SET_KEEPCAPS: c_int = 8;
pub const PR_SET_NAME: c_int = 15;
pub const PR_CAPBSET_DROP: c_int = 24;
pub const PR_SET_CHILD_SUBREAPER: c_int = 36;
pub const PR_SET_NO_NEW_PRIVS: c_int = 38;
pub const PR_CAP_AMBIENT: c_int = 47;
pub const PR_CAP_AMBIENT_RAISE: c_ulong = 2;
pub const CLONE_VM: c_int = 0x100;
pub const CLONE_FS: c_int = 0x200;
pub const CLONE_FILES: c_int = 0x400;
pub const CLONE_PIDFD: c_int = 0x1000;
pub const CLONE_VFORK: c_int = 0x4000;
pub const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
pub const CLOCK_REALTIME_COARSE: c_int = 5;
pub const MFD_CLOEXEC: c_uint = 1;
pub const ESRCH: i32 = 3;
pub const EIO: i32 = 5;
pub const ENXIO: i32 = 6;
pub const ECHILD: i32 = 10;
pub const EFAULT: i32 = 14;
pub const EOPNOTSUPP: i32 = 95;

#[repr(C)]
#[derive(Default, Clone, Copy)]
pub struct Timespec {
    pub seconds: i64,
    pub nanos: i64,
}

#[repr(C)]
#[derive(Default)]
pub struct StatxTime {
    pub seconds: i64,
    pub nanos: u32,
    _reserved: i32,
}

#[repr(C)]
#[derive(Default)]
pub struct Statx {
    _mask_and_block_size: [u32; 2],
    _attributes: u64,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub mode: u16,
    _padding: u16,
    pub inode: u64,
    pub size: u64,
    pub sectors: u64,
    _attributes_mask: u64,
    _accessed_and_born: [StatxTime; 2],
    pub changed: StatxTime,
    pub modified: StatxTime,
    _represented_device: [u32; 2],
    pub device_major: u32,
    pub device_minor: u32,
    _spare: [u64; 14],
}

#[repr(C)]
#[derive(Default)]
pub struct Statvfs {
    _block_size: u64,
    pub fragment_size: u64,
    _total_and_free: [u64; 2],
    pub available: u64,
    _rest: [u64; 11],
}

#[repr(C)]
#[derive(Default)]
pub struct Siginfo {
    pub signal: c_int,
    _errno: c_int,
    pub code: c_int,
    _padding: c_int,
    pub pid: c_int,
    _uid: u32,
    pub status: c_int,
    _more_padding: c_int,
    _rest: [u64; 12],
}

#[repr(C)]
pub struct PollFd {
    pub fd: c_int,
    pub events: i16,
    pub ready: i16,
}

pub type Sigset = [u64; 16];

const _: () = assert!(size_of::<Statx>() == 256 && size_of::<Siginfo>() == 128);

unsafe extern "C" {
    pub fn syscall(number: c_long, ...) -> c_long;
    pub fn openat(dir: c_int, path: *const c_char, flags: c_int, ...) -> c_int;
    pub fn mkdirat(dir: c_int, path: *const c_char, mode: u32) -> c_int;
    pub fn mkfifoat(dir: c_int, path: *const c_char, mode: u32) -> c_int;
    pub fn symlinkat(target: *const c_char, dir: c_int, path: *const c_char) -> c_int;
    pub fn linkat(
        from: c_int,
        old: *const c_char,
        to: c_int,
        new: *const c_char,
        flags: c_int,
    ) -> c_int;
    pub fn unlinkat(dir: c_int, path: *const c_char, flags: c_int) -> c_int;
    pub fn readlinkat(dir: c_int, path: *const c_char, buffer: *mut c_char, size: usize) -> i64;
    pub fn fchownat(dir: c_int, path: *const c_char, uid: u32, gid: u32, flags: c_int) -> c_int;
    pub fn fchmodat(dir: c_int, path: *const c_char, mode: u32, flags: c_int) -> c_int;
    pub fn utimensat(
        dir: c_int,
        path: *const c_char,
        times: *const Timespec,
        flags: c_int,
    ) -> c_int;
    pub fn flistxattr(fd: c_int, list: *mut c_char, size: usize) -> i64;
    pub fn fgetxattr(fd: c_int, name: *const c_char, value: *mut c_void, size: usize) -> i64;
    pub fn fsetxattr(
        fd: c_int,
        name: *const c_char,
        value: *const c_void,
        size: usize,
        flags: c_int,
    ) -> c_int;
    pub fn fremovexattr(fd: c_int, name: *const c_char) -> c_int;
    pub fn statvfs(path: *const c_char, result: *mut Statvfs) -> c_int;
    pub fn clock_gettime(clock: c_int, time: *mut Timespec) -> c_int;
    pub fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    pub fn ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
    pub fn poll(fds: *mut PollFd, count: c_ulong, timeout: c_int) -> c_int;
    pub fn memfd_create(name: *const c_char, flags: c_uint) -> c_int;
    pub fn sigprocmask(how: c_int, set: *const Sigset, old: *mut Sigset) -> c_int;
    pub fn sigwaitinfo(set: *const Sigset, info: *mut Siginfo) -> c_int;
    pub fn waitid(kind: c_int, id: u32, info: *mut Siginfo, options: c_int) -> c_int;
    pub fn waitpid(pid: c_int, status: *mut c_int, options: c_int) -> c_int;
    pub fn clone(
        child: extern "C" fn(*mut c_void) -> c_int,
        stack: *mut c_void,
        flags: c_int,
        argument: *mut c_void,
        ...
    ) -> c_int;
    pub fn prctl(option: c_int, ...) -> c_int;
    pub fn setsockopt(
        fd: c_int,
        level: c_int,
        name: c_int,
        value: *const c_void,
        size: u32,
    ) -> c_int;
    pub fn close(fd: c_int) -> c_int;
    pub safe fn syncfs(fd: c_int) -> c_int;
    pub safe fn sync_file_range(fd: c_int, offset: i64, length: i64, flags: c_uint) -> c_int;
    pub fn dup2(from: c_int, to: c_int) -> c_int;
    pub safe fn lseek(fd: c_int, offset: i64, whence: c_int) -> i64;
    pub safe fn eventfd(initial: c_uint, flags: c_int) -> c_int;
    pub safe fn kill(pid: c_int, signal: c_int) -> c_int;
    pub fn memmem(text: *const u8, length: usize, part: *const u8, size: usize) -> *const u8;
    pub safe fn geteuid() -> u32;
    pub safe fn getpgrp() -> c_int;
    pub safe fn setsid() -> c_int;
    pub safe fn setuid(uid: u32) -> c_int;
    pub safe fn setgid(gid: u32) -> c_int;
    pub safe fn setfsuid(uid: u32) -> c_int;
    pub safe fn setfsgid(gid: u32) -> c_int;
    pub safe fn umask(mask: u32) -> u32;
    #[cfg(target_env = "gnu")]
    pub safe fn malloc_trim(keep: usize) -> c_int;
    #[cfg(target_env = "gnu")]
    pub safe fn mallopt(option: c_int, value: c_int) -> c_int;
}
