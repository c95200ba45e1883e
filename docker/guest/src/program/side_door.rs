//! A second way in, for when the container's own output is blocked.
//!
//! The engine copies output to every attachment, so one that never reads stalls them all. Killing
//! the container does not help: the engine then waits on that same attachment, with the container
//! locked. So the host has the engine run this program a second time, as a doorman. The guest takes
//! the doorman's streams for its own and starts afresh, still as PID 1 and with every file in place.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::LazyLock;

use super::{process, sys};
use crate::protocol::GUEST_PATH;

const VARIABLE: &str = "HOLDOVER_DOORMAN";

/// The process whose streams the guest is using. It must live, or the engine would close them.
pub fn doorman() -> Option<i32> {
    static DOORMAN: LazyLock<Option<i32>> =
        LazyLock::new(|| std::env::var(VARIABLE).ok()?.parse().ok());
    *DOORMAN
}

/// The doorman's whole job.
pub fn knock() -> io::Result<()> {
    sys::signal(1, sys::SIGUSR1)?;
    wait_for_ever()
}

pub fn wait_for_ever() -> ! {
    loop {
        std::thread::park();
    }
}

/// Returns only if the knock was not a doorman's, or the door would not open.
pub fn answer(pid: i32) -> io::Result<()> {
    // Only the engine can start a process whose parent is outside the container.
    if !process::was_started_from_outside(pid).map_err(|fault| io::Error::other(fault.message))? {
        return Ok(());
    }
    let input = File::open(format!("/proc/{pid}/fd/0"))?;
    let output = OpenOptions::new().write(true).open(format!("/proc/{pid}/fd/1"))?;
    Err(Command::new(GUEST_PATH)
        .env(VARIABLE, pid.to_string())
        .stdin(input)
        .stdout(output)
        .stderr(std::process::Stdio::null())
        .exec())
}
