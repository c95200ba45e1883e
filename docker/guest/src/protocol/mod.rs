//! What the host and the guest say to each other.
//!
//! A connection carries many calls at once. The host opens a call with a [`Request`] and may feed
//! it [`Input`]; the guest answers with any amount of [`Output`] and then exactly one [`Reply`].
//! Each direction of each call has its own window, so a stalled reader stalls nothing else.

mod calls;
mod capabilities;
pub mod edit;
mod files;
pub mod frame;
mod identity;
mod processes;
mod snapshots;
#[cfg(test)]
mod tests;
pub(crate) mod wire;

pub use calls::{Fault, FaultKind, Input, Output, Reply, Request, Setup, ToGuest, ToHost};
pub use capabilities::{Capabilities, capability_number};
pub use files::{
    Attributes, Change, ChangeKind, FileDetails, FileInfo, FileKind, FileRequest, TreeSource,
    WriteMode, names_directory, require_name,
};
pub use identity::{
    Confinement, EPOCH_MARK, FILLED_MARK, Identity, ImageFacts, STATE_DIR, is_mark,
};
pub use processes::{
    Command, Exit, Failure, Launch, Lifetime, ProcessInfo, ProcessRequest, ProcessRow,
    ProcessState, Program, TerminalSize, Used,
};
pub use snapshots::{
    BLOCK, Batch, Captured, Item, Leaf, Limits, Listing, Meta, PAGE, SYSTEM_ROOT, Time,
    WORKSPACE_ROOT, blocks_of, data_runs, is_valid_name, pages_with_data,
};
pub use wire::{MAX_LIST, Malformed, Wire};

/// Changes whenever an encoding or a meaning does. `Hello` and `Welcome` never change.
pub const VERSION: u32 = 9;

/// The bytes that a sender may have unacknowledged on one call.
pub const WINDOW: i64 = 1024 * 1024;

/// The size of the pieces in which files and output travel.
pub const CHUNK: usize = 64 * 1024;

/// Where the guest offers the proxy, on its loopback. It is above the ports that the kernel lends.
pub const PROXY_PORT: u16 = 61128;

/// Where commands start and relative paths begin.
pub const WORKSPACE: &str = "/workspace";

/// Where the guest's volume is mounted.
pub const GUEST_DIR: &str = "/.holdover";

/// The guest's executable, within [`GUEST_DIR`].
pub const GUEST_PATH: &str = "/.holdover/guest";

/// The argument with which the guest's program is a connector, which hands its streams to PID 1.
pub const CONNECT: &str = "connect";

/// The argument with which the guest runs in a container that is somebody else's.
pub const VISIT: &str = "visit";

/// The argument with which the guest removes its own file, and does nothing else.
pub const VANISH: &str = "vanish";

/// The argument with which the guest's program tries one thing that its container should not allow:
/// `memory BYTES`, `processes COUNT` or `reach ADDRESS`. With `listen`, it waits to be reached.
pub const TRY: &str = "try";

/// The status of a trial that was hindered and lived to tell. One that was not has status 0.
pub const HINDERED: i32 = 3;

/// The status with which a guest that has been parked ends.
pub const PARKED: i32 = 75;

/// With less than this free on its disk, no container is parked. It is well above the point at which
/// sandboxes may no longer grow.
pub const PARKING_ROOM: u64 = 2 << 30;

/// How many of the changes that its journal has missed a guest names.
pub const MISSED_PATHS: usize = 10;

/// The argument with which the guest's program, run by the engine, has PID 1 of a pod shut down.
pub const SHUT_DOWN: &str = "shut-down";

/// The argument with which the guest's program prints the [`ImageFacts`] of its container.
pub const DESCRIBE: &str = "describe";

/// The argument with which the guest's program copies the image's workspace to [`NEW_WORKSPACE`].
pub const FILL: &str = "fill";

/// Where a pod's init containers have the volume that will be the workspace.
pub const NEW_WORKSPACE: &str = "/.holdover-workspace";

/// A variable that only a pod's PID 1 has: its limit on processes, which it must enforce itself.
pub const POD_PIDS_VARIABLE: &str = "HOLDOVER_POD_PIDS";

/// A variable of PID 1: what `/etc/resolv.conf` should say, if the engine's own will not do.
pub const RESOLVERS_VARIABLE: &str = "HOLDOVER_RESOLV_CONF";

/// What a frame of `length` bytes takes from its window. The surcharge bounds the
/// number of small messages in a queue.
pub fn cost(length: usize) -> i64 {
    length as i64 + 128
}

/// The receiver's half of flow control.
#[derive(Debug, Default)]
pub struct Consumed(i64);

impl Consumed {
    /// Counts a message as read, and gives the credit to send back once that is worth a frame.
    pub fn add(&mut self, cost: i64) -> Option<u32> {
        self.0 += cost;
        (self.0 >= WINDOW / 4).then(|| std::mem::take(&mut self.0) as u32)
    }
}
