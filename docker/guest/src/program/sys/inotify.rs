//! Hears of changes to files.

use std::ffi::{CStr, CString, c_char, c_int};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};

use super::{Dir, c_path, check, libc};

/// The kinds of event, as bits.
pub mod events {
    pub const MODIFY: u32 = 0x2;
    pub const ATTRIB: u32 = 0x4;
    pub const CLOSE_WRITE: u32 = 0x8;
    pub const MOVED_FROM: u32 = 0x40;
    pub const MOVED_TO: u32 = 0x80;
    pub const CREATE: u32 = 0x100;
    pub const DELETE: u32 = 0x200;
    pub const MOVE_SELF: u32 = 0x800;
    /// Events have been lost.
    pub const OVERFLOW: u32 = 0x4000;
    /// The watch has ended.
    pub const IGNORED: u32 = 0x8000;
    pub const IS_DIRECTORY: u32 = 0x4000_0000;
    pub const CHANGES: u32 = MODIFY | ATTRIB | MOVED_FROM | MOVED_TO | CREATE | DELETE;
}

const IN_DONT_FOLLOW: u32 = 0x0200_0000;
const IN_ONESHOT: u32 = 0x8000_0000;

/// The size of an event before its name.
const HEADER: usize = 16;

const READ_SIZE: usize = 16 * 1024;

unsafe extern "C" {
    safe fn inotify_init1(flags: c_int) -> c_int;
    fn inotify_add_watch(fd: c_int, path: *const c_char, mask: u32) -> c_int;
    safe fn inotify_rm_watch(fd: c_int, watch: c_int) -> c_int;
}

pub struct Inotify(File);

pub struct Event {
    pub watch: i32,
    mask: u32,
    /// The same in the two halves of a move.
    pub cookie: u32,
    /// Empty if it is about what is watched.
    pub name: CString,
}

impl Event {
    pub fn is(&self, any: u32) -> bool {
        self.mask & any != 0
    }
}

impl Inotify {
    /// One that counts against the quota of `uid`, if this thread can become that user for a moment.
    /// The thread must not have another file identity than root's.
    pub fn new(uid: u32) -> io::Result<Self> {
        let is_other =
            super::own_uid() == 0 && super::set_thread_id(libc::SYS_SETRESUID, uid).is_ok();
        let fd = check(inotify_init1(libc::O_NONBLOCK | libc::O_CLOEXEC));
        // SAFETY: the descriptor is new, and nothing else owns it.
        let inotify = fd.map(|fd| Self(unsafe { File::from_raw_fd(fd) }));
        if is_other { super::set_thread_id(libc::SYS_SETRESUID, 0).and(inotify) } else { inotify }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    fn add(&self, path: &CStr, mask: u32) -> io::Result<i32> {
        // SAFETY: `path` is a C string.
        check(unsafe { inotify_add_watch(self.0.as_raw_fd(), path.as_ptr(), mask) })
    }

    /// Watches a file until its next writer closes it, and gives the watch's number.
    pub fn watch_once(&self, path: &CStr) -> io::Result<i32> {
        self.add(path, events::CLOSE_WRITE | IN_DONT_FOLLOW | IN_ONESHOT)
    }

    /// Gives the watch's number, which is the old one if the directory was watched already.
    pub fn watch(&self, dir: &Dir, events: u32) -> io::Result<i32> {
        self.add(&c_path(format!("/proc/self/fd/{}", dir.file().as_raw_fd()))?, events)
    }

    /// One that has ended already is no error.
    pub fn unwatch(&self, watch: i32) {
        inotify_rm_watch(self.0.as_raw_fd(), watch);
    }

    /// Drops the events that wait, if they have more than `limit` bytes. Says whether it did.
    pub fn discard_over(&self, limit: usize) -> io::Result<bool> {
        let waiting = super::bytes_waiting(&self.0)?;
        if waiting > limit {
            let (mut buffer, mut dropped) = ([0; READ_SIZE], 0);
            while dropped < waiting {
                dropped += (&self.0).read(&mut buffer)?;
            }
        }
        Ok(waiting > limit)
    }

    /// Some of the events that wait, if there are any.
    pub fn read(&self) -> io::Result<Option<Vec<Event>>> {
        let (mut buffer, mut events) = ([0; READ_SIZE], Vec::new());
        let mut rest = match (&self.0).read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            read => &buffer[..read?],
        };
        while let Some((header, after)) = rest.split_first_chunk::<HEADER>() {
            let [watch, mask, cookie, length] =
                std::array::from_fn(|field| u32::from_ne_bytes(header.as_chunks().0[field]));
            let name;
            (name, rest) = after.split_at_checked(length as usize).ok_or(ErrorKind::InvalidData)?;
            let name = CStr::from_bytes_until_nul(name).unwrap_or_default().to_owned();
            events.push(Event { watch: watch as i32, mask, cookie, name });
        }
        Ok(Some(events))
    }
}
