//! Freezes every process during a capture, or during a standstill, which lasts while the host
//! cannot be sure that it owns the scope.

use std::collections::HashSet;
use std::io;
use std::sync::Mutex;
use std::time::Duration;

use super::kill::retry_for;
use super::table::{self, Process};
use crate::program::fault::{Context, Result};
use crate::program::lock;
use crate::program::sys::{self, SIGCONT, SIGSTOP};
use crate::protocol::{Fault, FaultKind};

const FREEZE_TIMEOUT: Duration = Duration::from_secs(20);

/// During a standstill, the processes that are to run again when it ends, children first.
static STANDSTILL: Mutex<Option<Vec<i32>>> = Mutex::new(None);

/// Freezes every process, and keeps the guest from thawing any until [`end_standstill`].
pub fn begin_standstill() -> Result<()> {
    lock(&STANDSTILL).get_or_insert_default();
    uphold_standstill()
}

/// Freezes a process that was being started as a standstill began.
pub fn uphold_standstill() -> Result<()> {
    if lock(&STANDSTILL).is_none() {
        return Ok(());
    }
    Frozen::at_once(|process| process.parent <= 1).map(drop)
}

pub fn end_standstill() -> io::Result<()> {
    let mut standstill = lock(&STANDSTILL);
    standstill.take().into_iter().flatten().try_for_each(|pid| sys::signal(pid, SIGCONT))
}

/// Lets a stopped process run, now or at the end of the standstill.
pub fn thaw(pid: i32) -> io::Result<()> {
    match &mut *lock(&STANDSTILL) {
        Some(deferred) => deferred.push(pid),
        None => sys::signal(pid, SIGCONT)?,
    }
    Ok(())
}

/// The processes that the guest stopped, parents first. Dropping it lets them run again.
pub struct Frozen {
    stopped: Vec<i32>,
    /// Whether there were any processes, those that the user had stopped included.
    pub any: bool,
}

impl Frozen {
    pub fn count(&self) -> usize {
        self.stopped.len()
    }

    /// Stops every process with one signal. The families that `is_root` picks are thawed later.
    pub fn at_once(is_root: impl Fn(&Process) -> bool + Copy) -> Result<Self> {
        // A process that was thawed meanwhile would be taken for one that the user had stopped.
        let no_thaws = lock(&STANDSTILL);
        let mut paused = HashSet::new();
        for process in table::processes()? {
            if process.is_stopped()? {
                paused.insert(process.pid);
            }
        }
        sys::signal(-1, SIGSTOP).context("freezing processes")?;
        drop(no_thaws);
        let mut stopped = match table::processes() {
            Ok(all) => table::parents_first(&all, is_root),
            Err(fault) => {
                return thaw(-1).context("thawing processes").and(Err(fault));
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
            if let Err(error) = thaw(*pid) {
                crate::program::warn(format_args!("thawing process {pid}: {error}"));
            }
        }
    }
}
