//! Retention, compaction and expiry of one scope.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use holdover_actors::machine::Needs;

use super::{Garbage, GarbageKind, Mode};
use crate::catalog::{Collection, ScopeSummary};
use crate::driver::Owner;
use crate::instance::{Core, Instance};
use crate::snapshot::{self, Access, Index, Plan, Reader, Space, Writer};
use crate::{Error, EventKind, Result, Scope};

/// How long collection waits behind a lease of this process.
const PATIENCE: Duration = Duration::from_secs(5);

/// A scope whose template has left the settings keeps everything, as its retention is unknown.
pub(super) fn is_due(core: &Core, summary: &ScopeSummary) -> bool {
    let over = core
        .settings
        .template(&summary.template)
        .is_ok_and(|template| summary.unnamed_snapshots > template.keep_snapshots.into());
    over || summary.head.is_none() || is_expired(core, summary)
}

fn is_expired(core: &Core, summary: &ScopeSummary) -> bool {
    let after = core
        .settings
        .template(&summary.template)
        .map_or(Duration::ZERO, |template| template.expire_after);
    !after.is_zero()
        && summary.save_error.is_none()
        && summary.used_at.elapsed().is_ok_and(|unused| unused >= after)
}

pub(super) async fn collect(
    instance: &Instance,
    summary: &ScopeSummary,
    mode: Mode,
) -> Result<Vec<Garbage>> {
    let (core, scope) = (&instance.core, &summary.scope);
    // Waiting for another process would make it give up its warm container.
    let is_here =
        instance.registry.inspect(Some(scope.clone())).await?.iter().any(|view| view.status.live);
    let wait = if is_here { PATIENCE } else { Duration::ZERO };
    let expired = vec![GarbageKind::Scope.named(Some(scope), scope, summary.stored_bytes)];
    if is_expired(core, summary) {
        let containers = core.catalog.containers_of(&summary.id).await?;
        if let Some(other) = containers
            .into_iter()
            .find(|record| record.holds_work() && record.replica != core.catalog.replica)
        {
            return Err(Error::UnsavedElsewhere(other.replica));
        }
    }
    match (mode, is_expired(core, summary)) {
        (Mode::DryRun, true) => Ok(expired),
        (Mode::DryRun, false) => {
            let space = core.store.space(&summary.id);
            let index =
                Arc::new(Index::load(&space, core.catalog.packs(&summary.id).await?).await?);
            Ok(Survey::take(core, &summary.template, space, index).await?.garbage(scope))
        }
        (Mode::Remove, true) => {
            let expire = async |mut owner: tokio::sync::OwnedMutexGuard<Owner>| {
                // It may have been used while this waited for its turn.
                if !owner
                    .core
                    .catalog
                    .scope(&owner.scope)
                    .await?
                    .is_some_and(|summary| is_expired(&owner.core, &summary))
                    || owner.has_work_elsewhere().await?
                {
                    return Ok(Vec::new());
                }
                owner.erase().await?;
                owner.core.events.publish(&owner.scope, EventKind::Deleted);
                Ok(expired)
            };
            instance.maintain(scope, Needs::Removed, wait, expire).await
        }
        (Mode::Remove, false) => {
            instance
                .maintain(scope, Needs::SaveTried, wait, async |mut owner| {
                    collect_scope(&mut owner).await
                })
                .await
        }
    }
}

/// What a scope has that it does not need.
struct Survey {
    snapshots: Vec<u64>,
    plan: Arc<Plan>,
    strays: Vec<(String, u64)>,
}

impl Survey {
    async fn take(core: &Core, template: &str, space: Space, index: Arc<Index>) -> Result<Self> {
        if core.catalog.is_pinned(&space.scope_id).await? {
            return Err(Error::ScopeBusy);
        }
        let keep = core
            .settings
            .template(template)
            .map_or(usize::MAX, |template| template.keep_snapshots as usize);
        let all = core.catalog.snapshots(&space.scope_id).await?;
        // Side snapshots that are newer than the head must not push it out.
        let keep =
            keep.saturating_add(all.iter().take_while(|snapshot| snapshot.is_side()).count());
        let all = all.into_iter().enumerate();
        let (kept, old): (Vec<_>, Vec<_>) =
            all.partition(|(age, snapshot)| *age < keep || !snapshot.names.is_empty());
        let known: HashSet<String> =
            index.packs.iter().map(|pack| Space::file_name(&pack.id)).collect();
        let strays =
            space.files().await?.into_iter().filter(|(name, _)| !known.contains(name)).collect();
        let roots = kept.into_iter().map(|(_, snapshot)| snapshot.content.root);
        let plan = core
            .io
            .blocking(move |bridge| {
                snapshot::plan(&mut Reader::new(&space, &index, bridge, Access::Sparse), roots)
            })
            .await?;
        Ok(Self {
            snapshots: old.into_iter().rev().map(|(_, snapshot)| snapshot.number).collect(),
            plan: Arc::new(plan),
            strays,
        })
    }

    fn garbage(&self, scope: &Scope) -> Vec<Garbage> {
        let scope = Some(scope);
        let strays = self
            .strays
            .iter()
            .map(|(name, bytes)| GarbageKind::StrayFile.named(scope, name, *bytes));
        let snapshots =
            self.snapshots.iter().map(|number| GarbageKind::Snapshot.named(scope, number, 0));
        let packs = self
            .plan
            .dead
            .iter()
            .chain(&self.plan.sparse)
            .map(|pack| GarbageKind::Pack.named(scope, Space::file_name(&pack.id), pack.bytes));
        strays.chain(snapshots).chain(packs).collect()
    }
}

/// Collects a scope that the caller owns.
///
/// A file is deleted only after the transaction that forgets it, and a new pack is durable before
/// the one that records it. What needs no new space goes first, so this works on a full disk.
pub(crate) async fn collect_scope(owner: &mut Owner) -> Result<Vec<Garbage>> {
    let Ok(record) = owner.record().cloned() else { return Ok(Vec::new()) };
    let (core, (space, index)) = (owner.core.clone(), owner.objects().await?);
    let survey = Survey::take(&core, &record.template, space.clone(), index.clone()).await?;
    let plan = survey.plan.clone();
    // After the listing: a later owner's new packs would look like strays to this one.
    if !survey.strays.is_empty() {
        core.catalog.confirm(&record.fence).await?;
    }
    for (name, _) in &survey.strays {
        space.delete_file(name).await?;
    }

    let replace = async |snapshots_removed, removed: &[snapshot::PackRecord], packs_added| {
        let packs_removed = &removed.iter().map(|pack| pack.id.clone()).collect::<Vec<_>>();
        if !core
            .catalog
            .collect(&record.fence, Collection { snapshots_removed, packs_removed, packs_added })
            .await?
        {
            return Err(Error::ScopeBusy);
        }
        for pack in packs_removed {
            space.delete_file(&Space::file_name(pack)).await?;
        }
        Ok(())
    };
    if !survey.snapshots.is_empty() || !plan.dead.is_empty() {
        owner.forget_objects();
        replace(&survey.snapshots, &plan.dead, &[]).await?;
    }
    if !plan.sparse.is_empty() {
        owner.forget_objects();
        let (from, moving) = (space.clone(), plan.clone());
        let compact = move |bridge: &_| {
            Writer::with(&from, &index, bridge, |writer| {
                snapshot::compact(
                    &mut Reader::new(&from, &index, bridge, Access::Bulk),
                    writer,
                    &moving,
                )
            })
        };
        let ((), written) = core.io.blocking(compact).await?;
        replace(&[], &plan.sparse, &written.packs).await?;
    }
    Ok(survey.garbage(&owner.scope))
}

/// Finishes the deletes that were cut short.
pub(super) async fn erase_deleted(core: &Core, mode: Mode) -> Result<Vec<Garbage>> {
    let mut garbage = Vec::new();
    for id in core.catalog.deleted_scopes().await? {
        let space = core.store.space(&id);
        garbage.extend(space.files().await?.into_iter().map(|(name, bytes)| {
            GarbageKind::StrayFile.named(None, format!("{id}/{name}"), bytes)
        }));
        if mode == Mode::Remove {
            space.erase().await?;
            core.catalog.mark_erased(&id).await?;
        }
    }
    Ok(garbage)
}
