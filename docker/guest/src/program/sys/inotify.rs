//! Hears of files that are closed after being opened for writing.

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsRawFd, FromRawFd};

use super::{check, libc};

const IN_CLOSE_WRITE: u32 = 8;
const IN_DONT_FOLLOW: u32 = 0x0200_0000;
const IN_ONESHOT: u32 = 0x8000_0000;

/// The size of an event of a file's own watch, which has no name.
const EVENT: usize = 16;

unsafe extern "C" {
    safe fn inotify_init1(flags: c_int) -> c_int;
    fn inotify_add_watch(fd: c_int, path: *const c_char, mask: u32) -> c_int;
}

pub struct Inotify(File);

impl Inotify {
    /// Stands for a watch's number when events have been lost.
    pub const OVERFLOW: i32 = -1;

    pub fn new() -> io::Result<Self> {
        let fd = check(inotify_init1(libc::O_NONBLOCK | libc::O_CLOEXEC))?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self(unsafe { File::from_raw_fd(fd) }))
    }

    /// Watches a file until its next writer closes it, and gives the watch's number.
    pub fn watch_once(&self, path: &CStr) -> io::Result<i32> {
        let mask = IN_CLOSE_WRITE | IN_DONT_FOLLOW | IN_ONESHOT;
        // SAFETY: `path` is a C string.
        check(unsafe { inotify_add_watch(self.0.as_raw_fd(), path.as_ptr(), mask) })
    }

    /// The watches that have ended since the last call.
    pub fn ended(&self) -> io::Result<Vec<i32>> {
        let (mut watches, mut buffer) = (Vec::new(), [0; 256 * EVENT]);
        loop {
            let length = match (&self.0).read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(watches),
                read => read?,
            };
            let events = buffer[..length].as_chunks::<EVENT>().0.iter();
            watches.extend(events.map(|&[a, b, c, d, ..]| i32::from_ne_bytes([a, b, c, d])));
        }
    }
}
