//! Makes new snapshots out of old ones. Each takes its turn in the scope's queue.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{Stream, TryStreamExt};
use holdover_actors::machine::Needs;
use holdover_actors::{Scope, ScopeState};
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

use crate::api::Holdover;
use crate::model::{Error, Result, Snapshot, SnapshotRef};
use crate::scope::Owner;
use crate::scope::pinned::{Pinned, existing};
use crate::store::catalog::{ContainerRecord, ContainerState};
use crate::support::runtime::relay;

/// How often a fork looks whether its source has been saved.
const SAVE_POLL: Duration = Duration::from_millis(5);

impl Holdover {
    /// Makes an old snapshot current again, as a *new* snapshot, so that it can be undone. Unsaved
    /// work is saved first, and every process ends. What the old one does not share with the latest is
    /// read and checked.
    pub async fn rollback(
        &self,
        scope: &Scope,
        snapshot: impl Into<SnapshotRef>,
    ) -> Result<Snapshot> {
        let wanted = snapshot.into();
        // Resolved first, so that a mistake stops no service, and `latest` is what the caller saw.
        let pinned = self.pin(scope, wanted).await?;
        self.maintain(scope, Needs::Stopped, async move |mut owner| {
            let rolled_back = owner.roll_back(&pinned).await;
            pinned.pin.close().await;
            rolled_back.map(Into::into)
        })
        .await
    }

    async fn pin(&self, scope: &Scope, snapshot: SnapshotRef) -> Result<Pinned> {
        self.with_scope(scope, async move |core, scope| {
            Pinned::open(&core, &scope, &snapshot).await
        })
        .await
    }

    /// Makes a new scope of the same tenant, named `to`, out of a snapshot. It copies nothing, and
    /// outlives its source. It gets no services.
    ///
    /// It waits for no lease or hold of the source. So the latest snapshot is sure to have a lease's
    /// writes only after their receipt. While the source's last save has failed, it is refused.
    pub async fn fork(
        &self,
        scope: &Scope,
        snapshot: impl Into<SnapshotRef>,
        to: &str,
    ) -> Result<Snapshot> {
        let (to, snapshot) = (to.parse::<Scope>()?.in_tenant(scope.tenant()), snapshot.into());
        if snapshot == SnapshotRef::Latest {
            self.save_unless_leased(scope).await?;
        }
        let pinned = self.pin(scope, snapshot).await?;
        self.maintain(&to, Needs::Saved, async move |mut owner| {
            let forked = owner.fork_from(&pinned).await;
            pinned.pin.close().await;
            forked.map(Into::into)
        })
        .await
    }

    /// Has the scope's finished work saved, unless a lease is in the way. Fails if a save has failed.
    pub(crate) async fn save_unless_leased(&self, scope: &Scope) -> Result<()> {
        self.check_open()?;
        let (instance, deadline) =
            (&self.instance, Instant::now() + self.current_settings().acquire_timeout);
        // It never joins the queue, where it could end up behind a lease.
        while instance
            .registry
            .lease_of(scope.clone())
            .await
            .is_none_or(|lease| lease.status().ending().is_some())
        {
            match instance.maintain(scope, Needs::Saved, Duration::ZERO, async |_| Ok(())).await {
                Err(Error::ScopeBusy(Some(holder))) if holder.state != ScopeState::Detached => {
                    if self.container_in_use(scope).await?.is_none_or(|container| !container.dirty)
                    {
                        break;
                    } else if Instant::now() >= deadline {
                        return Err(Error::ScopeBusy(Some(holder)));
                    }
                    tokio::time::sleep(SAVE_POLL).await;
                }
                Ok(()) | Err(Error::ScopeBusy(_)) => break,
                Err(error) => return Err(error),
            }
        }
        match self.container_in_use(scope).await? {
            Some(ContainerRecord {
                state: ContainerState::InUse { error: Some(error) },
                replica,
                ..
            }) => {
                let is_here = replica == instance.core.catalog.replica;
                Err(if is_here { Error::Unsaved(error) } else { Error::UnsavedElsewhere(replica) })
            }
            _ => Ok(()),
        }
    }

    async fn container_in_use(&self, scope: &Scope) -> Result<Option<ContainerRecord>> {
        self.with_scope(scope, async |core, scope| {
            let containers = core.catalog.containers_of(&existing(&core, &scope).await?.id).await?;
            Ok(containers.into_iter().find(|container| container.state.is_in_use()))
        })
        .await
    }

    /// Moves a scope to the image that its template names now. It keeps its workspace, and gets
    /// the rest as a new scope would, from the template's seeds and set-up commands. If any of that
    /// fails, the scope is as it was.
    ///
    /// Its own files outside the workspace are dropped, which [`Upgrade::drop_changes`] must allow.
    pub fn upgrade(&self, scope: &Scope) -> Upgrade {
        Upgrade { holdover: self.clone(), scope: scope.clone(), drop_changes: false }
    }

    /// Replaces a scope's workspace with a tar or tar.gz, as a new snapshot. A scope that does not
    /// exist is made, with `template`.
    ///
    /// The sandbox's user gets the files. Root gets only those of whoever packed the archive.
    /// An entry that escapes the root is refused by name, and then nothing changes.
    pub async fn import(
        &self,
        scope: &Scope,
        template: Option<&str>,
        tar: impl Stream<Item = std::io::Result<Bytes>>,
    ) -> Result<Snapshot> {
        let (chunks, moving) = relay(tar.map_err(Error::from_io));
        let asked = template.map(str::to_owned);
        let import = self.maintain(scope, Needs::Removed, async move |mut owner| {
            owner.import(asked.as_deref(), chunks).await.map(Into::into)
        });
        tokio::select! {
            imported = import => imported,
            failed = moving => failed,
        }
    }
}

/// A request to move a scope to its template's image. Await it.
#[must_use = "it does nothing until it is awaited"]
pub struct Upgrade {
    holdover: Holdover,
    scope: Scope,
    drop_changes: bool,
}

impl Upgrade {
    /// Goes ahead even if files outside the workspace are dropped. They remain in the snapshots
    /// before. Without this, the upgrade fails with [`Error::WouldDropFiles`], which lists them.
    pub fn drop_changes(self) -> Self {
        Self { drop_changes: true, ..self }
    }
}

impl IntoFuture for Upgrade {
    type Output = Result<Snapshot>;
    type IntoFuture = BoxFuture<'static, Result<Snapshot>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { holdover, scope, drop_changes } = self;
        let upgrade =
            async move |mut owner: OwnedMutexGuard<Owner>| owner.upgrade(drop_changes).await;
        Box::pin(
            async move { holdover.maintain(&scope, Needs::Removed, upgrade).await.map(Into::into) },
        )
    }
}
