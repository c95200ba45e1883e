//! Reads a scope that somebody else may own, without its data being collected meanwhile.

use std::sync::Arc;
use std::time::Duration;

use holdover_actors::Scope;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::model::{Error, Result, SnapshotRef};
use crate::scope::{Core, forks, reconcile};
use crate::settings::SeedScope;
use crate::store::catalog::{ScopeSummary, SnapshotRecord};
use crate::store::snapshot::Index;
use crate::support::runtime::random_id;

/// How long the pin of a process that has died delays collection.
const PIN_LIFETIME: Duration = Duration::from_secs(120);

/// The scope as it really is, even if the catalog had gone back in time.
pub async fn existing(core: &Core, scope: &Scope) -> Result<ScopeSummary> {
    scope.validate()?;
    reconcile::reconcile(core, scope).await?;
    core.catalog.scope(scope).await?.ok_or_else(|| Error::ScopeNotFound(scope.to_string()))
}

/// Keeps all of a scope's snapshots and packs as they are, until it is closed or dropped.
pub struct Pin {
    core: Arc<Core>,
    pub scope: ScopeSummary,
    /// A reader can go on without it.
    pub taken: Result<()>,
    keeper: (oneshot::Sender<()>, JoinHandle<()>),
}

impl Pin {
    pub async fn open(core: &Arc<Core>, scope: &Scope) -> Result<Self> {
        Self::of(core, existing(core, scope).await?).await
    }

    pub async fn of(core: &Arc<Core>, summary: ScopeSummary) -> Result<Self> {
        let (close, closed) = oneshot::channel();
        let (report, pinned) = oneshot::channel();
        let keeper = core.io.detach(keep(core.clone(), summary.id.clone(), report, closed));
        let taken = pinned.await.map_err(|_| Error::Closed)?;
        // A full disk refuses the pin, and is when people most need to get their files out. Every
        // read is checked, so without a pin the worst that can come is an error.
        if let Err(error) = &taken {
            tracing::warn!(%error, "reading a scope without a pin");
        }
        Ok(Self { core: core.clone(), scope: summary, taken, keeper: (close, keeper) })
    }

    pub async fn snapshots(&self) -> Result<Vec<SnapshotRecord>> {
        self.core.catalog.snapshots(&self.scope.id).await
    }

    /// To be asked for after the snapshots, so that it has every pack that they need.
    pub async fn objects(&self) -> Result<Index> {
        forks::index_of(&self.core, self.core.store.space(&self.scope.id)).await
    }

    /// Unlike dropping it, waits until the pin is gone.
    pub async fn close(self) {
        let (close, keeper) = self.keeper;
        drop(close);
        // It fails only when Holdover is closing, and the pin then expires.
        drop(keeper.await);
    }
}

async fn keep(
    core: Arc<Core>,
    scope_id: String,
    report: oneshot::Sender<Result<()>>,
    mut closed: oneshot::Receiver<()>,
) {
    let pin = random_id();
    drop(report.send(core.catalog.pin(&scope_id, &pin, PIN_LIFETIME).await));
    while tokio::time::timeout(PIN_LIFETIME / 4, &mut closed).await.is_err() {
        if let Err(error) = core.catalog.pin(&scope_id, &pin, PIN_LIFETIME).await {
            tracing::warn!(%error, "could not renew a pin");
        }
    }
    if let Err(error) = core.catalog.unpin(&pin).await {
        tracing::warn!(%error, "could not remove a pin, which will expire");
    }
}

/// One snapshot, under a pin.
pub struct Pinned {
    pub pin: Pin,
    pub snapshot: SnapshotRecord,
}

impl Pinned {
    pub async fn of_seed(core: &Arc<Core>, seed: &SeedScope, tenant: &str) -> Result<Self> {
        let source = Scope::new(&seed.scope).in_tenant(tenant);
        Self::open(core, &source, &seed.wanted()?).await.map_err(|error| match error {
            Error::ScopeNotFound(_) | Error::SnapshotNotFound(_) => {
                Error::Setup(format!("`seed_scope`: {error}"))
            }
            other => other,
        })
    }

    pub async fn open(core: &Arc<Core>, scope: &Scope, snapshot: &SnapshotRef) -> Result<Self> {
        let pin = Pin::open(core, scope).await?;
        match pin.snapshots().await.and_then(|snapshots| SnapshotRecord::pick(snapshots, snapshot))
        {
            Ok(snapshot) => Ok(Self { pin, snapshot }),
            Err(error) => {
                pin.close().await;
                Err(error)
            }
        }
    }
}
