//! Takes a scope, gives it up, and disposes of its container.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::FutureExt;
use holdover_actors::machine::{Claimed, Services};
use holdover_actors::{Notice, Notices, Scope};
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::container::{Container, discard_container, discard_unused};
use super::services::Service;
use super::stored::Stored;
use crate::guest::LinkEvent;
use crate::model::{Error, EventKind, Result};
use crate::network;
use crate::scope::{Core, reconcile};
use crate::settings::{Network, Template};
use crate::store::catalog::{Fence, Owned, ScopeRecord};
use crate::support::runtime::within;
use crate::support::tenure::Tenure;

const BLOCKED_REMOVAL: Duration = Duration::from_secs(3);

/// What the owner of one scope knows, and the only way to change the scope.
pub struct Owner {
    pub core: Arc<Core>,
    pub scope: Scope,
    pub(super) notices: Notices,
    pub(super) held: Held,
}

/// All that is forgotten when the scope is given up.
#[derive(Default)]
pub(super) struct Held {
    pub container: Option<Container>,
    /// A request to make the container, which must end before the container can be removed.
    pub creating: Option<JoinHandle<Result<()>>>,
    /// The removal of the container before, which a lease did not wait for.
    removing: Option<JoinHandle<Result<()>>>,
    /// `None` until the scope first gets a container or a snapshot.
    pub record: Option<ScopeRecord>,
    pub stored: Stored,
    pub services: BTreeMap<String, Service>,
    pub last_stop: Option<Services>,
    /// Whether there has been a lease since the catalog was last told of one.
    pub used: bool,
    /// Whether a save may have been cut short, and left packs that nothing needs.
    pub untidy: bool,
    /// Whether a replica that no longer owns the scope has the container with its files.
    pub is_in_use_elsewhere: bool,
    /// Whether the store could not be asked, at the claim, if the catalog is current.
    pub is_unreconciled: bool,
    /// Last, so that it is dropped last.
    ownership: Option<(AbortOnDropHandle<()>, Box<dyn Owned>)>,
}

pub fn ownership_key(scope: &Scope) -> String {
    format!("scope\n{}\n{}", scope.tenant(), scope.name())
}

impl Owner {
    pub(super) fn new(core: Arc<Core>, scope: Scope, notices: Notices) -> Self {
        Self { core, scope, notices, held: Held::default() }
    }

    pub fn record(&self) -> Result<&ScopeRecord> {
        self.held.record.as_ref().ok_or_else(|| Error::ScopeNotFound(self.scope.to_string()))
    }

    pub fn fence(&self) -> Result<Fence> {
        Ok(self.record()?.fence.clone())
    }

    pub(super) fn tenure(&self) -> Tenure {
        self.held.ownership.as_ref().map(|(_, owned)| owned.tenure()).unwrap_or_default()
    }

    /// The scope's template. If that has been taken out of the settings, the scope's files must
    /// still be saved, and the default one does for that.
    pub fn template(&self) -> &Template {
        let settings = &self.core.settings;
        self.held
            .record
            .as_ref()
            .and_then(|record| settings.template(&record.template).ok())
            .unwrap_or(&settings.sandbox)
    }

    pub async fn ensure_record(&mut self, template: &str) -> Result<Fence> {
        if self.held.record.is_none() {
            // An earlier try may have been cut short after its write.
            self.tenure().check()?;
            let existing = self.core.catalog.claim_scope(&self.scope).await?;
            self.tenure().check()?;
            self.held.record = Some(match existing {
                Some(record) => record,
                None => self.core.catalog.create_scope(&self.scope, template).await?,
            });
        }
        self.fence()
    }

    pub(super) async fn claim(&mut self, deadline: Instant) -> Result<Claimed> {
        self.held = Held::default();
        let core = self.core.clone();
        let owned = core
            .catalog
            .ownership
            .claim(&ownership_key(&self.scope), deadline)
            .await?
            .ok_or(Error::ScopeBusy)?;
        let (wanted, lost, notices) = (owned.wanted(), owned.lost(), self.notices.clone());
        let watcher = core.io.spawn(async move {
            tokio::join!(
                wanted.map(|()| notices(Notice::Wanted)),
                lost.map(|()| notices(Notice::Deposed))
            );
        });
        self.held.ownership = Some((watcher, owned));
        // A store that is down must not keep anybody from an unsaved container, or from a delete.
        match reconcile::reconcile(&core, &self.scope).await {
            Ok(reconciled) => self.held.stored.published = reconciled.published,
            Err(_) => self.held.is_unreconciled = true,
        }
        let record = core.catalog.claim_scope(&self.scope).await?;
        // Paused in between, this process could have raised the epoch after a later owner did.
        self.tenure().check()?;
        self.held.record = record;

        if let Ok(fence) = self.fence() {
            self.held.services =
                core.catalog.services(&fence.scope_id).await?.into_iter().collect();
            let in_use = core
                .catalog
                .containers_of(&fence.scope_id)
                .await?
                .into_iter()
                .find(|record| record.in_use);
            self.held.is_in_use_elsewhere =
                in_use.as_ref().is_some_and(|record| record.replica != core.catalog.replica);
            if let Some(record) = in_use.filter(|_| !self.held.is_in_use_elsewhere) {
                self.adopt(Container::recorded(&core, &record, self.template()));
                self.held.untidy = true;
                self.remove_if_stopped_and_expendable().await;
            }
        }
        Ok(Claimed {
            leftover: self.held.container.is_some(),
            timers: self.template().timers(),
            moves_between_machines: core.catalog.is_shared(),
        })
    }

    pub(super) fn adopt(&mut self, container: Container) {
        let (core, scope, notices) =
            (Arc::downgrade(&self.core), self.scope.clone(), self.notices.clone());
        let template = self.template();
        let allowed = (template.network == Network::Allowlist).then(|| template.allow.clone());
        container.link.bind_to(self.tenure());
        let attachments = container.attachments.clone();
        container.link.listen(move |event| {
            let Some(core) = core.upgrade() else { return };
            match event {
                LinkEvent::Attached(connection) => {
                    attachments.fetch_add(1, SeqCst);
                    let Some(allowed) = allowed.clone() else { return };
                    let (events, scope) = (Arc::downgrade(&core), scope.clone());
                    let tell = move |kind| drop(events.upgrade().inspect(|core| core.events.publish(&scope, kind)));
                    core.io.detach(network::offer_proxy(connection, allowed, Arc::new(tell)));
                }
                LinkEvent::Died(error) => {
                    tracing::warn!(%scope, %error, "the container died");
                    core.metrics.failed("container", &error);
                    core.events.publish(&scope, EventKind::ContainerDied(error));
                    notices(Notice::Died);
                }
                LinkEvent::ServiceFailed { name, error } => {
                    tracing::warn!(%scope, service = name, code = error.code(), "a service failed");
                    core.metrics.failed("service", &error);
                    core.events.publish(&scope, EventKind::ServiceFailed { name, error });
                }
                LinkEvent::DiskFilled { used } => {
                    tracing::warn!(%scope, used, "the sandbox kept filling the disk, so its processes were killed");
                    core.events.publish(&scope, EventKind::DiskFilled { used });
                }
            }
        });
        self.held.container = Some(container);
    }

    /// Removes the container, whatever it holds.
    pub async fn remove_container(&mut self) -> Result<()> {
        self.begin_removal().await?;
        self.finish_removal().await
    }

    /// From its end, the scope has no container, though the engine may still be removing it.
    pub(super) async fn begin_removal(&mut self) -> Result<()> {
        self.core.ports.close(&self.scope);
        if let Some(creating) = &mut self.held.creating {
            // Its caller has had its error, or has stopped waiting for it.
            drop(creating.await);
            self.held.creating = None;
        }
        if self.held.container.is_some() {
            self.finish_earlier_removal().await;
        }
        let (Ok(fence), Some(container)) = (self.fence(), &mut self.held.container) else {
            return Ok(());
        };
        let (name, blocked) = (container.link.name.clone(), container.link.is_blocked());
        if container.in_use {
            // First, so that a half-removed container is never taken for the scope's files.
            self.core.catalog.assign_container(&fence, &name, &container.facts, None).await?;
        }
        self.held.container = None;
        let core = self.core.clone();
        self.held.removing = Some(self.core.io.detach(async move {
            let removal = discard_container(&core, &name);
            // The engine cannot finish until whoever blocks the container's output lets go.
            if blocked {
                let doing = "removing a container that something else is attached to";
                within(BLOCKED_REMOVAL, doing, removal).await
            } else {
                removal.await
            }
        }));
        Ok(())
    }

    pub(super) async fn finish_removal(&mut self) -> Result<()> {
        let Some(removing) = &mut self.held.removing else { return Ok(()) };
        let removed = removing.await;
        self.held.removing = None;
        removed?
    }

    async fn finish_earlier_removal(&mut self) {
        if let Err(error) = self.finish_removal().await {
            tracing::warn!(%error, "an old container is left for collection");
        }
    }

    /// Stops an unsaved container, which keeps its files.
    pub(super) async fn halt(&mut self) -> Result<()> {
        let Some(container) = self.held.container.take() else { return Ok(()) };
        container.link.detach();
        self.core.engine.stop(&container.link.name).await
    }

    pub(super) async fn disown(&mut self) -> Result<()> {
        self.core.ports.close(&self.scope);
        let remembered = self.remember_container().await;
        self.held.container = None;
        self.finish_earlier_removal().await;
        let tidied = remembered.and(self.tidy().await);
        self.held = Held::default();
        tidied
    }

    /// Keeps a scope within its retention even if no long-lived process ever sees it.
    async fn tidy(&mut self) -> Result<()> {
        let Ok(fence) = self.fence() else { return Ok(()) };
        // Their removal failed earlier, and nobody else may try while the scope is owned.
        for container in
            self.core.catalog.containers_of(&fence.scope_id).await?.iter().filter(|container| {
                !container.holds_work() && container.replica == self.core.catalog.replica
            })
        {
            if let Err(error) = within(
                BLOCKED_REMOVAL,
                "removing an old container",
                discard_unused(&self.core, container),
            )
            .await
            {
                tracing::warn!(%error, "an old container is left for collection");
            }
        }
        match self.core.catalog.scope(&self.scope).await? {
            // Its first start or import failed, and should leave no trace.
            Some(summary)
                if summary.head.is_none()
                    && !reconcile::reconcile_id(&self.core, &fence.scope_id).await?.has_changed
                    && self.core.catalog.snapshots(&fence.scope_id).await?.is_empty()
                    && !self.has_work_elsewhere().await? =>
            {
                self.erase().await
            }
            _ if self.core.settings.gc_interval.is_zero() => Ok(()),
            Some(_) if self.held.untidy => super::collect::collect_scope(self).await.map(drop),
            Some(_) if self.held.stored.has_committed => {
                super::collect::collect_if_due(self).await.map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Deletes the scope: its containers, then its record, then its packs.
    pub async fn erase(&mut self) -> Result<()> {
        let (core, fence) = (self.core.clone(), self.fence()?);
        self.remove_container().await?;
        for container in core.catalog.containers_of(&fence.scope_id).await? {
            self.abandon(&container).await?;
        }
        core.catalog.delete_scope(&fence).await?;
        self.held = Held { ownership: self.held.ownership.take(), ..Held::default() };
        reconcile::erase(&core, &fence.scope_id, Some(&self.scope)).await
    }
}
