//! What the guest does only in a Kubernetes pod, where it stands in for what Docker would do.

use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{env, fs};

use super::users::User;
use super::{cgroup, connection, coverage, sys};
use crate::protocol::{ImageFacts, POD_PIDS_VARIABLE, ToHost, WORKSPACE, Wire};

static IS_TERMINATING: AtomicBool = AtomicBool::new(false);

/// `None` outside a pod.
pub fn process_limit() -> Option<u64> {
    static LIMIT: LazyLock<Option<u64>> =
        LazyLock::new(|| env::var(POD_PIDS_VARIABLE).ok()?.parse().ok());
    *LIMIT
}

pub fn is_pod() -> bool {
    process_limit().is_some()
}

/// The kubelet gives the pod's name an address that a pod with no interface does not have.
pub fn name_loopback() {
    if is_pod() && !cgroup::confinement().has_network {
        // A command may have made that impossible, which must not keep the files from being saved.
        drop(fs::write("/etc/hosts", "127.0.0.1\tlocalhost sandbox\n::1\tlocalhost\n"));
    }
}

pub fn begin_terminating() {
    IS_TERMINATING.store(true, SeqCst);
    connection::tell(&ToHost::Terminating);
}

pub fn is_terminating() -> bool {
    IS_TERMINATING.load(SeqCst)
}

/// Kubernetes has no call that stops a container. PID 1 looks at who has sent this signal, so the
/// sender must stay.
pub fn ask_to_shut_down() -> io::Result<()> {
    sys::signal(1, sys::SIGTERM)?;
    super::wait_for_ever()
}

/// Runs as the image's user, with the image's variables.
pub fn describe() -> io::Result<()> {
    let status = fs::read_to_string("/proc/self/status")?;
    let id = |field| status.lines().find_map(|line| line.strip_prefix(field)?.split('\t').nth(1));
    let (uid, gid) = id("Uid:").zip(id("Gid:")).ok_or(io::ErrorKind::InvalidData)?;
    let account = User::resolve(uid).map_err(|fault| io::Error::other(fault.message))?;
    let user = match (uid, account.gid.to_string() == gid) {
        ("0", true) => String::new(),
        (_, true) => uid.to_owned(),
        (_, false) => format!("{uid}:{gid}"),
    };
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let mut env: Vec<_> = env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
    // The runtime sets it where the image does not, and it must follow each command's user.
    env.retain(|(name, value)| name != "HOME" || (*value != account.home && value != "/"));
    let has_workspace = match fs::read_dir(WORKSPACE) {
        Ok(mut entries) => entries.next().is_some(),
        Err(error) => error.kind() == io::ErrorKind::PermissionDenied,
    };
    let mut encoded = Vec::new();
    ImageFacts { user, env, mounts: coverage::folders_on_disks()?, has_workspace }
        .put(&mut encoded);
    io::stdout().write_all(&encoded).and_then(|()| io::stdout().flush())
}
