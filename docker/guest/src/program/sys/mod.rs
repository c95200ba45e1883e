//! Safe wrappers for the system calls that `std` lacks. All of Holdover's `unsafe` is in here.
#![allow(unsafe_code)]

mod fs;
mod handover;
mod inotify;
mod libc;
mod limits;
mod process;
mod terminal;
mod xattr;

pub use fs::*;
pub use handover::*;
pub use inotify::*;
pub use limits::*;
pub use process::*;
pub use terminal::*;
pub use xattr::*;

use std::io;

fn check<T: Copy + Into<i64>>(result: T) -> io::Result<T> {
    if result.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Where `part` first is in `text`, in linear time. `std` has this only for UTF-8.
pub fn find(text: &[u8], part: &[u8]) -> Option<usize> {
    // SAFETY: each pointer comes with its slice's length, and nothing is written.
    let found = unsafe { libc::memmem(text.as_ptr(), text.len(), part.as_ptr(), part.len()) };
    (!found.is_null()).then(|| found.addr() - text.as_ptr().addr())
}
