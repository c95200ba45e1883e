//! Removes this store's containers, volumes, networks and image tags that nothing needs.

use std::collections::HashSet;

use tokio::time::Instant;

use super::Mode;
use crate::engine::{Leftover, Status};
use crate::instance::parked;
use crate::instance::pool::pool_key;
use crate::model::{GarbageKind, GcReport, Result};
use crate::scope::{Core, discard_unused, ownership_key, reconcile, unknown_container};
use crate::store::catalog::{ContainerRecord, ContainerState};

/// What cannot be removed is noted in the report, and holds up nothing else.
pub(super) struct Sweep<'a> {
    pub core: &'a Core,
    pub mode: Mode,
    pub report: &'a mut GcReport,
}

impl Sweep<'_> {
    pub async fn everything(&mut self) -> Result<()> {
        let (engine, catalog) = (&self.core.engine, &self.core.catalog);
        // The engine is read before the catalog, in which everything is recorded before it is made.
        let (leftovers, recorded) = (engine.leftovers().await?, self.recorded_names().await?);
        let is_garbage = |leftover: &Leftover, needed: &HashSet<String>| match leftover {
            Leftover::Volume { container, .. } => {
                container.as_ref().is_none_or(|name| !recorded.contains(name))
            }
            Leftover::Network { container } => !recorded.contains(container),
            Leftover::ImageTag { image, .. } => !needed.contains(image),
        };
        let mut needed = catalog.images_in_use().await?;
        if leftovers
            .iter()
            .any(|one| matches!(one, Leftover::ImageTag { .. }) && is_garbage(one, &needed))
        {
            // Snapshots that the catalog has forgotten may need it.
            reconcile::reconcile_all(self.core).await?;
            needed = catalog.images_in_use().await?;
        }
        self.containers().await?;
        for leftover in leftovers.iter().filter(|leftover| is_garbage(leftover, &needed)) {
            let (kind, name) = match leftover {
                Leftover::Volume { name, .. } => (GarbageKind::Volume, name),
                Leftover::Network { container } => (GarbageKind::Network, container),
                Leftover::ImageTag { name, .. } => (GarbageKind::ImageTag, name),
            };
            self.remove(kind, name, engine.remove_leftover(leftover)).await;
        }
        Ok(())
    }

    pub async fn containers(&mut self) -> Result<()> {
        let core = self.core;
        for record in core.catalog.containers().await? {
            let name = &record.name;
            if record.state.is_parked() {
                // Somebody else has started it, or has pruned it and left its volumes.
                if !core.engine.status(name).await?.is_parked() {
                    let removal = async { parked::discard(core, &record).await.map(drop) };
                    self.remove(GarbageKind::Container, name, removal).await;
                }
            } else if self.is_unwanted(&record).await? {
                self.remove(GarbageKind::Container, name, discard_unused(core, record.clone()))
                    .await;
            }
        }
        for (name, has_run) in self.unrecorded().await? {
            let is_spare = |status: Status| status.is_parked() || status == Status::Gone;
            if has_run && !is_spare(core.engine.status(&name).await?) {
                self.report.add(None, Err(unknown_container(&name)));
            } else {
                self.remove(GarbageKind::Container, &name, core.engine.remove(&name)).await;
            }
        }
        Ok(())
    }

    async fn remove(
        &mut self,
        kind: GarbageKind,
        name: &str,
        removal: impl Future<Output = Result<()>>,
    ) {
        let removed = if self.mode == Mode::Remove { removal.await } else { Ok(()) };
        self.report.add(None, removed.map(|()| vec![kind.named(None, name, 0)]));
    }

    /// An unwanted container stays unwanted, since a new owner adopts only those that hold work.
    async fn is_unwanted(&self, record: &ContainerRecord) -> Result<bool> {
        let catalog = &self.core.catalog;
        if record.state.holds_work() {
            return Ok(false);
        }
        let Some(key) = guardian(record) else { return Ok(true) };
        let Some(_owned) = catalog.ownership.claim(&key, Instant::now()).await? else {
            return Ok(false);
        };
        // Its owner may have put it to use just before letting go.
        Ok(catalog.containers().await?.iter().any(|now| {
            now.name == record.name
                && !now.state.holds_work()
                && !now.state.is_parked()
                && guardian(now).as_ref() == Some(&key)
        }))
    }

    async fn recorded_names(&self) -> Result<HashSet<String>> {
        let records = self.core.catalog.all_containers().await?;
        Ok(records.into_iter().map(|record| record.name).collect())
    }

    async fn unrecorded(&self) -> Result<Vec<(String, bool)>> {
        // The catalog is read before and after, since containers are made and removed meanwhile.
        let before = self.recorded_names().await?;
        let mut containers = self.core.engine.containers().await?;
        let after = self.recorded_names().await?;
        containers.retain(|(name, _)| !before.contains(name) && !after.contains(name));
        containers.sort();
        Ok(containers)
    }
}

/// The lock whose holder may still have a use for a container.
fn guardian(record: &ContainerRecord) -> Option<String> {
    match &record.state {
        ContainerState::Pooled { holder } => Some(pool_key(holder)),
        _ => record.scope.as_ref().map(ownership_key),
    }
}
