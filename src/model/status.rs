//! What state scopes are in, and whether Holdover can do its work.

use std::fmt;
use std::time::SystemTime;

use holdover_actors::{Scope, ScopeState};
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
    /// `maintaining`, `shutting_down`, `parked`, `detached` or `gone`.
    #[cfg_attr(feature = "server", schema(value_type = String))]
    pub state: ScopeState,
    /// Its template, once it has one.
    pub template: Option<String>,
    /// The name of its container.
    pub container: Option<String>,
    /// Its latest snapshot.
    pub snapshot: Option<u64>,
    /// The label of the lease that has it.
    pub label: Option<String>,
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
    /// `Docker`, `Podman` or `Kubernetes`.
    pub name: String,
    /// Its version.
    pub version: String,
    /// How it stores containers' files.
    pub storage_driver: String,
    /// The runtime of a template that names none.
    pub runtime: String,
    /// `false` if it says, or a trial has shown, that it cannot limit memory or processes.
    pub enforces_limits: bool,
}
