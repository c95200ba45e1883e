//! Ends the processes of a child hold.
//!
//! Each of its commands' supervisors takes the child's number as its name. So `/proc` says which
//! processes are the child's, even those that have left their session.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use super::kill::kill;
use super::table::{Process, families};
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

/// The children of the current lease.
#[derive(Default)]
pub struct Children(Mutex<HashMap<u32, Child>>);

enum Child {
    /// With its commands' sessions, for when a command's supervisor has been killed.
    Running(HashSet<i32>),
    Ended,
}

impl Children {
    /// Refuses a command that was on its way when its child ended.
    pub fn check(&self, child: Option<u32>) -> Result<()> {
        let has_ended = |child| matches!(lock(&self.0).get(&child), Some(Child::Ended));
        if child.is_some_and(has_ended) { Err(cancelled()) } else { Ok(()) }
    }

    pub fn add_session(&self, child: u32, session: i32) {
        if let Child::Running(sessions) =
            lock(&self.0).entry(child).or_insert(Child::Running(HashSet::new()))
        {
            sessions.insert(session);
        }
    }

    pub fn forget(&self) {
        *lock(&self.0) = HashMap::new();
    }
}

pub fn end_child(guest: &Guest, child: u32) -> Result<()> {
    // This waits for the commands that are starting, whose supervisors then have their names.
    let none_starts = guest.still();
    let sessions = match lock(&guest.children.0).insert(child, Child::Ended) {
        Some(Child::Running(sessions)) => sessions,
        _ => HashSet::new(),
    };
    drop(none_starts);
    let is_top = |process: &Process| process.parent as u32 == std::process::id();
    kill(|all| {
        let supervisors =
            all.iter().filter(|process| is_top(process) && process.child == Some(child));
        let supervisors: HashSet<i32> = supervisors.map(|process| process.pid).collect();
        // Only an orphan counts by its session, since another command's may have reused the id.
        families(all, |process| {
            supervisors.contains(&process.parent)
                || (is_top(process) && sessions.contains(&process.session))
        })
    })
}
