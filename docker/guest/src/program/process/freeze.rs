//! Holds every process still while files are captured.

use std::collections::HashSet;
use std::time::Duration;

use super::kill::retry_for;
use super::table;
use crate::program::fault::{Context, Result};
use crate::program::sys::{self, SIGCONT, SIGSTOP};
use crate::protocol::{Fault, FaultKind};

const FREEZE_TIMEOUT: Duration = Duration::from_secs(20);

/// The processes that the guest stopped, parents first. Dropping it lets them run again.
pub struct Frozen {
    stopped: Vec<i32>,
    /// Whether there were any processes, those that the user had stopped included.
    pub any: bool,
}

impl Frozen {
    /// A parent is stopped before its children and continued after them, so that no shell ever
    /// sees a child stop and takes it for a suspended job.
    pub fn everything() -> Result<Self> {
        let mut frozen = Self { stopped: Vec::new(), any: false };
        let mut signalled = HashSet::new();
        let all_stopped = retry_for(FREEZE_TIMEOUT, || {
            let mut running = Vec::new();
            for process in table::processes()? {
                frozen.any = true;
                if !process.is_stopped()? {
                    running.push(process);
                }
            }
            let pids: HashSet<i32> = running.iter().map(|process| process.pid).collect();
            for process in running.iter().filter(|process| !pids.contains(&process.parent)) {
                if signalled.insert(process.pid) {
                    frozen.stopped.push(process.pid);
                }
                sys::signal(process.pid, SIGSTOP).context("freezing a process")?;
            }
            Ok(running.is_empty())
        })?;
        if all_stopped {
            Ok(frozen)
        } else {
            Err(Fault::new(FaultKind::Other, "a process would not pause for the snapshot"))
        }
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        for pid in self.stopped.iter().rev() {
            if let Err(error) = sys::signal(*pid, SIGCONT) {
                eprintln!("holdover guest: thawing process {pid}: {error}");
            }
        }
    }
}
