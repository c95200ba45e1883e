//! Ends the processes of a child hold.
//!
//! Each of its commands' supervisors takes the child's number as its name. So `/proc` says which
//! processes are the child's, and no remembered process id can go stale.

use std::collections::HashSet;
use std::sync::Mutex;

use super::kill::kill;
use super::launch::Family;
use super::table::Process;
use crate::program::fault::{Result, cancelled};
use crate::program::{Guest, lock};

const PREFIX: &str = "child-";

pub fn supervisor_name(child: u32) -> String {
    format!("{PREFIX}{child:x}")
}

/// The child whose supervisors have this name.
pub fn child_named(name: &[u8]) -> Option<u32> {
    u32::from_str_radix(str::from_utf8(name).ok()?.strip_prefix(PREFIX)?, 16).ok()
}

/// The children of the current lease that have ended.
#[derive(Default)]
pub struct EndedChildren(Mutex<HashSet<u32>>);

impl EndedChildren {
    /// Refuses a command that was on its way when its child ended.
    pub fn check(&self, child: Option<u32>) -> Result<()> {
        if child.is_some_and(|child| lock(&self.0).contains(&child)) {
            Err(cancelled())
        } else {
            Ok(())
        }
    }

    pub fn forget(&self) {
        *lock(&self.0) = HashSet::new();
    }
}

pub fn end_child(guest: &Guest, child: u32) -> Result<()> {
    // This waits for the commands that are starting, whose supervisors then have their names.
    let none_starts = guest.still();
    lock(&guest.ended_children.0).insert(child);
    drop(none_starts);
    let is_supervisor = |process: &&Process| {
        process.child == Some(child) && process.parent as u32 == std::process::id()
    };
    kill(|all| {
        let family = |supervisor: &Process| Family { supervisor: supervisor.pid, leader: 0 };
        all.iter()
            .filter(is_supervisor)
            .flat_map(|supervisor| family(supervisor).members(all))
            .collect()
    })
}
