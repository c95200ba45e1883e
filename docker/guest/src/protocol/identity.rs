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
        /// Whether stopping it is known to lose the files outside the workspace.
        loses_root: bool,
        /// What it can see of its own limits.
        confinement: Confinement,
    }
}

wire_struct! {
    /// What a sandbox's kernel says of it. A limit that is missing here may still hold from outside.
    #[derive(Default, Copy)]
    Confinement {
        /// Its limit on memory, in bytes.
        memory: Option<u64>,
        /// Its limit on processes.
        pids: Option<u64>,
        /// Its share of processors, in thousandths.
        millicpus: Option<u64>,
        /// Whether it has a route to anywhere but itself.
        has_network: bool,
    }
}

wire_struct! {
    /// What a container shows of its image, for an engine that cannot be asked.
    ImageFacts {
        /// As Docker writes it. Empty for root.
        user: String,
        /// With those that the engine has added.
        env: Vec<(String, String)>,
        /// The folders that are mounted from a disk, among which are the image's volumes.
        mounts: Vec<String>,
        /// Whether it has anything in the workspace.
        has_workspace: bool,
    }
}
