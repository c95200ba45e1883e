//! Deals with containers that their scope has gone on without, after a takeover or a power cut.

use std::sync::Arc;

use holdover_guest::protocol::Request;
use tokio::time::Instant;

use super::Owner;
use super::capture::{Capture, Destination, capture};
use super::container::{Container, discard_container};
use crate::model::{Error, EventKind, Origin, Result};
use crate::scope::Core;
use crate::scope::pinned::Pin;
use crate::store::catalog::{ContainerRecord, NewSnapshot};
use crate::store::records;
use crate::store::snapshot::Space;

impl Owner {
    /// Sets aside another replica's container, so that it is never saved over a newer head. Says
    /// whether there was one.
    pub(super) async fn take_over(&mut self) -> Result<bool> {
        if !self.held.is_in_use_elsewhere {
            return Ok(false);
        }
        self.spare_unsaved_elsewhere().await?;
        self.core.catalog.strand_container(&self.fence()?).await?;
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
}

/// Keeps what a stranded container of this replica holds as a side snapshot, and removes it. Gives
/// the snapshot's number, unless the container had nothing new.
///
/// It does not claim the scope, since that would take the sandbox and the services from its owner.
pub async fn rescue(core: &Arc<Core>, record: &ContainerRecord) -> Result<Option<u64>> {
    let Some(scope) = &record.scope else { return Ok(None) };
    let key = format!("rescue\n{}", record.name);
    let _only_one =
        core.catalog.ownership.claim(&key, Instant::now()).await?.ok_or(Error::ScopeBusy)?;
    let pin = Pin::open(core, scope).await?;
    let saved = save_beside(core, record, &pin).await;
    pin.close().await;
    match saved {
        Ok(number) => discard_container(core, &record.name).await.map(|()| number),
        // It was discarded, or rescued by another process, since its record was read.
        Err(Error::SaveCancelled) => Ok(None),
        Err(error) => {
            core.events.publish(scope, EventKind::SaveFailed(error.clone()));
            let noted = core.catalog.set_rescue_error(&record.name, error.to_string()).await;
            noted.and(core.engine.stop(&record.name).await).and(Err(error))
        }
    }
}

async fn save_beside(core: &Arc<Core>, record: &ContainerRecord, pin: &Pin) -> Result<Option<u64>> {
    let (scope, scope_id) = (&pin.scope.scope, &pin.scope.id);
    let is_stranded = |now: &ContainerRecord| now.name == record.name && now.stranded_at.is_some();
    if !core.catalog.containers_of(scope_id).await?.iter().any(is_stranded) {
        return Err(Error::SaveCancelled);
    }
    let template = core.settings.template(&pin.scope.template).unwrap_or(&core.settings.sandbox);
    let container = Container::recorded(core, record, template);
    match container.link.revive().await {
        Err(Error::SandboxLost { removed: true, .. })
            if record.facts.engine_id == core.engine.info().await?.id =>
        {
            return Ok(None);
        }
        revived => revived?,
    }
    let service_grace_ms = Some(template.service_grace.as_millis() as u64);
    container.link.open(Request::Stop { service_grace_ms }).await?.done().await?;
    let (space, index) = pin.objects().await?;
    let (mut needed, files, limits) =
        (index.packs.clone(), space.files().await?, template.limits());
    needed.retain(|pack| pack.trusted && Space::lists_whole(&files, pack));
    let destination = Destination {
        scope: scope.clone(),
        space: space.clone(),
        index: index.into(),
        base: None,
        limits,
        origin: Origin::Rescue,
    };
    let Capture { content, written, .. } =
        capture(core, &container.link, &record.facts, None, destination).await?;
    // If the head's own files had to be stored again, this container had the only good copy.
    let is_head =
        core.catalog.head(scope_id).await?.is_some_and(|head| head.content.root == content.root);
    if Some(content.root.to_string()) == record.stranded_at
        && (written.packs.is_empty() || !is_head)
    {
        written.discard(&space).await;
        return Ok(None);
    }
    // A pin lapses while its process is paused, and the owner may then have collected any of these.
    needed.extend(written.packs.iter().cloned());
    let files = space.files().await?;
    if !needed.iter().all(|pack| Space::lists_whole(&files, pack)) {
        written.discard(&space).await;
        return Err(Error::Corrupt("a pack went missing during a rescue".into()));
    }
    let content = NewSnapshot { bytes_written: written.bytes(), ..content };
    let snapshot =
        core.catalog.commit_beside(scope_id, &record.name, content, &written.packs).await?.number;
    tracing::warn!(%scope, snapshot, "work that had no receipt is kept as a side snapshot");
    core.events.publish(scope, EventKind::Rescued { snapshot });
    records::publish(&core.catalog, &space).await.map(|_| Some(snapshot))
}
