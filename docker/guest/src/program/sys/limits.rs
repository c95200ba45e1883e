//! A process's limits on the size of its files and on its descriptors.

use std::ffi::c_int;
use std::io;

use super::check;

const RLIMIT_FSIZE: c_int = 1;
const RLIMIT_NOFILE: c_int = 7;

/// With more, programs that close every possible descriptor take minutes to start.
const ENOUGH_DESCRIPTORS: u64 = 1 << 20;

unsafe extern "C" {
    fn getrlimit(resource: c_int, soft_and_hard: *mut [u64; 2]) -> c_int;
    fn setrlimit(resource: c_int, soft_and_hard: *const [u64; 2]) -> c_int;
}

fn set_limit(resource: c_int, soft_and_hard: [u64; 2]) -> io::Result<()> {
    // SAFETY: an `rlimit` is two 64-bit numbers, and the call only reads them.
    check(unsafe { setrlimit(resource, &soft_and_hard) }).map(drop)
}

/// Limits this process and its children, which cannot raise it again. It is safe after a fork.
pub fn limit_file_size(bytes: u64) -> io::Result<()> {
    set_limit(RLIMIT_FSIZE, [bytes; 2])
}

/// Some engines start a container with only 1,024 descriptors, and let it ask for more.
pub fn raise_descriptor_limit() -> io::Result<()> {
    let mut limit = [0; 2];
    // SAFETY: an `rlimit` is two 64-bit numbers, which the call fills in.
    check(unsafe { getrlimit(RLIMIT_NOFILE, &mut limit) })?;
    let [soft, hard] = limit;
    let wanted = hard.min(ENOUGH_DESCRIPTORS);
    if soft < wanted { set_limit(RLIMIT_NOFILE, [wanted, hard]) } else { Ok(()) }
}
