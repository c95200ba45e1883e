//! System calls on files. Most go through an open directory, so that no path is ever too long.

use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::path::Path;

use super::check;
use super::libc::{self, Statx, Timespec};
use crate::protocol::{FileKind, Time};

/// Flags for opening a path that might be a FIFO or a terminal.
pub const OPEN_CAREFULLY: i32 = libc::O_NONBLOCK | libc::O_NOCTTY;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Stat {
    pub inode: u64,
    pub size: u64,
    pub allocated: u64,
    pub modified: Time,
    pub changed: Time,
    pub device: u32,
    pub links: u32,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

impl Stat {
    pub fn kind(&self) -> FileKind {
        FileKind::of_mode(self.mode)
    }
}

/// An open directory. Its calls take one name, and only `set_mode` follows a symlink.
pub struct Dir(File);

impl Dir {
    pub fn open(path: &CStr) -> io::Result<Self> {
        open_at(libc::AT_FDCWD, path, libc::O_DIRECTORY).map(Self)
    }

    /// Opens an absolute path of any length, through no symlink.
    pub fn reach(path: &Path) -> io::Result<Self> {
        path.iter().skip(1).try_fold(Self::open(c"/")?, |dir, part| dir.child(&c_path(part)?))
    }

    pub fn file(&self) -> &File {
        &self.0
    }

    fn fd(&self) -> i32 {
        self.0.as_raw_fd()
    }

    pub fn child(&self, name: &CStr) -> io::Result<Self> {
        open_at(self.fd(), name, libc::O_DIRECTORY).map(Self)
    }

    pub fn open_file(&self, name: &CStr) -> io::Result<File> {
        open_at(self.fd(), name, OPEN_CAREFULLY)
    }

    pub fn create_file(&self, name: &CStr) -> io::Result<File> {
        open_at(self.fd(), name, libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL)
    }

    /// The entries, sorted. A `Dir` can be listed once.
    pub fn names(&self) -> io::Result<Vec<CString>> {
        self.names_of(|_| true)
    }

    /// Those of the entries that may be directories.
    pub fn folder_names(&self) -> io::Result<Vec<CString>> {
        const UNKNOWN: u8 = 0;
        const DIRECTORY: u8 = 4;
        self.names_of(|kind| matches!(kind, UNKNOWN | DIRECTORY))
    }

    fn names_of(&self, is_wanted: impl Fn(u8) -> bool) -> io::Result<Vec<CString>> {
        const NAME_OFFSET: usize = 19;
        let mut names = Vec::new();
        let mut buffer = vec![0u8; 16 * 1024];
        loop {
            // SAFETY: the kernel writes at most `buffer.len()` bytes to `buffer`.
            let filled = check(unsafe {
                libc::syscall(libc::SYS_GETDENTS64, self.fd(), buffer.as_mut_ptr(), buffer.len())
            })?;
            if filled == 0 {
                names.sort_unstable();
                return Ok(names);
            }
            let mut records = &buffer[..filled as usize];
            while !records.is_empty() {
                let length = usize::from(u16::from_ne_bytes([records[16], records[17]]));
                let name = CStr::from_bytes_until_nul(&records[NAME_OFFSET..length]);
                let name = name.map_err(io::Error::other)?;
                if name != c"." && name != c".." && is_wanted(records[NAME_OFFSET - 1]) {
                    names.push(name.to_owned());
                }
                records = &records[length..];
            }
        }
    }

    pub fn stat(&self, name: &CStr) -> io::Result<Stat> {
        self.stat_with(name, 0)
    }

    /// Like [`Self::stat`], but asks a FUSE server instead of the kernel's cache of it.
    pub fn stat_uncached(&self, name: &CStr) -> io::Result<Stat> {
        self.stat_with(name, libc::AT_STATX_FORCE_SYNC)
    }

    fn stat_with(&self, name: &CStr, flags: i32) -> io::Result<Stat> {
        let mut raw = Statx::default();
        let flags = flags | libc::AT_SYMLINK_NOFOLLOW;
        // SAFETY: `name` is a C string, and `raw` has the layout that the kernel fills.
        check(unsafe {
            libc::syscall(
                libc::SYS_STATX,
                self.fd(),
                name.as_ptr(),
                flags,
                libc::STATX_BASIC_STATS,
                &raw mut raw,
            )
        })?;
        Ok(Stat {
            inode: raw.inode,
            size: raw.size,
            allocated: raw.sectors.saturating_mul(512),
            modified: Time { seconds: raw.modified.seconds, nanos: raw.modified.nanos },
            changed: Time { seconds: raw.changed.seconds, nanos: raw.changed.nanos },
            device: raw.device_major << 20 | raw.device_minor,
            links: raw.links,
            mode: raw.mode.into(),
            uid: raw.uid,
            gid: raw.gid,
        })
    }

    pub fn read_link(&self, name: &CStr) -> io::Result<Vec<u8>> {
        let mut target = vec![0u8; 4096];
        // SAFETY: `name` is a C string, and the kernel writes at most `target.len()` bytes.
        let length = check(unsafe {
            libc::readlinkat(self.fd(), name.as_ptr(), target.as_mut_ptr().cast(), target.len())
        })?;
        target.truncate(length as usize);
        Ok(target)
    }

    pub fn make_dir(&self, name: &CStr) -> io::Result<()> {
        // SAFETY: `name` is a C string.
        check(unsafe { libc::mkdirat(self.fd(), name.as_ptr(), 0o700) }).map(drop)
    }

    pub fn make_fifo(&self, name: &CStr) -> io::Result<()> {
        // SAFETY: `name` is a C string.
        check(unsafe { libc::mkfifoat(self.fd(), name.as_ptr(), 0o600) }).map(drop)
    }

    pub fn make_symlink(&self, name: &CStr, target: &CStr) -> io::Result<()> {
        // SAFETY: both are C strings.
        check(unsafe { libc::symlinkat(target.as_ptr(), self.fd(), name.as_ptr()) }).map(drop)
    }

    pub fn make_hard_link(&self, name: &CStr, from: &Dir, existing: &CStr) -> io::Result<()> {
        // SAFETY: both are C strings.
        check(unsafe { libc::linkat(from.fd(), existing.as_ptr(), self.fd(), name.as_ptr(), 0) })
            .map(drop)
    }

    pub fn remove(&self, name: &CStr, kind: FileKind) -> io::Result<()> {
        let flags = if kind == FileKind::Directory { libc::AT_REMOVEDIR } else { 0 };
        // SAFETY: `name` is a C string.
        check(unsafe { libc::unlinkat(self.fd(), name.as_ptr(), flags) }).map(drop)
    }

    pub fn set_owner(&self, name: &CStr, uid: u32, gid: u32) -> io::Result<()> {
        // SAFETY: `name` is a C string.
        check(unsafe {
            libc::fchownat(self.fd(), name.as_ptr(), uid, gid, libc::AT_SYMLINK_NOFOLLOW)
        })
        .map(drop)
    }

    pub fn set_mode(&self, name: &CStr, mode: u32) -> io::Result<()> {
        // SAFETY: `name` is a C string.
        check(unsafe { libc::fchmodat(self.fd(), name.as_ptr(), mode, 0) }).map(drop)
    }

    pub fn set_modified(&self, name: &CStr, time: Time) -> io::Result<()> {
        set_modified_at(self.fd(), name, time)
    }
}

fn open_at(dir: i32, name: &CStr, flags: i32) -> io::Result<File> {
    let flags = flags | libc::O_NOFOLLOW | libc::O_CLOEXEC;
    // SAFETY: `name` is a C string.
    let fd = check(unsafe { libc::openat(dir, name.as_ptr(), flags, 0o600) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(fd) })
}

pub fn c_path(path: impl AsRef<OsStr>) -> io::Result<CString> {
    Ok(CString::new(path.as_ref().as_encoded_bytes())?)
}

pub fn make_fifo(path: &Path) -> io::Result<()> {
    let path = c_path(path)?;
    // SAFETY: `path` is a C string.
    check(unsafe { libc::mkfifoat(libc::AT_FDCWD, path.as_ptr(), 0o600) }).map(drop)
}

pub fn set_modified(path: &Path, time: Time) -> io::Result<()> {
    set_modified_at(libc::AT_FDCWD, &c_path(path)?, time)
}

fn set_modified_at(dir: i32, name: &CStr, time: Time) -> io::Result<()> {
    let times = [
        Timespec { seconds: 0, nanos: libc::UTIME_OMIT },
        Timespec { seconds: time.seconds, nanos: time.nanos.into() },
    ];
    // SAFETY: `name` is a C string, and `times` has the two entries that the call reads.
    check(unsafe { libc::utimensat(dir, name.as_ptr(), times.as_ptr(), libc::AT_SYMLINK_NOFOLLOW) })
        .map(drop)
}

/// The first stretch of data at or after `offset`, if there is one.
pub fn next_data(file: &File, offset: u64) -> io::Result<Option<std::ops::Range<u64>>> {
    match check(libc::lseek(file.as_raw_fd(), offset as i64, libc::SEEK_DATA)) {
        Ok(start) => {
            let end = check(libc::lseek(file.as_raw_fd(), start, libc::SEEK_HOLE))?;
            Ok(Some(start as u64..end as u64))
        }
        Err(error) if error.raw_os_error() == Some(libc::ENXIO) => Ok(None),
        // gVisor's own filesystems cannot say.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(Some(offset..u64::MAX)),
        Err(error) => Err(error),
    }
}

/// FUSE writes back on close, so that is where it reports a full disk.
pub fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor was the file's own, and nothing uses it again.
    check(unsafe { libc::close(file.into_raw_fd()) }).map(drop)
}

/// Starts writing a file to the disk, without waiting. A filesystem that cannot will do so later.
pub fn start_writeback(file: &File) {
    libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE);
}

pub fn sync_filesystem(file: &File) -> io::Result<()> {
    check(libc::syncfs(file.as_raw_fd())).map(drop)
}

pub fn free_space(path: &CStr) -> io::Result<u64> {
    let mut raw = libc::Statvfs::default();
    // SAFETY: `path` is a C string, and `raw` is at least as large as the C struct.
    check(unsafe { libc::statvfs(path.as_ptr(), &raw mut raw) })?;
    Ok(raw.available.saturating_mul(raw.fragment_size))
}

/// The clock that stamps files. Whatever changes from now on gets this time or a later one.
pub fn file_clock() -> io::Result<Time> {
    let mut now = Timespec::default();
    // SAFETY: `now` is a timespec.
    check(unsafe { libc::clock_gettime(libc::CLOCK_REALTIME_COARSE, &raw mut now) })?;
    Ok(Time { seconds: now.seconds, nanos: now.nanos as u32 })
}

pub fn memory_file() -> io::Result<File> {
    // SAFETY: the name is a C string.
    let fd = check(unsafe { libc::memfd_create(c"script".as_ptr(), libc::MFD_CLOEXEC) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(fd) })
}

/// Makes this thread's file calls those of another user. Other threads are not affected.
pub fn use_file_identity(uid: u32, gid: u32, groups: &[u32]) -> io::Result<()> {
    if libc::setfsuid(u32::MAX) < 0 {
        // gVisor lacks that call, so the thread's effective ids stand in for it.
        super::set_thread_id(libc::SYS_SETRESUID, 0)?;
        super::set_thread_groups(groups)?;
        super::set_thread_id(libc::SYS_SETRESGID, gid)?;
        return super::set_thread_id(libc::SYS_SETRESUID, uid);
    }
    super::set_thread_groups(groups)?;
    libc::setfsgid(gid);
    libc::setfsuid(uid);
    // These calls report no errors, but each gives the value that was in force.
    if libc::setfsgid(gid) as u32 == gid && libc::setfsuid(uid) as u32 == uid {
        Ok(())
    } else {
        Err(io::ErrorKind::PermissionDenied.into())
    }
}

pub fn set_umask(mask: u32) {
    libc::umask(mask);
}
