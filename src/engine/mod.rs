//! Engines, which run containers. Everything above this layer sees only the [`Engine`] trait, and
//! never asks which engine it has. An engine knows nothing of scopes' files, and restarts nothing
//! by itself.

#[cfg(test)]
mod conformance;
mod docker;
#[cfg(feature = "kubernetes")]
pub mod kubernetes;
mod outcomes;
#[cfg(any(test, feature = "testing"))]
pub mod simulated;

use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use holdover_actors::Scope;

use crate::guest::Streams;
use crate::model::{EngineInfo, Error, EventKind, Image, ImageRef, Result};
use crate::settings::{Settings, Template};
use crate::store::catalog::Ownership;
use crate::support::runtime::random_id;

/// One engine, as one store sees it: it shows and touches only what that store has made.
#[async_trait]
pub trait Engine: Send + Sync {
    /// Who it is and what it can do. It may answer from memory.
    async fn info(&self) -> Result<EngineInfo>;

    fn nature(&self) -> Nature {
        Nature::default()
    }

    /// Fails unless it answers now.
    async fn ping(&self) -> Result<()>;

    /// The image that a template names now, pulled if need be.
    async fn template_image(&self, template: &Template, tell: Tell<'_>) -> Result<Image>;

    /// The exact image that a snapshot was taken on, pulled if need be.
    async fn exact_image(
        &self,
        reference: &ImageRef,
        template: &Template,
        tell: Tell<'_>,
    ) -> Result<Image>;

    /// A name for a container, so that it can be recorded before it is made.
    fn new_container_name(&self) -> String;

    /// Makes a container whose PID 1 will be the guest, and keeps its image from being pruned. Fails
    /// with [`Error::IsolationUnavailable`] if it cannot have the template's runtime or network.
    async fn create(&self, blueprint: Blueprint<'_>) -> Result<()>;

    /// Whether a limit holds under the template's runtime, found by trying to go past it.
    async fn enforces(&self, limit: Limit, template: &Template, image: &Image) -> Result<bool>;

    /// Has the next trials made afresh, since their outcomes are otherwise remembered.
    #[cfg_attr(not(feature = "server"), expect(dead_code, reason = "only the doctor asks"))]
    async fn forget_trials(&self) -> Result<()>;

    /// Starts a container, unless it runs. One that has run before may come back with other files.
    async fn start(&self, name: &str) -> Result<()>;

    /// Opens streams to the guest, and says when its container was made, on the engine's clock.
    /// Fails with [`Error::SandboxLost`] if the container is not running.
    async fn connect(&self, name: &str) -> Result<(Streams, Option<SystemTime>)>;

    async fn status(&self, name: &str) -> Result<Status>;

    /// Whether the engine has surely run without a break since it made this container.
    async fn has_stayed_up(&self, name: &str) -> Result<bool>;

    /// Stops a container at once, and keeps it.
    async fn stop(&self, name: &str) -> Result<()>;

    /// Stops a container whose guest has been told that it is parked. Fails unless its status then
    /// says so, or if keeping it would take more than disk space.
    async fn park(&self, _name: &str) -> Result<()> {
        Err(Error::ContainerUnusable("this engine keeps no stopped containers".into()))
    }

    /// The free bytes on the disk that has the containers, if that is known.
    async fn free_space(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Stops a container in good order, and gives it this build's guest. It keeps its files.
    async fn reinstall_guest(&self, name: &str) -> Result<()>;

    /// Removes a container with all its files. One that is gone already is no error.
    async fn remove(&self, name: &str) -> Result<()>;

    /// The names of the store's containers, each with whether it has ever been started.
    async fn containers(&self) -> Result<Vec<(String, bool)>>;

    /// What else the store has made that no container uses.
    async fn leftovers(&self) -> Result<Vec<Leftover>>;

    async fn remove_leftover(&self, leftover: &Leftover) -> Result<()>;

    /// Looks up a running container that the caller manages.
    async fn find_borrowed(&self, name: &str) -> Result<Borrowed>;

    /// Runs a guest in such a container, for as long as the streams are open.
    async fn connect_borrowed(&self, id: &str) -> Result<Streams>;
}

/// The engine that the settings name, as the store with this id sees it.
pub fn configured(
    settings: &Settings,
    store_id: String,
    locks: Arc<dyn Ownership>,
) -> Arc<dyn Engine> {
    #[cfg(feature = "kubernetes")]
    if settings.engine == crate::settings::EngineKind::Kubernetes {
        return Arc::new(kubernetes::KubernetesEngine::new(settings, store_id));
    }
    Arc::new(docker::DockerEngine::new(settings, store_id, locks))
}

/// How an engine differs from Docker, where a scope's owner must know.
#[derive(Default)]
pub struct Nature {
    /// Whether every replica that uses it can reach all its containers.
    pub is_shared: bool,
    /// Whether a container comes back unasked, also after its machine has gone down.
    pub restarts_by_itself: bool,
}

/// Marks everything that one store has made. Holdover touches nothing without it.
const STORE_LABEL: &str = "holdover.store";

/// Ends the name of a short-lived container that serves no scope.
const HELPER_SUFFIX: &str = "-helper";

const HOSTNAME: &str = "sandbox";

/// Of a template that names none.
const DEFAULT_IMAGE: &str = "debian:stable-slim";

/// How the names of a store's containers, volumes and tags begin.
fn prefix(store_id: &str) -> String {
    format!("holdover-{store_id:.12}")
}

fn new_container_name(store_id: &str) -> String {
    format!("{}-{}", prefix(store_id), &random_id()[20..])
}

/// Hears of a pull's progress, and of the starter image.
pub type Tell<'a> = &'a (dyn Fn(EventKind) + Send + Sync);

pub struct Blueprint<'a> {
    pub name: &'a str,
    pub image: &'a Image,
    pub template: &'a Template,
    /// `None` for a container of the pool.
    pub scope: Option<&'a Scope>,
}

/// The limits that every sandbox has by default.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Limit {
    Memory,
    Processes,
    /// That a container which has an interface reaches nothing through it.
    Network,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Status {
    Running,
    Stopped { how: Stop, reason: String },
    Gone,
}

/// What a container's last stop means for its files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// The guest ended in good order, with the files on the disk.
    Flushed,
    /// The same, after it was told that it is parked. Nobody has started it since.
    Parked,
    Killed,
    /// The engine found it dead when it started itself.
    PowerLost,
}

impl Stop {
    pub fn is_flushed(self) -> bool {
        matches!(self, Self::Flushed | Self::Parked)
    }
}

impl Status {
    pub fn is_parked(&self) -> bool {
        matches!(self, Self::Stopped { how: Stop::Parked, .. })
    }

    /// Fails as [`Engine::connect`] does.
    pub fn require_running(self) -> Result<()> {
        match self {
            Self::Running => Ok(()),
            Self::Stopped { reason, .. } => Err(Error::SandboxLost { reason, removed: false }),
            Self::Gone => Err(Error::sandbox_removed("its container was removed")),
        }
    }
}

pub enum Leftover {
    /// Made for this container, if for any.
    Volume { name: String, container: Option<String> },
    /// Made for this container, and named after it.
    Network { container: String },
    /// Keeps the image with this id.
    ImageTag { name: String, image: String },
}

/// A running container that the caller manages.
#[derive(Clone)]
pub struct Borrowed {
    pub id: String,
    pub name: String,
    pub user: String,
    pub env: Vec<(String, String)>,
}
