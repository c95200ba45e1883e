//! What state scopes are in, and whether Holdover can do its work.

use std::fmt;
use std::time::SystemTime;

use holdover_actors::Scope;
use serde::{Deserialize, Serialize};

use crate::model::{Result, json};

/// How a lease's sandbox was started.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    /// The scope is new.
    New,
    /// Its container was still there.
    Warm,
    /// Its last snapshot was restored into a new container.
    Restored,
}

impl fmt::Display for Start {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Where a scope is in its life.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ScopeState {
    /// Its container is being readied, or another process is being waited for.
    Starting,
    /// A lease has it.
    Leased,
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
    /// It is saved, and has no container.
    Gone,
}

impl fmt::Display for ScopeState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// A scope, as it is now. Asking does not count as using it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema), schema(as = Scope))]
#[non_exhaustive]
pub struct ScopeStatus {
    /// The scope.
    #[serde(with = "json")]
    #[cfg_attr(feature = "server", schema(value_type = String))]
    pub scope: Scope,
    /// `starting`, `leased`, `draining`, `stopping`, `snapshotting`, `idle`, `unsaved`,
    /// `maintaining`, `shutting_down`, `detached` or `gone`.
    #[cfg_attr(feature = "server", schema(value_type = String))]
    pub state: ScopeState,
    /// Its template, once it has one.
    pub template: Option<String>,
    /// The name of its container.
    pub container: Option<String>,
    /// Its latest snapshot.
    pub snapshot: Option<u64>,
    /// The labels of its holds.
    pub holds: Vec<String>,
    /// How many callers wait for it in this process.
    pub waiting: usize,
    /// What all its snapshots take in the store.
    pub stored_bytes: u64,
    /// When it was last used, to within a minute.
    #[serde(with = "json")]
    #[cfg_attr(feature = "server", schema(value_type = Option<String>, format = DateTime))]
    pub used_at: Option<SystemTime>,
    /// Why its last save failed, until one works.
    pub save_error: Option<String>,
}

/// Whether each thing that Holdover depends on works now.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Health {
    /// The Docker engine answers.
    pub engine: Result<EngineInfo>,
    /// The snapshot store takes writes.
    pub store: Result<()>,
    /// The catalog can be read and locked.
    pub catalog: Result<()>,
}

impl Health {
    /// Whether all of them do.
    pub fn is_ok(&self) -> bool {
        self.engine.is_ok() && self.store.is_ok() && self.catalog.is_ok()
    }
}

/// Facts about the Docker engine.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct EngineInfo {
    /// Where it listens.
    pub host: String,
    /// Its own unique id.
    pub id: String,
    /// Its version.
    pub version: String,
    /// How it stores containers' files.
    pub storage_driver: String,
    /// Whether it can enforce limits on memory and processes.
    pub enforces_limits: bool,
}
