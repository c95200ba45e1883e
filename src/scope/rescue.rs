//! Deals with containers that their scope has gone on without, after a takeover or a power cut.

use std::sync::Arc;

use tokio::time::Instant;

use super::capture::{Capture, Destination, capture};
use super::container::{Container, discard_container};
use super::reconcile::{Reconciled, reconcile_and_publish, reconcile_id};
use crate::model::{Error, EventKind, Origin, Result};
use crate::scope::Core;
use crate::scope::pinned::Pin;
use crate::settings::Template;
use crate::store::catalog::{ContainerRecord, ContainerState, NewSnapshot};
use crate::store::records;
use crate::store::snapshot::{Index, Space};

/// Keeps what a stranded container of this replica holds as a side snapshot, and removes it. Gives
/// the snapshot's number, unless the container had nothing new.
///
/// It does not claim the scope, since that would take the sandbox and the services from its owner.
pub async fn rescue(core: &Arc<Core>, record: &ContainerRecord) -> Result<Option<u64>> {
    let Some(scope) = &record.scope else { return Ok(None) };
    let key = format!("rescue\n{}", record.name);
    let _only_one =
        core.catalog.ownership.claim(&key, Instant::now()).await?.ok_or(Error::ScopeBusy(None))?;
    let pin = Pin::open(core, scope).await?;
    let settings = core.settings.get();
    let template = settings.template(&pin.scope.template).unwrap_or(&settings.sandbox);
    let mut container = Container::recorded(core, record.clone(), template);
    container.link.log_under(scope.root_span());
    let saved = save_beside(core, record, &mut container, template, &pin).await;
    pin.close().await;
    match saved {
        Ok(number) => discard_container(core, &record.name).await.map(|()| number),
        // Its record has changed since it was read. If it is still stranded, the next pass has it.
        Err(Error::SaveCancelled) => Ok(None),
        Err(error) => {
            core.events.publish(scope, EventKind::SaveFailed(error.clone()));
            let noted = core
                .catalog
                .set_container_error(&record.name, &record.state, Some(error.to_string()))
                .await;
            if let Err(error) = container.halt().await {
                tracing::warn!(%scope, %error, "could not stop a container that is not yet rescued");
            }
            noted.and(Err(error))
        }
    }
}

async fn save_beside(
    core: &Arc<Core>,
    record: &ContainerRecord,
    container: &mut Container,
    template: &Template,
    pin: &Pin,
) -> Result<Option<u64>> {
    let (scope, scope_id) = (&pin.scope.scope, &pin.scope.id);
    // Without a pin, its new packs could be collected as strays.
    pin.taken.clone()?;
    let records = core.catalog.containers_of(scope_id).await?;
    let state = records.into_iter().find(|now| now.name == record.name).map(|now| now.state);
    let Some(ContainerState::Stranded { head: stranded_at, .. }) = state else {
        return Err(Error::SaveCancelled);
    };
    // With the latest epoch, which shuts the container's former owner out.
    container
        .link
        .set_epoch(core.catalog.standing(scope_id).await?.map_or(0, |now| now.fence.epoch));
    let boot = match container.revive(None).await {
        Err(Error::SandboxLost { removed: true, .. })
            if record.facts.engine_id == core.engine.info().await?.id =>
        {
            return Ok(None);
        }
        revived => revived?,
    };
    container.stop_processes(Some(template.service_grace)).await?;
    let mut index = pin.objects().await?;
    if index.base_damage().await?.is_some() {
        index = Index::load(index.space, index.packs, None).await?;
    }
    let (space, has_source) = (index.space.clone(), index.base.is_some());
    let (mut needed, files, limits) =
        (index.packs.clone(), space.files().await?, template.limits());
    needed.retain(|pack| pack.trusted && Space::lists_whole(&files, pack));
    let destination = Destination {
        scope: scope.clone(),
        index: index.into(),
        base: None,
        limits,
        origin: Origin::Rescue,
    };
    let Capture { content, written, .. } =
        capture(core, container, Some(&boot.id), None, destination).await?;
    // If the head's own files had to be stored again, this container had the only good copy.
    let is_head =
        core.catalog.head(scope_id).await?.is_some_and(|head| head.content.root == content.root);
    if content.root.to_string() == stranded_at && (written.packs.is_empty() || !is_head) {
        written.discard(&space).await;
        // The snapshot that it matches may be in the catalog alone.
        return reconcile_and_publish(core, scope_id.clone()).await.map(|()| None);
    }
    // A pin lapses while its process is paused, and the owner may then have collected any of these.
    let are_whole = |files: &[_]| {
        needed.iter().chain(&written.packs).all(|pack| Space::lists_whole(files, pack))
    };
    if !are_whole(&space.files().await?) {
        written.discard(&space).await;
        return Err(Error::Corrupt("a pack went missing during a rescue".into()));
    }
    let (root, content) = (content.root, NewSnapshot { bytes_written: written.bytes(), ..content });
    // A new revision in a catalog that has gone back would hide that it has.
    let Reconciled { published, has_changed: false, .. } = reconcile_id(core, scope_id).await?
    else {
        return Err(Error::SaveCancelled);
    };
    let snapshot = core
        .catalog
        .commit_beside(
            scope_id,
            (published, &needed, has_source),
            &record.name,
            content,
            &written.packs,
        )
        .await?
        .number;
    tracing::warn!(%scope, snapshot, "work that had no receipt is kept as a side snapshot");
    core.events.publish(scope, EventKind::Rescued { snapshot });
    records::publish(&core.catalog, &space).await?;
    // A catalog that has gone back meanwhile has forgotten the snapshot and the pin.
    let files = space.files().await?;
    let published = records::read(&space, records::newest(&files)).await?.snapshots;
    let is_kept = published.iter().any(|kept| kept.content.root == root) && are_whole(&files);
    is_kept.then_some(Some(snapshot)).ok_or(Error::SaveCancelled)
}
