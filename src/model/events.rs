//! The events that tell what happens to scopes.

use std::time::SystemTime;

use holdover_actors::{Ending, Receipt, Scope};
use serde::Serialize;

use crate::model::{Error, Start, json};

/// Something that happened. It never holds command text, environment values or file contents.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Event {
    /// When it happened.
    #[serde(with = "json")]
    #[cfg_attr(feature = "server", schema(value_type = String, format = DateTime))]
    pub at: SystemTime,
    /// The scope that it happened to. Only the notice of missed events has none.
    #[serde(with = "json")]
    #[cfg_attr(feature = "server", schema(value_type = Option<String>))]
    pub scope: Option<Scope>,
    /// What happened.
    #[serde(flatten)]
    pub kind: EventKind,
}

/// The kinds of event.
#[derive(Debug, Clone, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema), schema(as = Details))]
#[non_exhaustive]
pub enum EventKind {
    /// A lease began.
    LeaseStarted {
        /// Whether its sandbox is new, warm or restored.
        #[cfg_attr(feature = "server", schema(value_type = String))]
        start: Start,
    },
    /// A lease and all its holds are over, and its save begins.
    LeaseEnded {
        /// Why: released, expired, forced or lost.
        #[cfg_attr(feature = "server", schema(value_type = String))]
        reason: Ending,
        /// The holds that were cut off.
        abandoned_holds: Vec<String>,
    },
    /// The files were saved.
    Saved(Receipt),
    /// The files could not be saved.
    #[cfg_attr(feature = "server", schema(value_type = json::Failure))]
    SaveFailed(Error),
    /// A sandbox could not be started.
    #[cfg_attr(feature = "server", schema(value_type = json::Failure))]
    StartFailed(Error),
    /// The container stopped or was removed, though Holdover did not ask for it.
    #[cfg_attr(feature = "server", schema(value_type = json::Failure))]
    ContainerDied(Error),
    /// A service failed, or could not be started again. It is restarted after a delay.
    ServiceFailed {
        /// Its name.
        name: String,
        /// What went wrong.
        #[serde(flatten)]
        #[cfg_attr(feature = "server", schema(value_type = json::Failure))]
        error: Error,
    },
    /// Holdover no longer has a container for the scope.
    SandboxEnded {
        /// Why.
        #[cfg_attr(feature = "server", schema(value_type = String))]
        reason: Ending,
    },
    /// The sandbox kept filling the disk, so its processes were killed.
    DiskFilled {
        /// The bytes that it had used.
        used: u64,
    },
    /// A walk of the sandbox found changes that its journal had missed. They are saved now.
    ChangesMissed {
        /// How many.
        count: u64,
        /// The first few.
        paths: Vec<String>,
    },
    /// The sandbox asked the proxy for something that its allowlist does not name.
    EgressRefused {
        /// The name or address that it asked for.
        host: String,
        /// The port.
        port: u16,
        /// What the command was told.
        reason: String,
    },
    /// This replica went on from the last snapshot, because the one with the container was out of touch.
    TookOver,
    /// Work that was unsaved when another replica took over, or when the power was cut, is now a
    /// named side snapshot.
    Rescued {
        /// Its number.
        snapshot: u64,
    },
    /// The catalog had gone back in time, and what it lacked was found again in the store.
    CaughtUp {
        /// The latest snapshot now.
        snapshot: u64,
    },
    /// The scope and all its data were deleted.
    Deleted,
    /// The default image could not be pulled, so one was made from the host's own tools.
    StarterImage {
        /// The image that was made.
        image: String,
        /// The image that could not be pulled.
        instead_of: String,
    },
    /// Long work is under way.
    Progress {
        /// What it is.
        #[cfg_attr(feature = "server", schema(value_type = String))]
        work: Work,
        /// The bytes done.
        done: u64,
        /// The bytes in all, where that is known.
        total: Option<u64>,
    },
    /// This listener was too slow, and has missed events.
    Lagged {
        /// How many.
        missed: u64,
    },
}

/// Work that reports its progress.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Work {
    /// Pulling an image.
    Pull,
    /// Saving a sandbox.
    Save,
    /// Restoring a snapshot.
    Restore,
}
