//! Ends processes, and checks that they have ended.

use std::collections::HashSet;
use std::thread;
use std::time::{Duration, Instant};

use super::freeze::{Frozen, thaw};
use super::table::{self, Process};
use crate::program::fault::{Context, Result};
use crate::program::sys::{self, SIGKILL, SIGSTOP, SIGTERM};
use crate::program::{Guest, borrowed};
use crate::protocol::{Fault, FaultKind};

const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// Kills everything but the families of `supervisors`.
pub fn kill_all_but(supervisors: &[i32]) -> Result<()> {
    if supervisors.is_empty() && !borrowed::is_borrowed() {
        // No fork can outrun a signal to everything. It is SIGSTOP, since the connector must live.
        return require_gone(retry_for(KILL_TIMEOUT, || {
            sys::signal(-1, SIGSTOP).context("freezing processes")?;
            crate::program::init::reap().context("reaping processes")?;
            // A child is listed before its parent can go, so one empty listing is proof.
            let left = table::all_ids()?;
            left.iter()
                .try_for_each(|pid| sys::signal(*pid, SIGKILL))
                .context("killing a process")?;
            Ok(left.into_iter().all(table::awaits_the_engine))
        })?);
    }
    let is_supervisor = |process: &Process| supervisors.contains(&process.pid);
    let _frozen = (!borrowed::is_borrowed()).then(|| Frozen::at_once(is_supervisor)).transpose()?;
    kill(|all| {
        let spared = table::families(all, is_supervisor);
        all.iter().map(|process| process.pid).filter(|pid| !spared.contains(pid)).collect()
    })
}

/// Sends everything SIGTERM, and kills what is left after `grace`. There is no grace for processes
/// that may not run.
pub fn end_all(guest: &Guest, grace: Duration) -> Result<()> {
    if !guest.tenure.has_lapsed() {
        terminate(grace, |all| all.iter().map(|process| process.pid).collect())?;
    }
    kill_all_but(&[])
}

/// Sends SIGTERM to what `choose` picks, and waits at most `grace` for it to end.
pub fn terminate(grace: Duration, choose: impl Fn(&[Process]) -> HashSet<i32>) -> Result<()> {
    let all = table::processes()?;
    let chosen = choose(&all);
    // Parents first: a shell whose child died first would exit without running its trap.
    let pids: HashSet<i32> = all.iter().map(|process| process.pid).collect();
    let is_top = |process: &Process| !pids.contains(&process.parent);
    for pid in table::parents_first(&all, is_top).into_iter().filter(|pid| chosen.contains(pid)) {
        sys::signal(pid, SIGTERM).and_then(|()| thaw(pid)).context("signalling a process")?;
    }
    retry_for(grace, || Ok(choose(&table::processes()?).is_empty())).map(drop)
}

/// Kills what `choose` picks, until it picks nothing.
pub fn kill(choose: impl Fn(&[Process]) -> HashSet<i32>) -> Result<()> {
    // Reading /proc is no snapshot: a process can fork and exit in between. So one clean look
    // proves nothing unless the process table was empty, and two are asked for.
    let mut clean_looks = 0;
    let all_gone = retry_for(KILL_TIMEOUT, || {
        let all = table::processes()?;
        let victims = choose(&all);
        let (doomed, spared): (Vec<&Process>, Vec<&Process>) =
            all.iter().partition(|p| victims.contains(&p.pid));
        let mut groups: HashSet<i32> = doomed
            .iter()
            .map(|process| process.group)
            .filter(|group| *group > 1 && *group as u32 != std::process::id())
            .collect();
        groups.retain(|group| spared.iter().all(|process| process.group != *group));
        // A group dies at once, which is what ends a fork bomb.
        for target in groups.iter().map(|group| -group).chain(victims.iter().copied()) {
            sys::signal(target, SIGKILL).context("killing a process")?;
        }
        clean_looks = if victims.is_empty() { clean_looks + 1 } else { 0 };
        Ok(all.is_empty() || clean_looks == 2)
    })?;
    require_gone(all_gone)
}

fn require_gone(all_gone: bool) -> Result<()> {
    if all_gone {
        Ok(())
    } else {
        Err(Fault::new(
            FaultKind::Other,
            format!("processes were still alive {KILL_TIMEOUT:?} after SIGKILL"),
        ))
    }
}

/// Calls `done` until it is true or `timeout` has passed, and says which.
pub fn retry_for(timeout: Duration, mut done: impl FnMut() -> Result<bool>) -> Result<bool> {
    let started = Instant::now();
    let mut pause = Duration::from_micros(50);
    while !done()? {
        if started.elapsed() >= timeout {
            return Ok(false);
        }
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(10));
    }
    Ok(true)
}
