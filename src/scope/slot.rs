//! The scope's container, if it has one, and the catalog's record of it.

use std::sync::Arc;
use std::time::Duration;

use holdover_actors::Notice;
use tokio::task::JoinHandle;

use super::claim::Claim;
use super::{Container, discard_container, discard_unused};
use crate::guest::{Link, LinkEvent};
use crate::model::{Error, EventKind, Result};
use crate::network::{self, Narrowing};
use crate::settings::Network;
use crate::store::catalog::{ContainerRecord, ContainerState};
use crate::support::runtime::within;

/// How long an owner that is on its way out waits for an old container's removal.
const REMOVING_OLD: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Slot {
    pub container: Option<Container>,
    /// Whether a replica that no longer owns the scope has the container with its files.
    pub is_elsewhere: bool,
    /// A request to make the container, which must end before the container can be removed.
    creating: Option<JoinHandle<Result<()>>>,
    /// The removal of the container before, which a lease did not wait for.
    removing: Option<JoinHandle<Result<()>>>,
}

fn no_container() -> Error {
    Error::sandbox_removed("its container was removed")
}

fn leave_for_collection(removed: Result<()>) {
    if let Err(error) = removed {
        tracing::warn!(%error, "an old container is left for collection");
    }
}

impl Slot {
    pub fn get(&self) -> Result<&Container> {
        self.container.as_ref().ok_or_else(no_container)
    }

    pub fn get_mut(&mut self) -> Result<&mut Container> {
        self.container.as_mut().ok_or_else(no_container)
    }

    /// The container, if it holds the scope's files.
    pub fn in_use(&self) -> Option<&Container> {
        self.container.as_ref().filter(|container| container.state.is_in_use())
    }

    pub fn link(&self) -> Result<Arc<Link>> {
        Ok(self.get()?.link.clone())
    }

    /// Finds out from the catalog where the scope's files are.
    pub async fn load(&mut self, claim: &Claim) -> Result<()> {
        let records = claim.core.catalog.containers_of(claim.scope_id()?).await?;
        let Some(record) = records.into_iter().find(|record| record.state.is_in_use()) else {
            return Ok(());
        };
        if record.replica != claim.core.catalog.replica {
            if !claim.core.can_adopt(&record).await? {
                self.is_elsewhere = true;
                return Ok(());
            }
            claim.core.catalog.adopt_container(claim.fence()?, &record.name).await?;
        }
        let container = Container::recorded(&claim.core, record, claim.template());
        container.narrow(Narrowing::Unknown);
        self.adopt(claim, container)
    }

    /// Takes a container, and passes on what its guest reports.
    pub fn adopt(&mut self, claim: &Claim, container: Container) -> Result<()> {
        let (weak, scope) = (Arc::downgrade(&claim.core), claim.scope.clone());
        let report = move |kind| drop(weak.upgrade().inspect(|core| core.report(&scope, kind)));
        let (io, notices) = (claim.core.io.clone(), claim.notices.clone());
        let proxy = (claim.template().network == Network::Allowlist).then(|| {
            let rules = network::Rules {
                settings: claim.core.settings.subscribe(),
                template: claim.record.as_ref().map(|it| it.template.clone()).unwrap_or_default(),
                narrowing: container.narrowing.subscribe(),
                lent: container.lent.subscribe(),
            };
            let (authority, publish) = (claim.core.authority.clone(), Box::new(report.clone()));
            Arc::new(network::Proxy { rules, authority, publish })
        });
        container.link.log_under(claim.scope.root_span());
        container.link.bind_to(claim.tenure());
        container.link.set_epoch(claim.fence()?.epoch);
        container.link.listen(move |event| match event {
            LinkEvent::Connected(connection) => {
                proxy.clone().map(|proxy| io.detach(proxy.offer(connection)));
            }
            LinkEvent::Died(error) => {
                report(EventKind::ContainerDied(error));
                notices(Notice::Died);
            }
            LinkEvent::Terminating => {
                tracing::warn!("the engine is about to remove the sandbox, so it is saved now");
                notices(Notice::Terminating);
            }
            LinkEvent::Reported(kind) => {
                let is_change = matches!(kind, EventKind::ChangesMissed { .. });
                report(kind);
                if is_change {
                    notices(Notice::Changed);
                }
            }
        });
        self.container = Some(container);
        Ok(())
    }

    /// Runs the request that makes the container to its end, even if this is cancelled.
    pub async fn create(
        &mut self,
        claim: &Claim,
        request: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Result<()> {
        let created = self.creating.insert(claim.core.io.detach(request)).await;
        self.creating = None;
        created?
    }

    /// Tells the catalog the container's state and boot.
    pub async fn record(&mut self, claim: &Claim) -> Result<()> {
        self.note_dirty(None);
        claim
            .core
            .catalog
            .assign_container(claim.fence()?, &self.get()?.record(&claim.core))
            .await?;
        self.note_dirty(Some(true));
        Ok(())
    }

    /// Tells the catalog whether anything may write in the container before its next save.
    pub async fn set_dirty(&mut self, claim: &Claim, dirty: bool) -> Result<()> {
        self.note_dirty(None);
        claim.core.catalog.set_dirty(claim.fence()?, dirty).await?;
        self.note_dirty(Some(dirty));
        Ok(())
    }

    pub fn note_dirty(&mut self, dirty: Option<bool>) {
        self.container.iter_mut().for_each(|container| container.dirty = dirty);
    }

    /// Tells other processes, through the catalog, how the last save ended.
    pub async fn note_save(&mut self, claim: &Claim, error: Option<&Error>) {
        let Some(Container { link, state, .. }) = &mut self.container else { return };
        let error = error.map(Error::to_string);
        if state.is_in_use() && (state.has_failed() || error.is_some()) {
            match claim.core.catalog.set_container_error(&link.name, state, error.clone()).await {
                Ok(()) => *state = ContainerState::InUse { error },
                Err(error) => {
                    tracing::warn!(%error, "could not note the outcome of a save in the catalog")
                }
            }
        }
    }

    /// Removes the container, whatever it holds.
    pub async fn remove(&mut self, claim: &Claim) -> Result<()> {
        self.begin_removal(claim).await?;
        self.finish_removal().await
    }

    /// From its end, the scope has no container, though the engine may still be removing it.
    pub async fn begin_removal(&mut self, claim: &Claim) -> Result<()> {
        let core = claim.core.clone();
        core.ports.close(&claim.scope);
        if let Some(creating) = &mut self.creating {
            // Its caller has had its error, or has stopped waiting for it.
            drop(creating.await);
            self.creating = None;
        }
        let Some(record) = self.container.as_ref().map(|container| container.record(&core)) else {
            return Ok(());
        };
        leave_for_collection(self.finish_removal().await);
        let name = record.name.clone();
        if record.state.is_in_use() {
            // First, so that a half-removed container is never taken for the scope's files.
            let emptied = ContainerRecord { state: ContainerState::Empty, ..record };
            self.note_dirty(None);
            core.catalog.assign_container(&claim.strict_fence()?, &emptied).await?;
        }
        self.container = None;
        self.removing =
            Some(claim.core.io.detach(async move { discard_container(&core, &name).await }));
        Ok(())
    }

    pub async fn finish_removal(&mut self) -> Result<()> {
        let Some(removing) = &mut self.removing else { return Ok(()) };
        let removed = removing.await;
        self.removing = None;
        removed?
    }

    /// Like [`Self::remove`], for a container that is lost. The lifecycle must hear that it is gone
    /// even if its remains cannot be cleared.
    pub async fn forget_lost(&mut self, claim: &Claim) -> Result<()> {
        self.begin_removal(claim).await?;
        leave_for_collection(self.finish_removal().await);
        Ok(())
    }

    /// Fails, and removes the container, if it was never fully restored.
    pub async fn require_whole(&mut self, claim: &Claim) -> Result<()> {
        if self.in_use().is_none() {
            self.forget_lost(claim).await?;
        }
        self.get().map(drop)
    }

    /// Frees an unsaved container's place, and keeps its files.
    pub async fn halt(&mut self) -> Result<()> {
        let Some(container) = self.container.take() else { return Ok(()) };
        container.halt().await
    }

    /// Leaves the container to the next owner. A catalog that has gone back in time may have given
    /// the scope away without knowing of it, so there it is recorded as stranded at `head`.
    pub async fn let_go(&mut self, claim: &Claim, head: String) -> Result<()> {
        claim.core.ports.close(&claim.scope);
        let record =
            self.in_use().filter(|_| claim.can_lapse()).map(|ours| ours.record(&claim.core));
        self.container = None;
        leave_for_collection(self.finish_removal().await);
        let Some(record) = record else { return Ok(()) };
        let stranded =
            ContainerRecord { state: ContainerState::Stranded { head, error: None }, ..record };
        claim.core.catalog.remember_container(claim.scope_id()?, &stranded).await
    }

    /// Removes containers whose removal failed earlier. Nobody else may try while the scope is owned.
    pub async fn remove_unused(&self, claim: &Claim) -> Result<()> {
        let records = claim.core.catalog.containers_of(claim.scope_id()?).await?;
        if claim.tenure().check().is_err() {
            // A later owner may be filling one of them.
            return Ok(());
        }
        for record in records {
            let is_unused = !record.state.holds_work() && !record.state.is_parked();
            if is_unused && record.replica == claim.core.catalog.replica {
                let removal = discard_unused(&claim.core, record);
                leave_for_collection(
                    within(REMOVING_OLD, "removing an old container", removal).await,
                );
            }
        }
        Ok(())
    }

    /// Gives up the work of the scope's containers that `is_chosen` picks, on every replica.
    pub async fn abandon(
        &self,
        claim: &Claim,
        is_chosen: impl Fn(&ContainerState) -> bool,
    ) -> Result<()> {
        let core = &claim.core;
        for record in core.catalog.containers_of(claim.scope_id()?).await? {
            if is_chosen(&record.state) {
                core.catalog.abandon_container(&claim.strict_fence()?, &record.name).await?;
                if record.replica == core.catalog.replica {
                    discard_container(core, &record.name).await?;
                }
            }
        }
        Ok(())
    }

    /// Strands another replica's container, so that it is never saved over a newer head.
    pub async fn take_over(&mut self, claim: &Claim) -> Result<()> {
        if self.is_elsewhere {
            self.spare_unsaved_elsewhere(claim).await?;
            claim.core.catalog.strand_container(&claim.strict_fence()?).await?;
            self.is_elsewhere = false;
            tracing::warn!(scope = %claim.scope, "taking the scope over from another replica, at its last snapshot");
            claim.core.events.publish(&claim.scope, EventKind::TookOver);
        }
        Ok(())
    }

    /// Fails if a replica that is up has unsaved work, since the user can still go in and mend it there.
    pub async fn spare_unsaved_elsewhere(&self, claim: &Claim) -> Result<()> {
        if !self.is_elsewhere {
            return Ok(());
        }
        let replica = claim.core.catalog.replica_with_unsaved(claim.scope_id()?).await?;
        replica.map_or(Ok(()), |replica| Err(Error::UnsavedElsewhere(replica)))
    }
}
