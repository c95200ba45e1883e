//! How things turn out: receipts, refusals, and what observers are told.

use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// The outcome of a release.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Receipt {
    /// The snapshot that has every write acknowledged through the lease and its holds.
    pub snapshot: u64,
    /// Whether holds or calls were cut off.
    pub forced: bool,
    /// The labels of the holds that were cut off.
    pub abandoned_holds: Vec<String>,
    /// The labels of the holds that ended without saying that they were done: dropped, or in a
    /// task that failed, panicked or was cancelled. What they meant to write may be missing.
    pub unfinished_holds: Vec<String>,
    /// How many files were added, changed or removed.
    pub changed_files: u64,
    /// How many bytes the snapshot added to the store.
    pub bytes_written: u64,
    /// How many things a snapshot cannot keep, such as sockets and devices, were left out.
    pub skipped: u64,
}

/// Why a lease or a sandbox ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Ending {
    /// The lease was released.
    Released,
    /// The lease went unused for its `lease_ttl`, or the sandbox for its `idle_timeout`.
    Expired,
    /// The lease's holds or calls outlasted `max_defer`, or the lease outlasted a shutdown.
    Forced,
    /// The lease was discarded, and nothing was saved.
    Discarded,
    /// The sandbox made room for another, or gave way to another process.
    Evicted,
    /// The container died or was removed from outside, or another replica took the scope over.
    Lost,
    /// The sandbox was stopped, deleted or rolled back on request.
    Stopped,
    /// The sandbox's template had changed.
    Replaced,
    /// Holdover closed.
    Closed,
}

impl fmt::Display for Ending {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Where a scope is in its life.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ScopeState {
    /// Its container is being readied, or another process is being waited for.
    Starting,
    /// A lease has it.
    Leased,
    /// Its lease is paused: its files are saved, and its processes frozen.
    Paused,
    /// The lease was released, and holds or calls remain.
    Draining,
    /// The lease's processes are being ended.
    Stopping,
    /// Its files are being saved.
    Snapshotting,
    /// It is saved and warm.
    Idle,
    /// Its last save failed. Its container has the files.
    Unsaved,
    /// It is being rolled back, forked, collected or the like.
    Maintaining,
    /// Its container is being removed.
    ShuttingDown,
    /// It has a container that this process does not hold: another's, or one left for a later one.
    Detached,
    /// It is saved, and its container is stopped and kept for the next lease.
    Parked,
    /// It is saved, and has no container.
    #[default]
    Gone,
}

impl fmt::Display for ScopeState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Who had a scope when the wait for it ran out.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// A lease, a maintenance job, a process or a replica, in words.
    pub who: String,
    /// When it got the scope, if that is known.
    pub since: Option<SystemTime>,
    /// What the scope was doing. It is `Detached` if another process had it.
    pub state: ScopeState,
    /// The labels of the lease's holds.
    pub holds: Vec<String>,
}

impl Holder {
    /// A process other than this one.
    pub fn elsewhere(who: String, since: Option<SystemTime>) -> Self {
        Self { who, since, state: ScopeState::Detached, holds: Vec::new() }
    }
}

/// A failure that the lifecycle itself decides on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Refusal {
    /// The wait for the scope ran out.
    ScopeBusy(Option<Box<Holder>>),
    /// The wait for room under the bound on sandboxes ran out.
    NoRoom,
    /// Too many callers are waiting.
    QueueFull,
    /// The lease or hold is over.
    LeaseEnded(Ending),
    /// The lease has as many holds and calls as it may.
    TooManyHolds,
    /// Holdover is closing or has closed.
    Closed,
    /// Closing ran out of time before the sandbox was saved.
    ShutdownTimedOut,
    /// The save was taking long, and a discard or a delete was waiting.
    SaveCancelled,
    /// A step, described here, missed its deadline.
    TimedOut(&'static str, Duration),
    /// The scope's actor panicked.
    Crashed,
}

/// What a failed step means for the container.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FailureKind {
    /// It no longer exists.
    Lost,
    /// The request was turned down, and the container is as it was.
    Declined,
    /// Anything else.
    Other,
}

/// The error type of a [`Driver`](crate::Driver).
pub trait Failure: From<Refusal> + Clone + fmt::Display + Send + Sync + Unpin + 'static {
    /// What it means for the container.
    fn failure_kind(&self) -> FailureKind;
}

/// Why a container was left behind for a later owner.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Left<E> {
    /// It has changes that could not be saved, for this reason.
    Unsaved(E),
    /// It runs a service.
    Serving,
}

/// Something that an observer may want to count or tell.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Happening<E> {
    /// A lease reached the front of its queue.
    Admitted {
        /// How long it had waited.
        waited: Duration,
    },
    /// A lease and all its holds are over.
    LeaseEnded {
        /// Why.
        reason: Ending,
        /// How long its holds kept the sandbox after the release.
        deferred: Duration,
        /// The holds that were cut off.
        abandoned_holds: Vec<String>,
        /// The holds that ended without being done.
        unfinished_holds: Vec<String>,
    },
    /// The files were saved.
    Saved {
        /// What was saved.
        receipt: Receipt,
        /// How long stopping and saving took.
        took: Duration,
    },
    /// The files could not be saved.
    SaveFailed(E),
    /// A sandbox could not be started.
    StartFailed(E),
    /// A saved container could not be removed, or an unsaved one stopped.
    CleanupFailed(E),
    /// The container is gone.
    SandboxEnded(Ending),
}
