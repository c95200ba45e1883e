//! Holds every process still while files are captured.

use std::collections::HashSet;
use std::time::Duration;

use super::kill::retry_for;
use super::table::{self, Process};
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
    /// Stops every process with one signal. The families that `is_root` picks are thawed later.
    pub fn at_once(is_root: impl Fn(&Process) -> bool + Copy) -> Result<Self> {
        let mut paused = HashSet::new();
        for process in table::processes()? {
            if process.is_stopped()? {
                paused.insert(process.pid);
            }
        }
        sys::signal(-1, SIGSTOP).context("freezing processes")?;
        let mut stopped = match table::processes() {
            Ok(all) => table::parents_first(&all, is_root),
            Err(fault) => {
                return sys::signal(-1, SIGCONT).context("thawing processes").and(Err(fault));
            }
        };
        stopped.retain(|pid| !paused.contains(pid));
        Ok(Self { stopped, any: true })
    }

    /// A parent is stopped before its children and continued after them, so that no shell ever
    /// sees a child stop and takes it for a suspended job.
    pub fn everything() -> Result<Self> {
        let mut frozen = Self { stopped: Vec::new(), any: false };
        let mut signalled = HashSet::new();
        // A process may finish a fork as it stops, so it takes a second look to be sure.
        let mut was_still = false;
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
            Ok(std::mem::replace(&mut was_still, running.is_empty()) && running.is_empty()
                || !frozen.any)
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
