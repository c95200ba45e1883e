//! Deals with containers that are left on one replica after another has taken their scope.

use holdover_guest::protocol::Request;

use super::Owner;
use super::container::{Container, discard_container};
use crate::catalog::{ContainerRecord, NewSnapshot};
use crate::{Error, EventKind, Origin, Result};

impl Owner {
    /// Sets aside another replica's container, so that it is never saved over a newer head. Says
    /// whether there was one.
    pub(super) async fn take_over(&mut self) -> Result<bool> {
        if !self.held.is_in_use_elsewhere {
            return Ok(false);
        }
        self.spare_unsaved_elsewhere().await?;
        let head = self.head().await?.map(|head| head.content.root.to_string());
        self.core.catalog.strand_containers(&self.fence()?, head.unwrap_or_default()).await?;
        self.held.is_in_use_elsewhere = false;
        tracing::warn!(scope = %self.scope, "taking the scope over from another replica, at its last snapshot");
        self.core.events.publish(&self.scope, EventKind::TookOver);
        Ok(true)
    }

    /// A replica that is up can still let the user in to mend what keeps its container unsaved.
    pub async fn spare_unsaved_elsewhere(&self) -> Result<()> {
        if !self.held.is_in_use_elsewhere {
            return Ok(());
        }
        let replica = self.core.catalog.replica_with_unsaved(&self.fence()?.scope_id).await?;
        replica.map_or(Ok(()), |replica| Err(Error::UnsavedElsewhere(replica)))
    }

    /// Whether a container that this owner does not hold may have files that no snapshot has.
    pub async fn has_work_elsewhere(&self) -> Result<bool> {
        let own = self.held.container.as_ref().map(|container| &container.link.name);
        let containers = self.core.catalog.containers_of(&self.fence()?.scope_id).await?;
        Ok(containers.iter().any(|record| record.holds_work() && Some(&record.name) != own))
    }

    /// Gives up the scope's container, wherever that is. With none, gives up the stranded ones.
    pub async fn discard(&mut self) -> Result<()> {
        let fence = self.fence()?;
        if self.held.container.is_some() {
            return self.remove_container().await;
        }
        for record in self.core.catalog.containers_of(&fence.scope_id).await? {
            if record.in_use || (record.holds_work() && !self.held.is_in_use_elsewhere) {
                self.abandon(&record).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn abandon(&self, record: &ContainerRecord) -> Result<()> {
        let (core, fence) = (&self.core, self.fence()?);
        core.catalog.abandon_container(&fence, &record.name).await?;
        if record.replica == core.catalog.replica {
            discard_container(core, &record.name).await
        } else {
            Ok(())
        }
    }

    /// Keeps what this replica's stranded containers hold as side snapshots, and removes them.
    pub async fn rescue(&mut self) -> Result<()> {
        let core = self.core.clone();
        for record in core.catalog.containers_of(&self.fence()?.scope_id).await? {
            if record.replica == core.catalog.replica && record.stranded_at.is_some() {
                if let Err(error) = self.rescue_one(&record).await {
                    self.held.untidy = true;
                    core.events.publish(&self.scope, EventKind::SaveFailed(error.clone()));
                    let noted =
                        core.catalog.set_rescue_error(&record.name, error.to_string()).await;
                    return noted.and(core.engine.stop(&record.name).await).and(Err(error));
                }
                discard_container(&core, &record.name).await?;
            }
        }
        Ok(())
    }

    async fn rescue_one(&mut self, record: &ContainerRecord) -> Result<()> {
        let (core, fence) = (self.core.clone(), self.fence()?);
        let container =
            Container::new(&core, record.name.clone(), record.facts.clone(), self.template());
        match container.link.revive().await {
            Err(Error::SandboxLost { removed: true, .. })
                if record.facts.engine_id == core.engine.info().await?.id =>
            {
                return Ok(());
            }
            revived => revived?,
        }
        let service_grace_ms = Some(self.template().service_grace.as_millis() as u64);
        container.link.open(Request::Stop { service_grace_ms }).await?.done().await?;
        let capture = self.capture(&container.link, &record.facts, None, Origin::Rescue).await?;
        // It may have had nothing unsaved. The packs are then strays.
        if Some(capture.content.root.to_string()) == record.stranded_at {
            self.held.untidy |= !capture.written.packs.is_empty();
            return Ok(());
        }
        let content = NewSnapshot { bytes_written: capture.written.bytes(), ..capture.content };
        self.forget_objects();
        let snapshot = core
            .catalog
            .commit_beside(&fence, &record.name, content, &capture.written.packs)
            .await?
            .number;
        tracing::warn!(scope = %self.scope, snapshot, "work that was unsaved when another replica took over is kept as a side snapshot");
        core.events.publish(&self.scope, EventKind::Rescued { snapshot });
        Ok(())
    }
}
