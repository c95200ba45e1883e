//! Safe wrappers for the system calls that `std` lacks. All of Holdover's `unsafe` is in here.
#![allow(unsafe_code)]

mod fs;
mod libc;
mod process;

pub use fs::*;
pub use process::*;

use std::io;

fn check<T: Copy + Into<i64>>(result: T) -> io::Result<T> {
    if result.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
