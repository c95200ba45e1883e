//! What the guest does differently in a borrowed container, which is the caller's own.
//!
//! There it is not PID 1. It sees and signals only its own descendants, runs as the container's own
//! user, and exits when the host disconnects.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;
use std::{fs, io};

use super::{Guest, process, sys};
use crate::protocol::{GUEST_PATH, VISIT, WORKSPACE};

pub fn is_borrowed() -> bool {
    static IS_BORROWED: LazyLock<bool> =
        LazyLock::new(|| std::env::args().next_back().as_deref() == Some(VISIT));
    *IS_BORROWED
}

/// Whether the guest is in a borrowed container as this user. It may be unable to switch users.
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

/// The guest's executable. In a borrowed container the file is deleted as soon as it runs.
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

/// Deletes the guest's executable. A separate run as root does this, as the guest may not be root.
pub fn remove_program() -> io::Result<()> {
    let program = std::env::current_exe()?;
    match fs::remove_file(&program) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
        removed => return removed,
    }
    // Podman's `/` has the mode 555, which binds a root that has no capabilities.
    let mode = fs::metadata("/")?.permissions();
    fs::set_permissions("/", fs::Permissions::from_mode(mode.mode() | 0o200))?;
    fs::remove_file(program).and(fs::set_permissions("/", mode))
}
