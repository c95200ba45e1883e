//! Takes a scope, gives it up, and deletes it.

use std::sync::Arc;

use holdover_actors::machine::Claimed;
use holdover_actors::{Notices, Scope};
use tokio::time::Instant;

use super::claim::Claim;
use super::services::Services;
use super::slot::Slot;
use super::stored::Stored;
use super::{Core, forks, reconcile};
use crate::model::{Error, EventKind, Result};
use crate::store::catalog::ContainerState;
use crate::store::records;

/// What the owner of one scope knows, and the only way to change the scope.
pub struct Owner {
    pub core: Arc<Core>,
    pub(super) slot: Slot,
    pub(super) stored: Stored,
    pub(super) services: Services,
    /// That of the latest lease, until its changes have been saved.
    pub(super) label: Option<String>,
    /// Last, so that the lock is dropped last.
    pub(super) claim: Claim,
}

impl Owner {
    pub(super) fn new(core: Arc<Core>, scope: Scope, notices: Notices) -> Self {
        let claim = Claim::new(core.clone(), scope, notices);
        Self {
            core,
            slot: Slot::default(),
            stored: Stored::default(),
            services: Services::default(),
            label: None,
            claim,
        }
    }

    #[cfg(test)]
    pub fn container(&self) -> Result<&super::Container> {
        self.slot.get()
    }

    fn forget_everything(&mut self) {
        *self = Self::new(self.core.clone(), self.claim.scope.clone(), self.claim.notices.clone());
    }

    /// Claims the scope, and adopts the container that an earlier owner may have left.
    pub(super) async fn take(&mut self, deadline: Instant) -> Result<Claimed> {
        self.forget_everything();
        self.stored.published = self.claim.take(deadline).await?;
        if self.claim.record.is_some() {
            self.services = Services::load(&self.claim).await?;
            self.slot.load(&self.claim).await?;
        }
        if self.slot.in_use().is_some() {
            self.stored.is_untidy = true;
            self.remove_if_stopped_and_expendable().await;
        }
        Ok(Claimed {
            leftover: self.slot.container.is_some(),
            timers: self.claim.template().timers(),
            moves_between_machines: self.claim.can_lapse() && !self.core.engine.nature().is_shared,
        })
    }

    pub(super) async fn disown(&mut self) -> Result<()> {
        // A head that only the catalog has may yet be lost, and the container is then its only copy.
        let is_published =
            self.claim.fence().is_ok_and(|fence| self.stored.published >= fence.revision);
        let head = self.stored.known_head().flatten().filter(|_| is_published);
        let head = head.map(|head| head.content.root.to_string());
        let remembered = self.slot.let_go(&self.claim, head.unwrap_or_default()).await;
        let tidied = remembered.and(self.tidy().await);
        self.forget_everything();
        tidied
    }

    /// Keeps a scope within its retention even if no long-lived process ever sees it.
    async fn tidy(&mut self) -> Result<()> {
        let (Ok(scope_id), catalog) = (self.claim.scope_id(), &self.core.catalog) else {
            return Ok(());
        };
        self.slot.remove_unused(&self.claim).await?;
        match catalog.scope(&self.claim.scope).await? {
            // Its first start or import failed, and should leave no trace.
            Some(summary)
                if summary.head.is_none()
                    && !reconcile::reconcile_id(&self.core, scope_id).await?.has_changed
                    && catalog.snapshots(scope_id).await?.is_empty()
                    && !self.has_work_elsewhere().await? =>
            {
                self.erase().await
            }
            _ if self.claim.settings.gc_interval.is_zero() => Ok(()),
            Some(_) if self.stored.is_untidy || self.stored.has_committed => {
                if self.is_collection_due().await? {
                    self.collect().await.map(drop)
                } else {
                    Ok(())
                }
            }
            _ => Ok(()),
        }
    }

    /// Whether a container that this owner does not hold may have files that no snapshot has.
    pub async fn has_work_elsewhere(&self) -> Result<bool> {
        let own = self.slot.container.as_ref().map(|container| &container.link.name);
        let containers = self.core.catalog.containers_of(self.claim.scope_id()?).await?;
        Ok(containers.iter().any(|record| record.state.holds_work() && Some(&record.name) != own))
    }

    /// Removes the container of a scope that has been saved.
    pub async fn remove_container(&mut self) -> Result<()> {
        self.claim.record()?;
        self.slot.spare_unsaved_elsewhere(&self.claim).await?;
        self.slot.remove(&self.claim).await?;
        self.remove_parked().await
    }

    pub async fn remove_parked(&mut self) -> Result<()> {
        self.slot.abandon(&self.claim, ContainerState::is_parked).await
    }

    /// Gives up the scope's container, wherever that is. With none, gives up the stranded ones.
    pub async fn discard(&mut self) -> Result<()> {
        if self.slot.container.is_some() {
            return self.slot.remove(&self.claim).await;
        }
        let is_elsewhere = self.slot.is_elsewhere;
        self.slot
            .abandon(&self.claim, |state| {
                state.is_in_use() || state.is_parked() || (state.holds_work() && !is_elsewhere)
            })
            .await
    }

    pub async fn delete(&mut self) -> Result<()> {
        // A catalog that has gone back may give the name to an earlier scope, and this one would stay.
        match self.require_compared().await {
            // Deleting is the way out for a scope whose records are damaged.
            Ok(()) | Err(Error::Corrupt(_)) => {}
            Err(error) => return Err(error),
        }
        self.erase().await?;
        self.core.turns.forget(&self.claim.scope);
        self.core.events.publish(&self.claim.scope, EventKind::Deleted);
        Ok(())
    }

    /// Removes the scope's containers, then its name, and then its packs unless a fork needs them.
    async fn erase(&mut self) -> Result<()> {
        let (core, fence, name) =
            (self.core.clone(), self.claim.strict_fence()?, self.claim.scope.clone());
        self.slot.remove(&self.claim).await?;
        self.slot.abandon(&self.claim, |_| true).await?;
        core.catalog.hide_scope(&fence).await?;
        (self.slot, self.stored, self.services) = Default::default();
        core.pool.note_commit(&self.claim.settings, &name);
        let erased = async {
            if forks::erase_unless_forked(&core, &fence.scope_id, Some(&name)).await? {
                return Ok(());
            } else if reconcile::reconcile_id(&core, &fence.scope_id).await?.has_changed {
                return Err(Error::OwnershipLost);
            }
            match self.stored.publish(&mut self.claim).await {
                // A collection has taken it up already.
                Err(Error::OwnershipLost) if core.catalog.is_hidden(&fence.scope_id).await? => {
                    records::publish(&core.catalog, &core.store.space(&fence.scope_id)).await?
                }
                published => published?,
            }
            core.store.delete(&records::name_path(&core.catalog.store_id, &name)).await
        };
        let erased = erased.await;
        (self.stored, self.claim.record) = Default::default();
        erased
    }
}
