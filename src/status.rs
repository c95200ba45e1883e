//! What state scopes are in, and whether Holdover can do its work.

use std::collections::BTreeMap;
use std::fmt;
use std::time::SystemTime;

use holdover_actors::machine::Phase;
use holdover_actors::{Left, ScopeView};

use crate::catalog::ScopeSummary;
use crate::{EngineInfo, Error, Holdover, Result, Scope};

/// Where a scope is in its life.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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
        formatter.write_str(match self {
            Self::Starting => "starting",
            Self::Leased => "leased",
            Self::Draining => "draining",
            Self::Stopping => "stopping",
            Self::Snapshotting => "snapshotting",
            Self::Idle => "idle",
            Self::Unsaved => "unsaved",
            Self::Maintaining => "maintaining",
            Self::ShuttingDown => "shutting_down",
            Self::Detached => "detached",
            Self::Gone => "gone",
        })
    }
}

/// A scope, as it is now. Asking does not count as using it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScopeStatus {
    /// The scope.
    pub scope: Scope,
    /// Where it is in its life.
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
    pub used_at: Option<SystemTime>,
    /// Why its last save failed, until one works.
    pub save_error: Option<String>,
}

fn combine(
    scope: Scope,
    view: Option<ScopeView<Error>>,
    stored: Option<ScopeSummary>,
) -> ScopeStatus {
    let (status, waiting, left) =
        view.map(|view| (view.status, view.waiting, view.left)).unwrap_or_default();
    let container = stored.as_ref().and_then(|stored| stored.container.clone());
    let left_unsaved =
        if let Some(Left::Unsaved(error)) = left { Some(error.to_string()) } else { None };
    let save_error = match status.phase {
        Phase::Gone => stored
            .as_ref()
            .and_then(|stored| stored.save_error.clone())
            .or(left_unsaved)
            .filter(|_| container.is_some()),
        _ => status.save_error,
    };
    let state = match status.phase {
        Phase::Starting => ScopeState::Starting,
        Phase::Leased => ScopeState::Leased,
        Phase::Draining => ScopeState::Draining,
        Phase::Stopping => ScopeState::Stopping,
        Phase::Snapshotting => ScopeState::Snapshotting,
        Phase::Idle => ScopeState::Idle,
        Phase::Unsaved => ScopeState::Unsaved,
        Phase::Maintaining => ScopeState::Maintaining,
        Phase::ShuttingDown => ScopeState::ShuttingDown,
        Phase::Gone if save_error.is_some() => ScopeState::Unsaved,
        Phase::Gone if container.is_some() => ScopeState::Detached,
        Phase::Gone => ScopeState::Gone,
    };
    ScopeStatus {
        scope,
        state,
        container,
        holds: status.holds,
        waiting,
        save_error,
        snapshot: stored.as_ref().and_then(|stored| stored.head),
        stored_bytes: stored.as_ref().map_or(0, |stored| stored.stored_bytes),
        used_at: stored.as_ref().map(|stored| stored.used_at),
        template: stored.map(|stored| stored.template),
    }
}

/// A scope that the catalog lacks exists only while somebody is waiting for its first lease.
fn is_about_to_exist(view: &ScopeView<Error>) -> bool {
    view.waiting > 0 || view.status.phase == Phase::Starting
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

impl Holdover {
    /// One scope's status. This answers even while the engine does not.
    pub async fn status(&self, scope: &Scope) -> Result<ScopeStatus> {
        scope.validate()?;
        let view = self.instance.registry.inspect(Some(scope.clone())).await?.pop();
        let wanted = scope.clone();
        let stored = self.with_core(async move |core| core.catalog.scope(&wanted).await).await?;
        match stored {
            None if !view.as_ref().is_some_and(is_about_to_exist) => {
                Err(Error::ScopeNotFound(scope.to_string()))
            }
            stored => Ok(combine(scope.clone(), view, stored)),
        }
    }

    /// At most `limit` of a tenant's scopes, in order of name, from the first one past `after`.
    pub async fn scopes(
        &self,
        tenant: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<ScopeStatus>> {
        let views = self.instance.registry.inspect(None).await?;
        let page = (tenant.to_owned(), after.to_owned());
        let stored = self
            .with_core(async move |core| core.catalog.scopes(&page.0, &page.1, limit).await)
            .await?;
        let mut all: BTreeMap<Scope, _> =
            stored.into_iter().map(|stored| (stored.scope.clone(), (None, Some(stored)))).collect();
        for view in views
            .into_iter()
            .filter(|view| view.scope.tenant() == tenant && view.scope.name() > after)
        {
            if all.contains_key(&view.scope) || is_about_to_exist(&view) {
                let scope = view.scope.clone();
                all.entry(scope).or_default().0 = Some(view);
            }
        }
        Ok(all
            .into_iter()
            .take(limit)
            .map(|(scope, (view, stored))| combine(scope, view, stored))
            .collect())
    }

    /// Tries the engine, the store and the catalog, for at most `patience` each.
    pub async fn health(&self, patience: std::time::Duration) -> Health {
        use crate::runtime::within;
        let engine = self.with_core(async move |core| {
            within(patience, "checking on Docker", core.engine.ping()).await?;
            core.engine.info().await.cloned()
        });
        // To its end, so that the probe's file is always taken away again.
        let store = self.with_core(async move |core| {
            within(
                patience,
                "checking on the store",
                core.io.clone().run_to_end(async move { core.store.probe().await }),
            )
            .await
        });
        let catalog = self.with_core(async move |core| {
            within(patience, "checking on the catalog", core.catalog.check()).await
        });
        let (engine, store, catalog) = tokio::join!(engine, store, catalog);
        Health { engine, store, catalog }
    }

    /// In a cluster: for each replica whose templates differ from this one's, a sentence that
    /// names the keys.
    pub async fn disagreements(&self) -> Result<Vec<String>> {
        self.with_core(async |core| {
            let peers = crate::agreement::Peers::read(&core).await?;
            Ok(peers.disagreements(&core.settings).into_iter().collect())
        })
        .await
    }

    /// The metrics, in the OpenMetrics text format that Prometheus reads.
    pub async fn metrics(&self) -> Result<String> {
        let (views, core) = (self.instance.registry.inspect(None).await?, &self.instance.core);
        let count =
            |amount: fn(&ScopeView<Error>) -> usize| views.iter().map(amount).sum::<usize>() as i64;
        core.metrics.sandboxes.set(count(|view| view.status.live.into()));
        core.metrics.unsaved.set(count(|view| {
            (view.status.save_error.is_some()
                || (!view.status.live && matches!(view.left, Some(Left::Unsaved(_)))))
            .into()
        }));
        core.metrics.waiting.set(count(|view| view.waiting));
        core.metrics.pooled.set(core.pool.size() as i64);
        core.metrics.encode()
    }
}
