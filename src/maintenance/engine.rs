//! Removes this store's containers, volumes and image tags that nothing needs.

use std::collections::HashSet;

use tokio::time::Instant;

use super::{Garbage, GarbageKind, Mode};
use crate::Result;
use crate::catalog::ContainerRecord;
use crate::driver::{GUEST_LOCK, discard_container, ownership_key, pool_key};
use crate::instance::Core;

pub(super) async fn sweep(core: &Core, mode: Mode) -> Result<Vec<Garbage>> {
    // The engine is read before the catalog, in which everything is recorded before it is made.
    let (volumes, tags) = (core.engine.unused_volumes().await?, core.engine.kept_images().await?);
    let (recorded, needed) = (recorded_names(core).await?, core.catalog.images_in_use().await?);
    let mut garbage = containers(core, mode).await?;
    for (volume, _) in volumes
        .iter()
        .filter(|(_, container)| container.as_ref().is_none_or(|name| !recorded.contains(name)))
    {
        if mode == Mode::Remove {
            core.engine.remove_volume(volume).await?;
        }
        garbage.push(GarbageKind::Volume.named(None, volume, 0));
    }
    for (tag, _) in tags.iter().filter(|(_, image)| !needed.contains(image)) {
        if mode == Mode::Remove {
            core.engine.release_image(tag).await?;
        }
        garbage.push(GarbageKind::ImageTag.named(None, tag, 0));
    }
    Ok(garbage)
}

async fn recorded_names(core: &Core) -> Result<HashSet<String>> {
    Ok(core.catalog.all_containers().await?.into_iter().map(|record| record.name).collect())
}

/// The key whose owner may still have a use for a container that holds no scope's files.
fn guardian(record: &ContainerRecord) -> Option<String> {
    record
        .scope
        .as_ref()
        .map(ownership_key)
        .or_else(|| record.holder.as_deref().map(pool_key))
        .filter(|_| !record.holds_work())
}

pub(super) async fn containers(core: &Core, mode: Mode) -> Result<Vec<Garbage>> {
    let mut garbage = Vec::new();
    let mut discard = async |name: &str| {
        garbage.push(GarbageKind::Container.named(None, name, 0));
        if mode == Mode::Remove { discard_container(core, name).await } else { Ok(()) }
    };
    for record in core.catalog.containers().await? {
        let Some(key) = guardian(&record) else { continue };
        let Some(_owned) = core.catalog.ownership.claim(&key, Instant::now()).await? else {
            continue;
        };
        // Its owner may have put it to use just before letting go.
        if core
            .catalog
            .containers()
            .await?
            .iter()
            .any(|now| now.name == record.name && guardian(now).as_ref() == Some(&key))
        {
            discard(&record.name).await?;
        }
    }
    if !unrecorded(core).await?.is_empty()
        && let Some(_no_helper) = core.catalog.ownership.claim(GUEST_LOCK, Instant::now()).await?
    {
        for name in unrecorded(core).await? {
            discard(&name).await?;
        }
    }
    Ok(garbage)
}

async fn unrecorded(core: &Core) -> Result<Vec<String>> {
    let mut names = core.engine.containers().await?;
    let recorded = recorded_names(core).await?;
    names.retain(|name| !recorded.contains(name));
    names.sort();
    Ok(names)
}
