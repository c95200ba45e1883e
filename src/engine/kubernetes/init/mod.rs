//! What the `holdover` binary does as a pod's init container: it installs the guest, and isolates
//! the pod's network. It runs again whenever the pod's node has been restarted.

#[cfg(target_os = "linux")]
mod netlink;

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use holdover_guest::protocol::{GUEST_PATH, NEW_WORKSPACE, VERSION};

use super::CANNOT_ISOLATE;
use crate::support::data_dir;

/// Which of a pod's connections are made impossible.
#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum Isolation {
    All,
    Inbound,
}

#[derive(Debug, thiserror::Error)]
pub enum InitError {
    #[error(
        "this image's guest speaks protocol {VERSION}, and the gateway {0}; set `kubernetes.guest_image` to an image of the gateway's version"
    )]
    OtherVersion(u32),
    #[error("cannot install the guest: {0}")]
    Install(#[source] io::Error),
    #[error("cannot isolate the pod's network: {0}")]
    Isolate(#[source] io::Error),
}

impl InitError {
    /// What the init container ends with.
    pub fn status(&self) -> i32 {
        if let Self::Isolate(_) = self { CANNOT_ISOLATE } else { 1 }
    }
}

pub fn init_pod(protocol: u32, isolation: Option<Isolation>) -> Result<(), InitError> {
    if protocol != VERSION {
        return Err(InitError::OtherVersion(protocol));
    }
    install().map_err(InitError::Install)?;
    match isolation {
        None => Ok(()),
        #[cfg(target_os = "linux")]
        Some(Isolation::All) => netlink::remove_interfaces(),
        #[cfg(target_os = "linux")]
        Some(Isolation::Inbound) => netlink::refuse_inbound(),
        #[cfg(not(target_os = "linux"))]
        Some(_) => Err(io::ErrorKind::Unsupported.into()),
    }
    .map_err(InitError::Isolate)
}

fn install() -> io::Result<()> {
    let (guest, mode) = (Path::new(GUEST_PATH), Permissions::from_mode(0o755));
    if !guest.try_exists()? {
        // An emptyDir starts out open to every user.
        fs::set_permissions(NEW_WORKSPACE, mode.clone())?;
    }
    data_dir::replace_file(guest, holdover_guest::PROGRAM)?;
    fs::set_permissions(guest, mode)
}
