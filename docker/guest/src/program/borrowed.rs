//! The guest as a visitor in a container that is somebody else's.
//!
//! There it is not PID 1. It sees and signals only its own descendants, runs as the container's own
//! user, and leaves when the host does.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use super::{Guest, process, sys};
use crate::protocol::{GUEST_PATH, VISIT, WORKSPACE};

pub fn is_borrowed() -> bool {
    static IS_BORROWED: LazyLock<bool> =
        LazyLock::new(|| std::env::args().next_back().as_deref() == Some(VISIT));
    *IS_BORROWED
}

/// Whether a visitor is this user already. It may lack the right to change to anybody.
pub fn is_already(uid: u32) -> bool {
    is_borrowed() && uid == sys::own_uid()
}

/// Where commands start and relative paths begin.
pub fn home() -> &'static Path {
    static HOME: LazyLock<PathBuf> = LazyLock::new(|| match is_borrowed() {
        true => std::env::current_dir().unwrap_or_else(|_| "/".into()),
        false => WORKSPACE.into(),
    });
    &HOME
}

/// A visitor's file is removed as soon as it runs.
pub fn own_program() -> &'static str {
    if is_borrowed() { "/proc/self/exe" } else { GUEST_PATH }
}

pub fn set_up() -> io::Result<()> {
    sys::lead_own_group()?;
    sys::become_subreaper()
}

pub fn clean_up(guest: &Guest) -> io::Result<()> {
    guest.calls.cancel_all();
    let joined = guest.calls.join_cancelled(Duration::from_secs(5));
    process::kill_all_but(&[]).and(joined).map_err(|fault| io::Error::other(fault.message))
}

/// Run as root, beside the borrowed, which may not have the right.
pub fn remove_program() -> io::Result<()> {
    std::fs::remove_file(std::env::current_exe()?)
}
