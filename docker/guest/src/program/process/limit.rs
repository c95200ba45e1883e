//! Limits a pod's processes, since Kubernetes lets only a node's own settings do that.
//!
//! Nothing in a pod can make a fork fail. So the command that has the most is killed instead.

use std::collections::HashMap;
use std::time::Duration;
use std::{io, thread};

use super::kill::kill_all_but;
use super::launch::Family;
use super::table::{self, Process};
use crate::program::fault::Result;
use crate::program::{Guest, cgroup, warn};

/// A core makes a few hundred processes in this time.
const INTERVAL: Duration = Duration::from_millis(50);

pub fn watch(guest: &Guest, limit: u64) -> io::Result<()> {
    let mut was_over = false;
    loop {
        thread::sleep(INTERVAL);
        match check(guest, limit, was_over) {
            Ok(is_over) => was_over = is_over,
            Err(fault) => warn(format_args!("limiting processes: {}", fault.message)),
        }
    }
}

/// Says whether there were too many.
fn check(guest: &Guest, limit: u64, was_over: bool) -> Result<bool> {
    let counted = || Ok(table::processes()?.iter().map(|process| u64::from(process.threads)).sum());
    if cgroup::process_count().map_or_else(counted, Ok)? <= limit {
        return Ok(false);
    }
    warn(format_args!(
        "the sandbox went past its {limit} processes, so some are killed; raise `pids`"
    ));
    match busiest_supervisor(&table::processes()?).filter(|_| !was_over) {
        Some(supervisor) => Family { supervisor, leader: 0 }.kill()?,
        None => {
            let _no_new_commands = guest.still();
            kill_all_but(&[])?
        }
    }
    Ok(true)
}

fn busiest_supervisor(all: &[Process]) -> Option<i32> {
    let by_pid: HashMap<_, _> = all.iter().map(|process| (process.pid, process)).collect();
    let (mut supervisors, mut threads) = (HashMap::new(), HashMap::<i32, u32>::new());
    for pid in table::parents_first(all, |process| process.parent <= 1) {
        let supervisor = *supervisors.get(&by_pid[&pid].parent).unwrap_or(&pid);
        supervisors.insert(pid, supervisor);
        *threads.entry(supervisor).or_default() += by_pid[&pid].threads;
    }
    threads.into_iter().max_by_key(|(_, threads)| *threads).map(|(supervisor, _)| supervisor)
}
