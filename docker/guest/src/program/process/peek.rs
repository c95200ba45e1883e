//! Reads a file that the sandbox's own processes control.

use std::fs::{self, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;

use crate::program::sys;

/// At most `limit` bytes, as text. It is empty for what is missing, unreadable or no plain file.
pub fn peek(path: &str, limit: u64) -> String {
    let mut bytes = Vec::new();
    let mut read = || {
        fs::metadata(path)?.is_file().then_some(()).ok_or(io::ErrorKind::InvalidInput)?;
        let file = OpenOptions::new().read(true).custom_flags(sys::OPEN_CAREFULLY).open(path)?;
        file.take(limit).read_to_end(&mut bytes)
    };
    read().map_or_else(|_| String::new(), |_| String::from_utf8_lossy(&bytes).into_owned())
}
