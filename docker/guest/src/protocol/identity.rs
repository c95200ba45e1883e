//! How the host tells whether a sandbox's files are still the ones that it put there.

use super::wire::wire_struct;

/// The extended attribute on the top of each saved filesystem, once that holds a scope's files.
/// Unlike a file, it outlasts any `rm -rf`. No snapshot keeps it.
pub const FILLED_MARK: &[u8] = b"user.holdover.filled";

/// Where an engine that may not keep a container's root mounts a folder that it does keep. The
/// epoch and the workspace's mark are then kept there.
pub const STATE_DIR: &str = "/.holdover-state";

/// The extended attribute that holds the latest epoch, on `/`.
pub const EPOCH_MARK: &[u8] = b"user.holdover.epoch";

/// Whether an extended attribute on the top of a filesystem is Holdover's own.
pub fn is_mark(name: &[u8]) -> bool {
    name == FILLED_MARK || name == EPOCH_MARK
}

wire_struct! {
    /// Which run of which sandbox the guest is in.
    #[derive(Default)]
    Identity {
        /// New each time that the sandbox is started.
        boot: String,
        /// New each time that its machine is.
        machine_boot: String,
        /// The top-level names of the saved filesystems that have [`FILLED_MARK`].
        filled: Vec<Vec<u8>>,
    }
}
