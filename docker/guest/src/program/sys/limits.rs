//! The limit on the size of the files that a process writes.

use std::ffi::c_int;
use std::io;

use super::check;

const RLIMIT_FSIZE: c_int = 1;

unsafe extern "C" {
    fn setrlimit(resource: c_int, soft_and_hard: *const [u64; 2]) -> c_int;
}

/// Limits this process and its children, which cannot raise it again. It is safe after a fork.
pub fn limit_file_size(bytes: u64) -> io::Result<()> {
    // SAFETY: an `rlimit` is two 64-bit numbers, and the call only reads them.
    check(unsafe { setrlimit(RLIMIT_FSIZE, &[bytes; 2]) }).map(drop)
}
